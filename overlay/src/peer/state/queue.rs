//! Partitions that wait for a turn at something of which only so much may run at once.

use std::collections::BTreeMap;

use super::ids::Name;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    /// A publisher may be on its way. The newest goes first, so that it does not wait behind a flood of others.
    Now,
    /// What has been achieved would be lost.
    Upkeep,
    /// One of many, at start-up or in a takeover.
    Backlog,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(Urgency, i64);

#[derive(Default)]
pub struct Queue {
    waiting: BTreeMap<Ticket, Name>,
    issued: i64,
}

impl Queue {
    /// `held` is the partition's ticket, if it is waiting already. It keeps its place unless this is more urgent.
    pub fn push(&mut self, name: &Name, urgency: Urgency, held: Option<Ticket>) -> Ticket {
        if let Some(held) = held.filter(|held| held.0 <= urgency) {
            return held;
        }
        self.cancel(held);
        self.issued += 1;
        let ticket = Ticket(urgency, if urgency == Urgency::Now { -self.issued } else { self.issued });
        self.waiting.insert(ticket, name.clone());
        ticket
    }

    pub fn cancel(&mut self, ticket: Option<Ticket>) {
        ticket.and_then(|ticket| self.waiting.remove(&ticket));
    }

    pub fn pop(&mut self) -> Option<Name> {
        self.waiting.pop_first().map(|(_, name)| name)
    }

    pub fn len(&self) -> usize {
        self.waiting.len()
    }
}
