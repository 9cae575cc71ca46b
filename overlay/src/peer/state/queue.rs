//! A priority queue of the partitions that wait for an announcement or a survey. Only a limited number of each run at
//! once.

use std::collections::BTreeMap;

use super::ids::PartitionName;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    /// A new join, for which a publisher may be about to arrive. The newest goes first, so that it does not wait behind
    /// a burst of others.
    High,
    /// Work that keeps a joined partition announced and connected.
    Normal,
    /// One of many, such as the joins at start-up or when taking over from another server.
    Low,
    /// A survey that is unlikely to find anything.
    Idle,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct QueueKey(Priority, i64);

#[derive(Default)]
pub struct PriorityQueue {
    waiting: BTreeMap<QueueKey, PartitionName>,
    issued: i64,
}

impl PriorityQueue {
    /// Queues a partition. `current` is its key if it is already queued. It then keeps its place, unless `priority` is
    /// higher.
    pub fn push(&mut self, name: &PartitionName, priority: Priority, current: Option<QueueKey>) -> QueueKey {
        if let Some(current) = current.filter(|current| current.0 <= priority) {
            return current;
        }
        self.cancel(current);
        self.issued += 1;
        let key = QueueKey(priority, if priority == Priority::High { -self.issued } else { self.issued });
        self.waiting.insert(key, name.clone());
        key
    }

    pub fn cancel(&mut self, key: Option<QueueKey>) {
        key.and_then(|key| self.waiting.remove(&key));
    }

    pub fn pop(&mut self) -> Option<PartitionName> {
        self.waiting.pop_first().map(|(_, name)| name)
    }

    pub fn len(&self) -> usize {
        self.waiting.len()
    }
}
