//! Whole networks of our own peers: joining, leaving and churn.

use std::time::Duration;

use rand::{Rng, SeedableRng, rngs::StdRng};

use super::{harness::*, simulation::*};
use crate::{
    limits::{ENTRY_POINT_RETRY_MAX, JOIN_TIMEOUT, LOOKUP_GRACE, concurrent_announcements_max},
    peer::state::Priority,
};

#[test]
fn members_that_join_at_once_end_with_one_connection_per_pair_without_waiting_for_a_time_out() {
    let mut rng = seeded();
    for _ in 0..50 {
        let mut network = Network::new(StdRng::from_rng(&mut rng));
        network.start(0);
        let members = [(); 4].map(|()| network.add_member());
        network.run(LOOKUP_GRACE);
        for node in members {
            assert!(network.is_join_complete(node));
            assert_eq!(network.peer(node).neighbor_count(&part(0)), 3);
        }
        network.run(3 * SECOND);
        assert_eq!(network.connections.len(), 5 * 4 / 2);
    }
}

#[test]
fn a_peer_waits_for_its_entry_point_and_announces_again_when_that_restarts() {
    let mut network = Network::new(seeded());
    let node = network.add_member();
    for _ in 0..2 {
        network.run(200 * SECOND);
        assert_eq!(network.peer(node).status().announced, 0);
        network.start(0);
        network.run(ENTRY_POINT_RETRY_MAX * 6 / 5);
        assert!(network.is_listed(node, &part(0)) && network.is_join_complete(node));
        assert_eq!(network.peer(node).status().announced, 1);

        // Well before the next refresh is due.
        network.run(6 * SECOND);
        network.kill(0);
        network.start(0);
        network.run(SECOND);
        assert!(network.is_listed(node, &part(0)));
        network.kill(0);
    }
}

#[test]
fn a_listed_member_that_never_answers_delays_a_join_only_briefly() {
    let mut network = Network::new(seeded());
    network.dials_hang = true;
    network.start(0);
    let [dead, alive] = [(); 2].map(|()| network.add_member());
    network.run(SECOND);
    network.kill(dead);
    let newcomer = network.add_member();
    network.run(Duration::ZERO);
    assert!(!network.is_join_complete(newcomer));
    assert_eq!(network.peer(alive).neighbor_count(&part(0)), 1);
    network.run(JOIN_TIMEOUT);
    assert!(network.is_join_complete(newcomer));
}

#[test]
fn many_partitions_are_announced_a_few_at_a_time_and_never_lapse() {
    let mut network = Network::new(seeded());
    network.start(0);
    let node = network.add_member();
    network.run(Duration::ZERO);
    let parts: Vec<_> = (0..500).map(part).collect();
    parts.iter().for_each(|part| network.peer(node).join(part.clone()));
    assert_eq!(network.peer(node).calls.len(), concurrent_announcements_max(0));
    for _ in 0..30 {
        network.run(5 * SECOND);
        assert!(parts.iter().all(|part| network.is_listed(node, part)));
    }

    parts.iter().for_each(|part| network.peer(node).leave(part));
    network.run(SECOND);
    assert!(parts.iter().all(|part| !network.is_listed(node, part)));
    network.peer(node).join(part(0));
    network.run(SECOND);
    assert!(network.is_listed(node, &part(0)));
}

#[test]
fn a_peer_that_shuts_down_is_unlisted_and_disconnected_at_once() {
    let mut network = Network::new(seeded());
    network.start(0);
    let [leaver, stayer] = [(); 2].map(|()| network.add_member());
    network.run(SECOND);
    network.peer(leaver).shut_down();
    network.run(Duration::ZERO);
    assert!(!network.is_listed(leaver, &part(0)));
    assert_eq!((network.peer(stayer).neighbor_count(&part(0)), network.connections.len()), (0, 1));
    network.peer(leaver).join(part(1));
    assert_eq!((network.peer(leaver).status(), network.peer(leaver).next_deadline()), (Default::default(), None));
}

/// Faults at random; then they stop, and every member's message must reach every other member exactly once.
#[test]
fn after_any_churn_every_member_hears_every_other_once() {
    let mut rng = seeded();
    for _ in 0..8 {
        let mut network = Network::new(StdRng::from_rng(&mut rng));
        network.start(0);
        let mut members: Vec<usize> = (0..6).map(|_| network.add_member()).collect();
        for _ in 0..40 {
            let index = rng.random_range(0..members.len());
            match rng.random_range(0..6) {
                0 => network.kill(std::mem::replace(&mut members[index], usize::MAX)),
                1 => network.peer(std::mem::replace(&mut members[index], usize::MAX)).shut_down(),
                2 => network.peer(members[index]).leave(&part(0)),
                3 => {
                    network.kill(0);
                    network.start(0);
                }
                _ if network.connections.is_empty() => {}
                _ => network.disconnect(rng.random_range(0..network.connections.len())),
            }
            if members[index] == usize::MAX {
                members[index] = network.add_member();
            }
            network.peer(members[index]).join(part(0));
            if rng.random() {
                network.run(Duration::from_millis(rng.random_range(0..4000)));
            } else {
                for _ in 0..rng.random_range(0..6) {
                    network.step();
                }
            }
        }
        network.run(45 * SECOND);

        for &node in &members {
            network.peer(node).publish(&part(0), message(&part(0), node as i64)).unwrap();
        }
        network.run(Duration::ZERO);
        for &node in &members {
            let others = members.iter().filter(|&&other| other != node);
            let mut expected: Vec<_> = others.map(|&other| message(&part(0), other as i64)).collect();
            let mut received = network.nodes[node].as_ref().unwrap().received.clone();
            expected.sort();
            received.sort();
            assert_eq!(received, expected, "at node {node}");
            assert!(network.is_listed(node, &part(0)));
            assert!(network.peer(node).calls.is_empty());
        }
    }
}

