//! What the public network adds: nodes that tie, members that came first and stopped looking, and dead entry points.

use std::time::Duration;

use pombal_proto::overlay::dht::{Entry, ExternalFetchResponse, StoreRequest};
use rand::{SeedableRng, rngs::StdRng};

use super::{harness::*, simulation::*};
use crate::{
    address::{EntryPoint, NodeId},
    limits::{NEAREST_NODES, REPLAY_TTL, SAMPLE_MISSES_MAX, SAMPLE_MISSES_RECOVERED, SAMPLES_KEPT},
    peer::state::Priority,
    rpc::Body,
};

fn key(number: usize) -> NodeId {
    NodeId::of_partition(&part(number).to_string())
}

impl Network {
    fn with_nodes(rng: StdRng, count: usize) -> Network {
        let mut network = Network::new(rng);
        network.start(0);
        for _ in 0..count {
            network.add_node();
            network.run(Duration::ZERO);
        }
        network
    }

    /// Ten nodes on the host nearest to partition 0's key, nearest first.
    fn add_nearest_host(&mut self) -> Vec<usize> {
        let mut host = *key(0).as_bytes();
        host[3] ^= 1;
        let mut nodes: Vec<usize> = (0..10).map(|_| self.add_node()).collect();
        for &node in &nodes {
            let id = NodeId::from(host).random_tie(&mut self.rng);
            self.start_as(node, id);
        }
        self.run(70 * SECOND);
        nodes.sort_by_key(|&node| self.peer(node).id().distance(key(0)));
        nodes
    }

    /// Gives `holder` an entry of `node` for partition 0, and returns that node's id.
    fn list_only_at(&mut self, holder: usize, node: usize) -> NodeId {
        let listed = self.peer(node).me.clone();
        let (data, created) = (Some(listed.to_wire().pack()), Some(self.peer(node).wall_time()));
        let entry = StoreRequest { key: key(0).to_wire(), data, creator: listed.id.to_wire(), created, ttl_ms: 60_000 };
        self.peer(holder).hold_original(entry).unwrap();
        listed.id
    }

    /// A member of partition 0 that never surveys it again, like a stock node after half a minute.
    fn add_member_that_stopped_looking(&mut self) -> usize {
        let node = self.add_member();
        self.run(10 * SECOND);
        let peer = self.peer(node);
        peer.timers.cancel(peer.partitions.values().next().unwrap().survey.timer);
        node
    }

    /// With so many partitions that a periodic survey of partition 0 is minutes away.
    fn add_provider(&mut self) -> usize {
        let node = self.add_node();
        (0..1000).for_each(|number| self.peer(node).join_with_priority(part(number), Priority::Low));
        node
    }

    fn is_heard_in_time(&mut self, publisher: usize, provider: usize) -> bool {
        self.peer(publisher).publish(&part(0), message(&part(0), 1)).unwrap();
        self.run(REPLAY_TTL);
        self.nodes[provider].as_ref().unwrap().received.len() == 1
    }
}

#[test]
fn all_nodes_that_tie_for_nearest_hold_the_entry_and_are_surveyed() {
    let mut rng = seeded();
    for _ in 0..5 {
        let mut network = Network::with_nodes(StdRng::from_rng(&mut rng), 15);
        let host = network.add_nearest_host();
        let node = network.add_node();
        network.run(SECOND);
        let listed = network.list_only_at(host[9], 0);

        network.peer(node).join(part(0));
        network.run(3 * SECOND);
        let (creator, now) = (network.peer(node).id().to_wire(), network.now.instant);
        for holder in host {
            assert!(network.peer(holder).store.get(key(0), now).iter().any(|entry| entry.creator == creator));
        }
        assert!(network.peer(node).partitions.values_mut().any(|partition| partition.member(listed).is_some()));
    }
}

