//! Whole networks of our own peers, with frames delivered in a random order across sockets.

use std::{
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use bytes::Bytes;
use pombal_proto::StreamPart;
use rand::{Rng, SeedableRng, rngs::StdRng, seq::SliceRandom};

use super::harness::*;
use crate::{
    address::{EntryPoint, NodeId},
    limits::{CONCURRENT_ANNOUNCEMENTS_MAX, ENTRY_POINT_RETRY_MAX, JOIN_TIMEOUT, LOOKUP_GRACE},
    outbox::{Outbox, Outgoing},
    peer::state::{Identity, Now, Peer, Priority, SocketId},
};

const SECOND: Duration = Duration::from_secs(1);

/// Node 0 is the entry point. Node `n` listens on port `n + 1`.
struct Network {
    rng: StdRng,
    now: Now,
    entry_point: EntryPoint,
    nodes: Vec<Option<Node>>,
    connections: Vec<[End; 2]>,
    /// Dials to a dead node hang instead of failing.
    dials_hang: bool,
}

struct Node {
    peer: Peer,
    received: Vec<Bytes>,
}

struct End {
    node: usize,
    socket: SocketId,
    outbox: Arc<Outbox>,
}

impl Network {
    fn new(mut rng: StdRng) -> Network {
        let entry_point = EntryPoint { node_id: rng.random::<[u8; 20]>().into(), endpoint: endpoint(1) };
        let now = Now { instant: Instant::now(), wall: SystemTime::now() };
        Network { rng, now, entry_point, nodes: vec![None], connections: Vec::new(), dials_hang: false }
    }

    fn start(&mut self, node: usize) {
        let identity = Identity {
            node_id: if node == 0 { self.entry_point.node_id } else { self.rng.random::<[u8; 20]>().into() },
            endpoint: endpoint(node as u16 + 1),
            entry_points: vec![self.entry_point.clone()],
            serve_as_entry_point: node == 0,
        };
        self.nodes[node] = Some(Node {
            peer: Peer::new(identity, Default::default(), self.rng.random(), self.now),
            received: Vec::new(),
        });
    }

    /// A node that is in no partition.
    fn add_node(&mut self) -> usize {
        self.nodes.push(None);
        self.start(self.nodes.len() - 1);
        self.nodes.len() - 1
    }

    fn add_member(&mut self) -> usize {
        let node = self.add_node();
        self.peer(node).join(part(0));
        node
    }

    fn peer(&mut self, node: usize) -> &mut Peer {
        &mut self.nodes[node].as_mut().unwrap().peer
    }

    fn kill(&mut self, node: usize) {
        self.nodes[node] = None;
        while let Some(connection) = self.connections.iter().position(|ends| ends.iter().any(|end| end.node == node)) {
            self.disconnect(connection);
        }
    }

    fn disconnect(&mut self, connection: usize) {
        for end in self.connections.swap_remove(connection) {
            if let Some(node) = &mut self.nodes[end.node] {
                node.peer.handle_closed(end.socket);
            }
        }
    }

    /// Connects the dials, and moves at most one frame in each direction of each wire. Whether anything happened.
    fn step(&mut self) -> bool {
        let mut is_busy = false;
        for from in 0..self.nodes.len() {
            for dial in self.nodes[from].as_mut().map(|node| node.peer.take_dials()).unwrap_or_default() {
                is_busy = true;
                let to = usize::from(dial.endpoint.port) - 1;
                match self.nodes[to].as_mut().and_then(|node| node.peer.handle_inbound(None)) {
                    Some((socket, outbox)) => self.connections.push([
                        End { node: from, socket: dial.socket, outbox: dial.outbox },
                        End { node: to, socket, outbox },
                    ]),
                    None if self.dials_hang => {}
                    None => self.peer(from).handle_closed(dial.socket),
                }
            }
        }
        let mut turns: Vec<_> =
            (0..self.connections.len()).flat_map(|connection| [(connection, 0), (connection, 1)]).collect();
        turns.shuffle(&mut self.rng);
        for (connection, side) in turns {
            let to = &self.connections[connection][1 - side];
            match self.connections[connection][side].outbox.pop() {
                Some(Outgoing::Frame(frame)) => {
                    let node = self.nodes[to.node].as_mut().unwrap();
                    node.received.extend(node.peer.handle_frame(to.socket, frame).map(|received| received.bytes));
                    is_busy = true;
                }
                Some(Outgoing::Close(_)) => {
                    self.disconnect(connection);
                    return true;
                }
                None => {}
            }
        }
        is_busy
    }

    fn run(&mut self, duration: Duration) {
        let end = self.now.instant + duration;
        loop {
            while self.step() {}
            let due = self.nodes.iter().flatten().filter_map(|node| node.peer.next_deadline()).min();
            let due = due.filter(|&deadline| deadline <= end);
            let instant = due.unwrap_or(end).max(self.now.instant);
            self.now = Now { instant, wall: self.now.wall + (instant - self.now.instant) };
            for node in self.nodes.iter_mut().flatten() {
                node.peer.set_time(self.now);
                node.peer.handle_timers();
            }
            if due.is_none() {
                return;
            }
        }
    }

    fn is_listed(&mut self, node: usize, part: &StreamPart) -> bool {
        let creator = self.peer(node).id().to_wire();
        let now = self.now.instant;
        let key = NodeId::of_partition(&part.to_string());
        // Where another node's lookup would end.
        let others =
            self.nodes.iter().enumerate().filter(|&(other, _)| other != node).filter_map(|(_, it)| it.as_ref());
        let nearest = others.filter(|it| !it.peer.stopped).min_by_key(|it| it.peer.id().distance(key)).unwrap();
        nearest.peer.store.get(key, now).iter().any(|entry| entry.creator == creator && !entry.deleted)
    }

    fn is_join_complete(&mut self, node: usize) -> bool {
        self.peer(node).watch_join(&part(0)).is_none()
    }
}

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
    assert_eq!(network.peer(node).calls.len(), CONCURRENT_ANNOUNCEMENTS_MAX);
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
        network.peer(node).set_cluster_peers(vec![other]);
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