#[test]
fn a_new_partition_goes_before_a_backlog_and_the_backlog_goes_in_order() {
    let mut network = Network::new(seeded());
    network.start(0);
    let node = network.add_member();
    network.run(SECOND);
    (1..3000).for_each(|number| network.peer(node).join_with_priority(part(number), Priority::Low));
    network.peer(node).join(part(3000));
    let order = [3000, 1000, 2000, 2999];
    for (place, number) in order.into_iter().enumerate() {
        while !network.is_listed(node, &part(number)) {
            assert!(network.step());
        }
        assert!(order[place + 1..].iter().all(|&later| !network.is_listed(node, &part(later))));
    }
}

#[test]
fn without_the_entry_point_and_under_churn_every_entry_stays_where_lookups_end() {
    let mut rng = seeded();
    let mut network = Network::new(StdRng::from_rng(&mut rng));
    network.start(0);
    let mut others: Vec<usize> = (0..24).map(|_| network.add_node()).collect();
    let node = network.add_node();
    let parts: Vec<_> = (0..60).map(part).collect();
    parts.iter().for_each(|part| network.peer(node).join(part.clone()));
    network.run(SECOND);
    for round in 0..12 {
        // The entry point is back just long enough to let a newcomer in.
        others.push(network.add_node());
        network.run(ENTRY_POINT_RETRY_MAX * 6 / 5);
        network.kill(0);
        match (others.swap_remove(rng.random_range(0..others.len())), round % 2) {
            (gone, 0) => network.kill(gone),
            (gone, _) => network.peer(gone).shut_down(),
        }
        network.run(if round == 5 { 100 * SECOND } else { SECOND });
        assert!(parts.iter().all(|part| network.is_listed(node, part)), "in round {round}");

        let publisher = others[0];
        let part = &parts[round];
        network.peer(publisher).join(part.clone());
        network.peer(publisher).publish(part, message(part, 1)).unwrap();
        network.run(SECOND);
        assert_eq!(network.nodes[node].as_ref().unwrap().received.len(), round + 1);
        network.start(0);
    }
}

#[test]
fn a_peer_that_loses_every_connection_gets_back_in_with_no_entry_point() {
    let mut network = Network::new(seeded());
    network.start(0);
    let others = [(); 3].map(|()| network.add_node());
    network.run(SECOND);
    let node = network.add_member();
    network.run(SECOND);
    network.kill(0);
    while let Some(connection) = network.connections.iter().position(|ends| ends.iter().any(|end| end.node == node)) {
        network.disconnect(connection);
    }
    // Nobody is looking for it, since the others have nothing to announce.
    assert_eq!(network.peer(node).status().connections, 0);
    network.run(7 * SECOND);
    assert_eq!(network.peer(node).status().connections, others.len());
    network.run(120 * SECOND);
    assert!(network.is_listed(node, &part(0)));
}

#[test]
fn cluster_peers_are_neighbours_only_while_another_node_is_in_the_partition() {
    let mut network = Network::new(seeded());
    network.start(0);
    let cluster_peers = [(); 2].map(|()| network.add_node());
    let ids = cluster_peers.map(|node| network.peer(node).id());
    for (node, other) in cluster_peers.into_iter().zip(ids.into_iter().rev()) {
        network.peer(node).set_cluster_peers(vec![(other, None)]);
        network.peer(node).join(part(0));
    }
    let neighbors = |network: &mut Network| cluster_peers.map(|node| network.peer(node).neighbor_count(&part(0)));
    network.run(100 * SECOND);
    assert_eq!(neighbors(&mut network), [0, 0]);
    let publisher = network.add_member();
    network.run(SECOND);
    assert_eq!(neighbors(&mut network), [2, 2]);
    network.kill(publisher);
    network.run(100 * SECOND);
    assert_eq!(neighbors(&mut network), [0, 0]);
}

#[test]
fn two_groups_that_formed_apart_merge() {
    let mut network = Network::new(seeded());
    // With the entry point restarted between them, and the first group out of reach, the second knows nothing of it.
    let mut groups = Vec::new();
    for _ in 0..2 {
        network.start(0);
        let group = [(); 5].map(|()| network.add_member());
        network.run(15 * SECOND);
        assert!(group.iter().all(|&node| network.peer(node).neighbor_count(&part(0)) == 4));
        network.kill(0);
        groups.push((group.map(|node| (node, network.nodes[node].take())), std::mem::take(&mut network.connections)));
    }
    for (nodes, connections) in groups {
        nodes.into_iter().for_each(|(node, state)| network.nodes[node] = state);
        network.connections.extend(connections);
    }
    network.start(0);
    network.run(100 * SECOND);
    network.peer(1).publish(&part(0), message(&part(0), 1)).unwrap();
    network.run(Duration::ZERO);
    assert!((2..=10).all(|node| network.nodes[node].as_ref().unwrap().received.len() == 1));
}
