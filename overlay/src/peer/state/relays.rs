//! Relays of large messages that wait for the receipt of another server of the cluster.

use std::{collections::VecDeque, time::Instant};

use bytes::Bytes;

use super::ids::PartitionName;
use crate::{address::NodeId, limits::EARLY_RECEIPTS_MAX};

pub struct HeldRelay {
    pub to: NodeId,
    pub hash: Bytes,
    pub frame: Bytes,
    pub partition: PartitionName,
    pub due: Instant,
}

pub struct HeldRelays {
    /// In order of `due`.
    held: VecDeque<HeldRelay>,
    bytes: usize,
    bytes_max: usize,
    early_receipts: VecDeque<(NodeId, Bytes)>,
    pub has_timer: bool,
}

impl HeldRelays {
    pub fn new(bytes_max: usize) -> HeldRelays {
        HeldRelays { held: VecDeque::new(), bytes: 0, bytes_max, early_receipts: VecDeque::new(), has_timer: false }
    }

    /// Whether there was room for it.
    pub fn hold(&mut self, relay: HeldRelay) -> bool {
        let has_room = self.bytes + relay.frame.len() <= self.bytes_max;
        if has_room {
            self.bytes += relay.frame.len();
            self.held.push_back(relay);
        }
        has_room
    }

    pub fn note_receipt(&mut self, from: NodeId, hash: Bytes) {
        match self.held.iter().position(|relay| relay.to == from && relay.hash == hash) {
            Some(index) => self.bytes -= self.held.remove(index).map_or(0, |relay| relay.frame.len()),
            None => {
                self.early_receipts.truncate(EARLY_RECEIPTS_MAX - 1);
                self.early_receipts.push_front((from, hash));
            }
        }
    }

    pub fn has_receipt(&self, from: NodeId, hash: &Bytes) -> bool {
        self.early_receipts.iter().any(|(node, early)| *node == from && early == hash)
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.held.front().map(|relay| relay.due)
    }

    pub fn pop_due(&mut self, now: Instant) -> Option<HeldRelay> {
        self.held.pop_front_if(|relay| relay.due <= now).inspect(|relay| self.bytes -= relay.frame.len())
    }
}