#[test]
fn neither_a_start_nor_a_short_outage_leaves_a_key_at_a_node_that_is_far_from_it() {
    let mut network = Network::with_nodes(seeded(), 60);
    network.run(70 * SECOND);
    let ids: Vec<NodeId> = (0..=60).map(|node| network.peer(node).id()).collect();
    let provider = network.add_node();
    (0..300).for_each(|number| network.peer(provider).join(part(number)));
    network.run(SECOND);
    assert_eq!(network.peer(provider).status().announced, 300);
    while let Some(connection) = network.connections.iter().position(|ends| ends.iter().any(|end| end.node == provider))
    {
        network.disconnect(connection);
    }
    network.run(10 * SECOND);
    assert!((0..300).all(|number| network.is_listed(provider, &part(number))));
    for (node, id) in ids.iter().enumerate() {
        for key in network.peer(node).store.keys() {
            let nearer = ids.iter().filter(|other| other.distance(key) < id.distance(key)).count();
            assert!(nearer < 3 * NEAREST_NODES, "node {node} holds a key that {nearer} nodes are nearer to");
        }
    }
}

#[test]
fn a_member_that_came_first_is_reached_before_its_message_expires_however_long_it_was_cut_off() {
    for seconds in [1, 15, 27, 40] {
        let mut network = Network::with_nodes(seeded(), 1);
        let publisher = network.add_member_that_stopped_looking();
        network.cut_off = Some(publisher);
        let provider = network.add_provider();
        network.run(seconds * SECOND);
        network.cut_off = None;
        assert!(network.is_heard_in_time(publisher, provider), "after {seconds} s");
    }
}

#[test]
fn a_member_whose_entry_is_missing_at_our_first_survey_is_found() {
    let mut network = Network::with_nodes(seeded(), 1);
    let publisher = network.add_member_that_stopped_looking();
    network.peer(publisher).withdraw(key(0));
    network.run(Duration::ZERO);
    // Or its samples would mend the entry.
    network.cut_off = Some(publisher);
    let provider = network.add_provider();
    network.run(3 * SECOND);
    network.cut_off = None;
    network.peer(publisher).announce(&part(0).to_string().into(), Priority::High);
    assert!(network.is_heard_in_time(publisher, provider));
}

#[test]
fn a_member_whose_entry_has_a_long_gap_is_found_after_it() {
    let mut network = Network::with_nodes(seeded(), 1);
    let provider = network.add_provider();
    network.run(20 * SECOND);
    assert_eq!(network.peer(provider).status().rechecking, 1000);
    let listed = network.list_only_at(0, 1);
    let is_found = (0..25).any(|_| {
        network.run(SECOND);
        network.peer(provider).partitions.values_mut().any(|partition| partition.member(listed).is_some())
    });
    assert!(is_found);
    network.run(20 * SECOND);
    assert_eq!(network.peer(provider).status().rechecking, 0);
}

#[test]
fn an_entry_that_only_the_fifth_nearest_node_holds_is_found_by_one_survey() {
    let mut network = Network::with_nodes(seeded(), 15);
    let (listed, node) = (network.add_node(), network.add_node());
    network.run(70 * SECOND);
    network.peer(node).join(part(0));
    network.run(5 * SECOND);
    let fifth = network.peer(node).links.by_distance(key(0)).nth(NEAREST_NODES - 1).unwrap();
    let holder = (0..=listed).find(|&other| network.peer(other).id() == fifth).unwrap();
    let listed = network.list_only_at(holder, listed);
    network.peer(node).survey(&part(0).to_string().into(), Priority::High);
    network.run(SECOND);
    assert!(network.peer(node).partitions.values_mut().any(|partition| partition.member(listed).is_some()));
}

#[test]
fn the_entries_of_a_dead_cluster_peer_start_no_rechecks() {
    let mut network = Network::with_nodes(seeded(), 1);
    let (dead, provider) = (network.add_member(), network.add_node());
    network.run(SECOND);
    let id = network.peer(dead).id();
    network.peer(provider).set_cluster_peers(vec![(id, None)]);
    network.kill(dead);
    network.peer(provider).set_cluster_peers(Vec::new());
    network.peer(provider).join(part(0));
    network.run(10 * SECOND);
    let now = network.now.instant;
    network.run(15 * SECOND);
    assert!(network.peer(provider).partitions.values().all(|it| it.survey.last.is_some_and(|at| at < now)));
}

