//! A network of our own peers, with frames delivered in a random order across sockets.

use std::{
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use bytes::Bytes;
use pombal_proto::StreamPart;
use rand::{Rng, rngs::StdRng, seq::SliceRandom};

use super::harness::*;
use crate::{
    address::{EntryPoint, NodeId},
    outbox::{Outbox, Outgoing},
    peer::state::{Identity, Now, Peer, SocketId},
};

pub const SECOND: Duration = Duration::from_secs(1);

/// Node 0 is the entry point. Node `n` listens on port `n + 1`.
pub struct Network {
    pub rng: StdRng,
    pub now: Now,
    entry_point: EntryPoint,
    pub nodes: Vec<Option<Node>>,
    pub connections: Vec<[End; 2]>,
    /// Dials to a dead node hang instead of failing.
    pub dials_hang: bool,
    /// Frames to and from this node are lost, and dials to and from it fail.
    pub cut_off: Option<usize>,
    /// Dials to these nodes fail.
    pub firewalled: Vec<usize>,
}

pub struct Node {
    pub peer: Peer,
    pub received: Vec<Bytes>,
}

pub struct End {
    pub node: usize,
    socket: SocketId,
    outbox: Arc<Outbox>,
}

impl Network {
    pub fn new(mut rng: StdRng) -> Network {
        let entry_point = EntryPoint { node_id: rng.random::<[u8; 20]>().into(), endpoint: endpoint(1) };
        let now = Now { instant: Instant::now(), wall: SystemTime::now() };
        Network {
            rng,
            now,
            entry_point,
            nodes: vec![None],
            connections: Vec::new(),
            dials_hang: false,
            cut_off: None,
            firewalled: Vec::new(),
        }
    }

    pub fn start(&mut self, node: usize) {
        let node_id = if node == 0 { self.entry_point.node_id } else { self.rng.random::<[u8; 20]>().into() };
        self.start_as(node, node_id);
    }

    pub fn start_as(&mut self, node: usize, node_id: NodeId) {
        let identity = Identity {
            node_id,
            endpoint: Some(endpoint(node as u16 + 1)),
            entry_points: vec![self.entry_point.clone()],
            serve_as_entry_point: node == 0,
        };
        self.nodes[node] = Some(Node {
            peer: Peer::new(identity, Default::default(), self.rng.random(), self.now),
            received: Vec::new(),
        });
    }

    /// A node that is in no partition.
    pub fn add_node(&mut self) -> usize {
        self.nodes.push(None);
        self.start(self.nodes.len() - 1);
        self.nodes.len() - 1
    }

    pub fn add_member(&mut self) -> usize {
        let node = self.add_node();
        self.peer(node).join(part(0));
        node
    }

    pub fn peer(&mut self, node: usize) -> &mut Peer {
        &mut self.nodes[node].as_mut().unwrap().peer
    }

    pub fn kill(&mut self, node: usize) {
        self.nodes[node] = None;
        while let Some(connection) = self.connections.iter().position(|ends| ends.iter().any(|end| end.node == node)) {
            self.disconnect(connection);
        }
    }

    pub fn disconnect(&mut self, connection: usize) {
        for end in self.connections.swap_remove(connection) {
            if let Some(node) = &mut self.nodes[end.node] {
                node.peer.handle_closed(end.socket);
            }
        }
    }

    /// Connects the dials, and moves at most one frame in each direction of each wire. Whether anything happened.
    pub fn step(&mut self) -> bool {
        let mut is_busy = false;
        for from in 0..self.nodes.len() {
            for dial in self.nodes[from].as_mut().map(|node| node.peer.take_dials()).unwrap_or_default() {
                is_busy = true;
                let to = usize::from(dial.endpoint.port) - 1;
                let is_cut =
                    self.cut_off.is_some_and(|node| node == from || node == to) || self.firewalled.contains(&to);
                match self.nodes[to].as_mut().filter(|_| !is_cut).and_then(|node| node.peer.handle_inbound(None)) {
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
                Some(Outgoing::Frame(_))
                    if self.connections[connection].iter().any(|end| Some(end.node) == self.cut_off) =>
                {
                    is_busy = true
                }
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

    pub fn run(&mut self, duration: Duration) {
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

    pub fn is_listed(&mut self, node: usize, part: &StreamPart) -> bool {
        let creator = self.peer(node).id().to_wire();
        let now = self.now.instant;
        let key = NodeId::of_partition(&part.to_string());
        // Where another node's lookup would end.
        let others =
            self.nodes.iter().enumerate().filter(|&(other, _)| other != node).filter_map(|(_, it)| it.as_ref());
        let nearest = others.filter(|it| !it.peer.stopped).min_by_key(|it| it.peer.id().distance(key)).unwrap();
        nearest.peer.store.get(key, now).iter().any(|entry| entry.creator == creator && !entry.deleted)
    }

    pub fn is_join_complete(&mut self, node: usize) -> bool {
        self.peer(node).watch_join(&part(0)).is_none()
    }
}
