//! Memory for messages that wait for the chain's answer, shared fairly among stream owners.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use pombal_proto::{keccak256, memory::is_within_fair_share};

/// Messages that share one allowance. Each owner has two, so that strangers cannot crowd out the known publishers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Group(pub u64);

impl Group {
    /// It is the same after a restart, since it names files.
    pub fn new(owner: &str, is_known: bool) -> Group {
        let [a, b, c, d, e, f, g, h, ..] = keccak256(&[owner.as_bytes(), &[u8::from(is_known)]].concat());
        Group(u64::from_be_bytes([a, b, c, d, e, f, g, h]))
    }

    /// The allowance of this group's messages that come back from disk. A flood that goes on must not keep them there.
    pub fn of_held(self) -> Group {
        Group(!self.0)
    }
}

pub struct WaitingRoom(Arc<Mutex<Usage>>);

struct Usage {
    bytes_max: u64,
    bytes: u64,
    by_group: HashMap<Group, u64>,
}

/// Given back when it is dropped.
pub struct Place {
    usage: Arc<Mutex<Usage>>,
    group: Group,
    bytes: u64,
}

impl Usage {
    fn report(&self) {
        metrics::gauge!("pombal_ingest_waiting_bytes", "place" => "memory").set(self.bytes as f64);
    }
}

impl WaitingRoom {
    pub fn new(bytes_max: u64) -> WaitingRoom {
        WaitingRoom(Arc::new(Mutex::new(Usage { bytes_max, bytes: 0, by_group: HashMap::new() })))
    }

    /// `None` if the group has had its share.
    pub fn enter(&self, group: Group, bytes: u64) -> Option<Place> {
        let mut usage = self.0.lock();
        let own = usage.by_group.get(&group).copied().unwrap_or(0);
        is_within_fair_share(own, bytes, usage.bytes_max - usage.bytes).then(|| {
            usage.by_group.insert(group, own + bytes);
            usage.bytes += bytes;
            usage.report();
            Place { usage: self.0.clone(), group, bytes }
        })
    }

    pub fn has(&self, group: Group) -> bool {
        self.0.lock().by_group.contains_key(&group)
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let mut usage = self.usage.lock();
        let left = usage.by_group.remove(&self.group).unwrap_or(0).saturating_sub(self.bytes);
        usage.by_group.extend((left > 0).then_some((self.group, left)));
        usage.bytes -= self.bytes;
        usage.report();
    }
}

#[test]
fn a_flood_takes_half_of_the_room_and_gives_it_all_back() {
    let room = WaitingRoom::new(1000);
    let flooded = Group::new("owner", false);
    let flood: Vec<_> = std::iter::from_fn(|| room.enter(flooded, 10)).collect();
    assert_eq!(flood.len(), 50);
    for other in [Group::new("owner", true), Group::new("other", false), flooded.of_held()] {
        assert!(room.enter(other, 400).is_some());
    }
    drop(flood);
    assert!(!room.has(flooded) && room.enter(flooded, 1000).is_some());
}
