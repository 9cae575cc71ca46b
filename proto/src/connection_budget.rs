//! Bounds the number of connections, and the memory that they hold, by closing those that have done least.
//!
//! Refusing newcomers at the limit would let a crowd of silent connections lock everyone else out. So each connection
//! has a time until which it is *wanted*. That starts as the time of its arrival, and its owner moves it on as the
//! connection does useful work. While the budget is exceeded, the connection with the earliest such time is closed.
//!
//! Looking useful is cheap, so wanted connections outrank the others only while they hold at most half of the budget.
//! Beyond that they make way themselves, and a newcomer always has time to show what it does.

use std::{collections::HashMap, sync::Arc, time::Instant};

use parking_lot::Mutex;

/// Clones share the budget.
#[derive(Clone)]
pub struct ConnectionBudget(Arc<Mutex<Table>>);

/// One connection's part of the budget, until it is dropped.
pub struct Allowance {
    budget: ConnectionBudget,
    id: u64,
}

struct Table {
    count_max: usize,
    bytes_max: usize,
    bytes: usize,
    admitted: u64,
    entries: HashMap<u64, Entry>,
}

struct Entry {
    bytes: usize,
    wanted_until: Instant,
    close: Box<dyn FnOnce() + Send>,
}

impl ConnectionBudget {
    pub fn new(count_max: usize, bytes_max: usize) -> ConnectionBudget {
        let table = Table { count_max, bytes_max, bytes: 0, admitted: 0, entries: HashMap::new() };
        ConnectionBudget(Arc::new(Mutex::new(table)))
    }

    /// `close` is called if the connection has to make way, which may be at once. It must not use the budget.
    pub fn admit(&self, bytes: usize, wanted_until: Instant, close: impl FnOnce() + Send + 'static) -> Allowance {
        let mut table = self.0.lock();
        table.admitted += 1;
        let id = table.admitted;
        table.entries.insert(id, Entry { bytes, wanted_until, close: Box::new(close) });
        table.bytes += bytes;
        table.close_excess();
        Allowance { budget: self.clone(), id }
    }
}

impl Allowance {
    /// Says what the connection holds now. This may close any connection, this one included.
    pub fn update(&self, bytes: usize, wanted_until: Instant) {
        let mut table = self.budget.0.lock();
        let Some(entry) = table.entries.get_mut(&self.id) else { return };
        entry.wanted_until = wanted_until;
        let before = std::mem::replace(&mut entry.bytes, bytes);
        table.bytes = table.bytes - before + bytes;
        table.close_excess();
    }
}

impl Drop for Allowance {
    fn drop(&mut self) {
        self.budget.0.lock().remove(self.id);
    }
}

impl Table {
    fn remove(&mut self, id: u64) -> Option<Entry> {
        self.entries.remove(&id).inspect(|entry| self.bytes -= entry.bytes)
    }

    fn next_to_close(&self) -> Option<u64> {
        let now = Instant::now();
        let wanted = self.entries.values().filter(|entry| entry.wanted_until > now);
        let (count, bytes) = wanted.fold((0, 0), |(count, bytes), entry| (count + 1, bytes + entry.bytes));
        let wanted_hold_most = count > self.count_max / 2 || bytes > self.bytes_max / 2;
        let candidates = self.entries.iter().filter(|(_, entry)| (entry.wanted_until > now) == wanted_hold_most);
        candidates.map(|(&id, entry)| (entry.wanted_until, id)).min().map(|(_, id)| id)
    }

    fn close_excess(&mut self) {
        while (self.entries.len() > self.count_max || self.bytes > self.bytes_max)
            && let Some(id) = self.next_to_close()
            && let Some(entry) = self.remove(id)
        {
            (entry.close)();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{sync::mpsc, time::Duration};

    use super::*;

    #[test]
    fn the_least_wanted_connections_make_way_for_newcomers_and_for_growing_buffers() {
        let budget = ConnectionBudget::new(3, 100);
        let now = Instant::now();
        let second = |number| now - Duration::from_secs(10) + Duration::from_secs(number);
        let (closing, closed) = mpsc::channel();
        let admit = |name: char, at| {
            let closing = closing.clone();
            budget.admit(10, second(at), move || closing.send(name).unwrap())
        };
        let newly_closed = || closed.try_iter().collect::<String>();

        let [a, b, _c] = [admit('a', 0), admit('b', 1), admit('c', 2)];
        a.update(10, second(3000));
        let d = admit('d', 3);
        assert_eq!(newly_closed(), "b");
        b.update(1000, second(9000));
        assert_eq!(newly_closed(), "", "a closed connection holds nothing");

        d.update(85, second(3));
        assert_eq!(newly_closed(), "c");
        d.update(95, second(3));
        assert_eq!(newly_closed(), "d");

        drop(a);
        admit('e', 4).update(100, second(4));
        assert_eq!(newly_closed(), "", "a dropped allowance is free again");
    }

    #[test]
    fn wanted_connections_cannot_lock_newcomers_out() {
        for (count_max, bytes_max) in [(8, usize::MAX), (usize::MAX, 80)] {
            let budget = ConnectionBudget::new(count_max, bytes_max);
            let (closing, closed) = mpsc::channel();
            let admit = |name: char, wanted_for| {
                let closing = closing.clone();
                let until = Instant::now() + Duration::from_secs(wanted_for);
                budget.admit(10, until, move || closing.send(name).unwrap())
            };
            let _wanted: Vec<_> = "abcdefgh".chars().map(|name| admit(name, 3000)).collect();
            let _newcomers: Vec<_> = "123456".chars().map(|name| admit(name, 0)).collect();
            assert_eq!(closed.try_iter().collect::<String>(), "abcd12");
        }
    }
}
