//! The DHT entries that we hold for the network.
//!
//! There is one entry per key and creator, and only an entry with a later creation time replaces it. An entry lives for
//! a minute at most. A deleted entry stays as a tombstone until it expires.
//!
//! Nothing here is authenticated, so any node can write or delete any entry. Our only protection is the limits: on the
//! size of an entry, on the entries per key, and on the total bytes.

use std::time::{Duration, Instant};

use bytes::Bytes;
use pombal_proto::overlay::dht::{Any, Entry, Time};

use crate::{
    address::NodeId,
    limits::{ENTRIES_PER_KEY_MAX, ENTRY_BYTES_MAX, ENTRY_TTL, ITEM_OVERHEAD_BYTES},
    maps::HashMap,
};

pub struct Store {
    keys: HashMap<NodeId, Vec<HeldEntry>>,
    bytes: usize,
    bytes_max: usize,
}

struct HeldEntry {
    creator: NodeId,
    data: Any,
    created: Time,
    stored: Time,
    ttl_ms: u32,
    deleted: bool,
    expires: Instant,
}

impl HeldEntry {
    fn cost(&self) -> usize {
        size(&self.data) + size_of::<HeldEntry>() + ITEM_OVERHEAD_BYTES
    }
}

fn size(data: &Any) -> usize {
    data.type_url.len() + data.value.len()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InsertError {
    Malformed,
    Full,
}

impl Store {
    pub fn new(bytes_max: usize) -> Store {
        Store { keys: HashMap::default(), bytes: 0, bytes_max }
    }

    /// Returns whether the entry was stored. One that is no later than the held entry is ignored. That is not an error,
    /// because replicas arrive many times.
    pub fn insert(&mut self, entry: &Entry, now: Instant, wall: Time) -> Result<bool, InsertError> {
        let (Some(key), Some(creator), Some(data), Some(created)) =
            (NodeId::from_wire(&entry.key), NodeId::from_wire(&entry.creator), &entry.data, entry.created)
        else {
            return Err(InsertError::Malformed);
        };
        if size(data) > ENTRY_BYTES_MAX {
            return Err(InsertError::Malformed);
        }
        let new = HeldEntry {
            creator,
            // Copied, because a slice would keep its whole frame in memory.
            data: Any { type_url: data.type_url.clone(), value: Bytes::copy_from_slice(&data.value) },
            created,
            stored: wall,
            ttl_ms: entry.ttl_ms,
            deleted: entry.deleted,
            expires: now + Duration::from_millis(entry.ttl_ms.into()).min(ENTRY_TTL),
        };

        let held = self.keys.get(&key).map_or(&[][..], Vec::as_slice);
        let order = |time: Time| (time.seconds, time.nanoseconds);
        let replaced = match held.iter().position(|old| old.creator == creator) {
            Some(index) if held[index].expires > now && order(held[index].created) >= order(created) => {
                return Ok(false);
            }
            Some(index) => Some(index),
            // Evict the entry that expires first. It is the likeliest to belong to a node that is gone.
            None if held.len() >= ENTRIES_PER_KEY_MAX => (0..held.len()).min_by_key(|&index| held[index].expires),
            None => None,
        };
        let bytes = self.bytes + new.cost() - replaced.map_or(0, |index| held[index].cost());
        if bytes > self.bytes_max {
            return Err(InsertError::Full);
        }
        self.bytes = bytes;
        let held = self.keys.entry(key).or_default();
        match replaced {
            Some(index) => held[index] = new,
            None => {
                held.reserve_exact(1);
                held.push(new);
            }
        }
        Ok(true)
    }

    pub fn keys(&self) -> impl Iterator<Item = NodeId> {
        self.keys.keys().copied()
    }

    /// The unexpired entries under `key`. Deleted ones are included with their flag set, so that the reader disregards
    /// older copies.
    pub fn get(&self, key: NodeId, now: Instant) -> Vec<Entry> {
        let live = self.keys.get(&key).into_iter().flatten().filter(|held| held.expires > now);
        live.map(|held| Entry {
            key: key.to_wire(),
            data: Some(held.data.clone()),
            creator: held.creator.to_wire(),
            created: Some(held.created),
            stored: Some(held.stored),
            ttl_ms: held.ttl_ms,
            stale: false,
            deleted: held.deleted,
        })
        .collect()
    }

    pub fn delete(&mut self, key: NodeId, creator: NodeId) {
        for held in self.keys.get_mut(&key).into_iter().flatten().filter(|held| held.creator == creator) {
            held.deleted = true;
        }
    }

    pub fn sweep(&mut self, now: Instant) {
        self.keys.retain(|_, held| {
            self.bytes -= held.extract_if(.., |held| held.expires <= now).map(|held| held.cost()).sum::<usize>();
            held.shrink_to_fit();
            !held.is_empty()
        });
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STORE_BYTES_MAX: usize = 4 << 20;

    fn entry(key: NodeId, creator: NodeId, seconds: i64, value: impl Into<Bytes>) -> Entry {
        Entry {
            key: key.to_wire(),
            data: Some(Any { type_url: String::new(), value: value.into() }),
            creator: creator.to_wire(),
            created: Some(Time { seconds, nanoseconds: 0 }),
            ttl_ms: u32::MAX,
            ..Entry::default()
        }
    }

    #[test]
    fn only_a_strictly_later_entry_replaces_or_revives_one() {
        let mut store = Store::new(STORE_BYTES_MAX);
        let now = Instant::now();
        let key = NodeId::random();
        let creator = NodeId::random();
        store.insert(&entry(key, creator, 5, "first"), now, Time::default()).unwrap();
        store.delete(key, creator);
        for (seconds, value, held, deleted) in
            [(4, "older", "first", true), (5, "same", "first", true), (6, "later", "later", false)]
        {
            store.insert(&entry(key, creator, seconds, value), now, Time::default()).unwrap();
            let [entry] = &store.get(key, now)[..] else { panic!("not one entry") };
            assert_eq!((&*entry.data.as_ref().unwrap().value, entry.deleted), (held.as_bytes(), deleted));
        }
    }

    #[test]
    fn an_entry_lives_for_its_ttl_and_a_minute_at_most() {
        let mut store = Store::new(STORE_BYTES_MAX);
        let now = Instant::now();
        let key = NodeId::random();
        store.insert(&entry(key, NodeId::random(), 0, "long"), now, Time::default()).unwrap();
        store
            .insert(&Entry { ttl_ms: 1000, ..entry(key, NodeId::random(), 0, "short") }, now, Time::default())
            .unwrap();
        assert_eq!([0, 1, 59, 60].map(|age| store.get(key, now + Duration::from_secs(age)).len()), [2, 1, 1, 0]);
        store.sweep(now + ENTRY_TTL);
        assert_eq!((store.bytes(), store.keys.len()), (0, 0));
    }

    #[test]
    fn malformed_entries_are_refused() {
        let good = entry(NodeId::random(), NodeId::random(), 0, "");
        for bad in [
            Entry { key: "short".into(), ..good.clone() },
            Entry { creator: Bytes::new(), ..good.clone() },
            Entry { created: None, ..good.clone() },
            Entry { data: None, ..good },
            entry(NodeId::random(), NodeId::random(), 0, vec![0; ENTRY_BYTES_MAX + 1]),
        ] {
            assert_eq!(
                Store::new(STORE_BYTES_MAX).insert(&bad, Instant::now(), Time::default()),
                Err(InsertError::Malformed)
            );
        }
    }

    #[test]
    fn a_flood_is_bounded_and_those_already_held_can_still_refresh() {
        let mut store = Store::new(STORE_BYTES_MAX);
        let now = Instant::now();
        let key = NodeId::random();
        let creator = NodeId::random();
        let large = Bytes::from(vec![0; ENTRY_BYTES_MAX]);
        for _ in 0..100 {
            store.insert(&entry(key, NodeId::random(), 0, large.clone()), now, Time::default()).unwrap();
        }
        store.insert(&entry(key, creator, 0, large.clone()), now, Time::default()).unwrap();
        assert_eq!(store.get(key, now).len(), ENTRIES_PER_KEY_MAX);

        while store.insert(&entry(NodeId::random(), creator, 0, large.clone()), now, Time::default()).is_ok() {}
        assert!(store.bytes() <= STORE_BYTES_MAX);
        assert_eq!(store.insert(&entry(key, creator, 1, large), now, Time::default()), Ok(true));
    }
}
