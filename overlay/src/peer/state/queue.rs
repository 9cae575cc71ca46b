//! Partitions that wait for a turn at something of which only so much may run at once.

use std::collections::BTreeMap;

use super::ids::PartitionName;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    /// A publisher may be on its way. The newest goes first, so that it does not wait behind a flood of others.
    High,
    /// What has been achieved would be lost.
    Normal,
    /// One of many, at start-up or in a takeover.
    Low,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct QueueKey(Priority, i64);

#[derive(Default)]
pub struct PriorityQueue {
    waiting: BTreeMap<QueueKey, PartitionName>,
    issued: i64,
}

impl PriorityQueue {
    /// `current` is the partition's ticket, if it is waiting already. It keeps its place unless this is more urgent.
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
