//! Keeps our descriptor on each partition's list of members, and reads that list.
//!
//! A *round* stores our entry and then fetches the list, in that order: of two nodes that join at once, at least one
//! then sees the other. Entry points do the lookups. Only a few rounds run at a time, new partitions first, and a
//! partition is always in exactly one state: in the queue, in a round, or waiting for its timer.

use std::{
    collections::{BTreeMap, HashMap},
    time::Instant,
};

use pombal_proto::overlay::dht::{
    Entry, ExternalFetchRequest, ExternalFetchResponse, ExternalStoreRequest, ExternalStoreResponse, PeerDescriptor,
};

use super::{Name, Peer, Timer, backoff, calls::Purpose};
use crate::{
    address::{Contact, NodeId},
    limits::{
        ANNOUNCE_RETRY_MIN, ANNOUNCE_TIMEOUT, ANNOUNCEMENTS_AT_ONCE, ENTRY_LIFE, MEMBERS_REMEMBERED, REFRESH_PERIOD,
    },
    rpc::{Body, service},
    timers::TimerKey,
};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct RoundId(u64);

/// A place in the queue. First attempts sort before repeats.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Ticket {
    is_repeat: bool,
    number: u64,
}

#[derive(Default)]
pub(super) struct Announcer {
    queue: BTreeMap<Ticket, Name>,
    rounds: HashMap<RoundId, Round>,
    tickets: u64,
}

struct Round {
    name: Name,
    key: NodeId,
    started: Instant,
    /// Entry points that have yet to finish.
    waiting: usize,
    is_stored: bool,
    is_fetched: bool,
    is_read_back: bool,
    /// An entry point connected after the round began.
    is_outdated: bool,
}

/// One partition's part in all this.
#[derive(Default)]
pub(super) struct Announcement {
    state: State,
    failures: u32,
    live_until: Option<Instant>,
}

#[derive(Clone, Copy, Default)]
enum State {
    #[default]
    New,
    Queued(Ticket),
    Running(RoundId),
    Resting(TimerKey),
}

impl Announcer {
    pub fn waiting(&self) -> usize {
        self.queue.len()
    }
}

impl Announcement {
    pub fn is_live(&self, now: Instant) -> bool {
        self.live_until.is_some_and(|until| until > now)
    }
}

impl Peer {
    pub(super) fn request_announcement(&mut self, name: &Name) {
        self.enqueue(name);
        self.start_rounds();
    }

    pub(super) fn announce_everything(&mut self) {
        for round in self.announcer.rounds.values_mut() {
            round.is_outdated = true;
        }
        for name in self.partitions.keys().cloned().collect::<Vec<_>>() {
            self.enqueue(&name);
        }
        self.start_rounds();
    }

    /// Returns whether an entry of ours may be stored. A round under way runs to its end, unheeded.
    pub(super) fn cancel_announcement(&mut self, announcement: &Announcement) -> bool {
        match announcement.state {
            State::Queued(ticket) => drop(self.announcer.queue.remove(&ticket)),
            State::Resting(timer) => self.timers.cancel(timer),
            State::Running(_) => return true,
            State::New => {}
        }
        announcement.is_live(self.now)
    }

    fn enqueue(&mut self, name: &Name) {
        let Some(partition) = self.partitions.get_mut(name) else { return };
        let is_repeat = match partition.announcement.state {
            State::Queued(_) | State::Running(_) => return,
            State::New => false,
            State::Resting(timer) => {
                self.timers.cancel(timer);
                true
            }
        };
        self.announcer.tickets += 1;
        let ticket = Ticket { is_repeat, number: self.announcer.tickets };
        partition.announcement.state = State::Queued(ticket);
        self.announcer.queue.insert(ticket, name.clone());
    }