#[test]
fn surveys_follow_the_last_neighbour_and_then_stop() {
    let mut network = Network::with_nodes(seeded(), 1);
    let provider = network.add_provider();
    let publisher = network.add_member();
    network.run(25 * SECOND);
    network.peer(publisher).shut_down();
    let mut surveys = Vec::new();
    for _ in 0..100 {
        surveys.push(network.peer(provider).partitions[part(0).to_string().as_str()].survey.last);
        network.run(SECOND);
    }
    surveys.dedup();
    assert!((4..=5).contains(&surveys.len()), "{surveys:?}");
}

#[test]
fn a_node_whose_server_cannot_be_reached_is_asked_to_dial_us() {
    for we_are_reachable in [true, false] {
        let mut network = Network::with_nodes(seeded(), 0);
        let [firewalled, ours] = [(); 2].map(|()| network.add_node());
        network.firewalled = if we_are_reachable { vec![firewalled] } else { vec![firewalled, ours] };
        // The second to start is the one that learns of the other.
        let id = network.peer(ours).id();
        network.kill(ours);
        network.run(SECOND);
        network.start_as(ours, id);
        network.run(SECOND);
        assert_eq!(network.peer(ours).status().connections, if we_are_reachable { 2 } else { 1 });
        assert!(network.peer(ours).links.pending.is_empty());
    }
}

#[test]
fn with_the_entry_point_down_a_restart_gets_in_through_known_nodes_or_a_cluster_peer() {
    let mut network = Network::with_nodes(seeded(), 3);
    let [first, second] = [(); 2].map(|()| network.add_member());
    network.run(SECOND);
    let known = network.peer(first).known_nodes();
    for node in [0, first, second] {
        network.kill(node);
    }
    let ids = [first, second].map(|node| {
        network.start(node);
        network.peer(node).join(part(0));
        (network.peer(node).id(), Some(endpoint(node as u16 + 1)))
    });
    network.peer(first).set_cluster_peers(vec![ids[1].clone()]);
    network.peer(second).set_cluster_peers(vec![ids[0].clone()]);
    network.run(30 * SECOND);
    let status = network.peer(first).status();
    assert_eq!((status.connections, status.announced), (1, 0), "nobody finds entries that only the cluster holds");

    network.peer(first).add_known_nodes(known);
    network.run(11 * SECOND);
    assert!(network.is_listed(first, &part(0)) && network.is_listed(second, &part(0)));
}

#[test]
fn what_the_entry_point_finds_decides_whether_we_count_as_findable() {
    let entry_point = EntryPoint { node_id: id(0x11), endpoint: contact(0x11).endpoint.unwrap() };
    let mut peer = peer_with(0xee, vec![entry_point], true);
    peer.join(part(0));
    wait(&mut peer, Duration::ZERO);
    let remote = Remote::accept_dial(&mut peer, 0x11, None);
    let own = Entry { data: Some(peer.me.to_wire().pack()), ..Entry::default() };
    let mut answer = |count: usize, entry: &Entry| {
        for _ in 0..count {
            let sample = (0..100).find_map(|_| {
                wait(&mut peer, SECOND / 10);
                remote.rpcs().into_iter().find(|rpc| rpc.headers["method"] == "externalFetchData")
            });
            remote.reply(&mut peer, &sample.unwrap(), ExternalFetchResponse { entries: vec![entry.clone()] });
        }
        (peer.samples.found_ratio().unwrap(), peer.status().is_unfindable)
    };
    let deleted = Entry { deleted: true, ..own.clone() };
    assert_eq!(answer(SAMPLES_KEPT, &own), (1.0, false));
    assert_eq!(answer(SAMPLE_MISSES_MAX, &Entry::default()), (0.8, false));
    assert!(answer(1, &deleted).1);
    assert!(answer(SAMPLES_KEPT - SAMPLE_MISSES_RECOVERED - 1, &own).1);
    assert!(!answer(1, &own).1);
}