    fn start_rounds(&mut self) {
        let (ours, stock) = (self.linked_entry_points(true), self.linked_entry_points(false));
        if ours.is_empty() && stock.is_empty() && !self.serves_as_entry_point {
            return;
        }
        while self.announcer.rounds.len() < ANNOUNCEMENTS_AT_ONCE
            && let Some((ticket, name)) = self.announcer.queue.pop_first()
        {
            let Some(partition) = self.partitions.get_mut(&name) else { continue };
            let (id, key) = (RoundId(ticket.number), partition.key);
            partition.announcement.state = State::Running(id);
            // One stock entry point is enough. Partitions are spread over them, and a failure moves on to the next.
            let turn = usize::from(key.as_bytes()[19]) + partition.announcement.failures as usize;
            let asked: Vec<NodeId> = ours.iter().chain(stock.get(turn % stock.len().max(1))).copied().collect();

            let mut round = Round {
                name,
                key,
                started: self.now,
                waiting: asked.len(),
                is_stored: false,
                is_fetched: false,
                is_read_back: false,
                is_outdated: false,
            };
            let descriptor = self.me.to_wire().pack();
            if self.serves_as_entry_point {
                round.is_stored = self.store_as_entry_point(key, self.me.id, descriptor.clone()).is_ok();
                self.read_list(&mut round, &self.store.get(key, self.now));
            }
            if asked.is_empty() {
                self.end_round(id, round);
                continue;
            }
            self.announcer.rounds.insert(id, round);
            let request = ExternalStoreRequest { key: key.to_wire(), data: Some(descriptor) }.pack();
            for node in asked {
                let purpose = Purpose::Store(id);
                self.call(node, service::LAYER_0, "externalStoreData", request.clone(), ANNOUNCE_TIMEOUT, purpose);
            }
        }
    }

    pub(super) fn store_answered(&mut self, id: RoundId, node: NodeId, response: Option<ExternalStoreResponse>) {
        let Some(round) = self.announcer.rounds.get_mut(&id) else { return };
        round.is_stored |= response.is_some_and(|response| !response.holders.is_empty());
        // Even after a failure: the members on the list can still be called.
        let request = ExternalFetchRequest { key: round.key.to_wire() };
        self.call(node, service::LAYER_0, "externalFetchData", request.pack(), ANNOUNCE_TIMEOUT, Purpose::Fetch(id));
    }

    pub(super) fn fetch_answered(&mut self, id: RoundId, response: Option<ExternalFetchResponse>) {
        let Some(mut round) = self.announcer.rounds.remove(&id) else { return };
        if let Some(response) = response {
            self.read_list(&mut round, &response.entries);
        }
        round.waiting -= 1;
        if round.waiting > 0 {
            self.announcer.rounds.insert(id, round);
        } else {
            self.end_round(id, round);
            self.start_rounds();
        }
    }

    fn read_list(&mut self, round: &mut Round, entries: &[Entry]) {
        let listed = entries.iter().filter(|entry| !entry.deleted);
        let contacts = listed.filter_map(|entry| Contact::from_wire(&PeerDescriptor::unpack(entry.data.as_ref()?)?));
        let (own, mut others): (Vec<_>, Vec<_>) = contacts.partition(|contact| contact.id == self.me.id);
        others.truncate(MEMBERS_REMEMBERED);
        round.is_fetched = true;
        round.is_read_back |= own.iter().any(|own| own.to_wire() == self.me.to_wire());
        self.meet_listed(&round.name, others);
    }

    fn end_round(&mut self, id: RoundId, round: Round) {
        let Some(announcement) = self.partitions.get_mut(&round.name).map(|partition| &mut partition.announcement)
        else {
            return;
        };
        if !matches!(announcement.state, State::Running(current) if current == id) {
            return;
        }
        let outcome = match round {
            Round { is_stored: false, .. } => "not_stored",
            Round { is_fetched: false, .. } => "not_fetched",
            // Anyone can overwrite or delete our entry.
            Round { is_read_back: false, .. } => "not_listed",
            _ => "ok",
        };
        metrics::counter!("pombal_overlay_announcements_total", "outcome" => outcome).increment(1);
        if round.is_stored {
            announcement.live_until = Some(round.started + ENTRY_LIFE);
        }
        announcement.failures = if outcome == "ok" { 0 } else { announcement.failures.saturating_add(1) };
        let rest = match announcement.failures {
            _ if round.is_outdated => ANNOUNCE_RETRY_MIN,
            0 => REFRESH_PERIOD,
            failures => backoff(ANNOUNCE_RETRY_MIN, REFRESH_PERIOD / 2, failures),
        };
        let at = self.in_about(rest);
        if let Some(partition) = self.partitions.get_mut(&round.name) {
            partition.announcement.state = State::Resting(self.timers.set(at, Timer::Refresh(round.name.clone())));
        }
        if round.is_stored && round.is_fetched {
            self.await_members(&round.name);
        }
    }
}
