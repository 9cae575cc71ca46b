//! Keeps our entry on each partition's member list, so that publishers can find us.
//!
//! An entry expires after a minute, so each partition is announced again about every 42 seconds. One attempt is a
//! *round*: it sends the entry directly to the linked nodes nearest to the partition's key, and to all that tie with
//! them. Only so many rounds run at once, and the others wait in a priority queue. A round frees its slot when the first
//! holder confirms, so a slow holder delays nothing. A failed round is retried with backoff.
//!
//! Each partition remembers its holders. It is announced early in three cases:
//!
//! - Two holders have been lost, or displaced by nearer nodes.
//! - A new link is nearer to the key than every holder or ties with the nearest, so that lookups may now end there.
//! - A change leaves fewer than two holders.
//!
//! While the entry is stored, a round makes no lookup, which keeps thousands of partitions cheap. The price is that it can
//! miss a nearer node to which we have no link. `explore` and `survey` find such nodes and link to them.

use pombal_proto::overlay::dht::StoreRequest;

use super::state::{Announcement, CallPurpose, PartitionName, Peer, Priority, Round, RoundId, Timer};
use crate::{
    address::NodeId,
    limits::{
        ANNOUNCE_RETRY_MIN, ENTRY_TTL, HOLDER_CHANGES_MAX, HOLDERS_WHEN_MANY, MANY_PARTITIONS, NEAREST_NODES,
        REFRESH_PERIOD, STORE_TIMEOUT, concurrent_announcements_max,
    },
    rpc::{Body, service},
    timers::backoff,
};

impl Peer {
    pub(super) fn holders_wanted(&self) -> usize {
        if self.partitions.len() > MANY_PARTITIONS { HOLDERS_WHEN_MANY } else { NEAREST_NODES }
    }

    pub(super) fn announce(&mut self, name: &PartitionName, priority: Priority) {
        let Some(Announcement { queue_key, .. }) = self.partitions.get_mut(name).map(|it| &mut it.announcement) else {
            return;
        };
        *queue_key = Some(self.announcer.queue.push(name, priority, *queue_key));
        self.start_rounds();
    }

    /// Returns whether an entry of ours may still be stored. A running round continues, and its result is ignored.
    pub(super) fn cancel_announcement(&mut self, announcement: &Announcement) -> bool {
        self.announcer.queue.cancel(announcement.queue_key);
        self.timers.cancel(announcement.timer);
        announcement.round.is_some() || announcement.is_live(self.now)
    }

    /// Called when a link opens or closes. Queues an early announcement for the partitions whose holders changed too
    /// much.
    pub(super) fn review_holders(&mut self, node: NodeId, is_linked: bool) {
        let wanted = self.holders_wanted();
        for (name, partition) in &mut self.partitions {
            let distance = node.short_distance(partition.key);
            let announcement = &mut partition.announcement;
            let is_affected = match is_linked {
                true => announcement.is_better_holder(distance, wanted),
                false => announcement.holders.contains(&distance),
            };
            if !is_affected || announcement.queue_key.is_some() || announcement.is_locating {
                continue;
            }
            announcement.holders.retain(|&holder| holder != distance);
            announcement.holder_changes = announcement.holder_changes.saturating_add(1);
            let is_as_near = |&first: &u64| distance < first || NodeId::distances_tie(distance, first);
            let lookups_end_there = is_linked && announcement.holders.first().is_some_and(is_as_near);
            if lookups_end_there
                || announcement.holder_changes >= HOLDER_CHANGES_MAX
                || announcement.holders.len() < usize::from(HOLDER_CHANGES_MAX)
            {
                announcement.queue_key = Some(self.announcer.queue.push(name, Priority::Normal, None));
            }
        }
        self.start_rounds();
    }

    pub(super) fn start_rounds(&mut self) {
        while self.can_reach_network()
            && self.announcer.running() < concurrent_announcements_max(self.partitions.len())
            && let Some(name) = self.announcer.queue.pop()
        {
            self.start_round(name);
        }
    }

    fn start_round(&mut self, name: PartitionName) {
        let Some(partition) = self.partitions.get_mut(&name) else { return };
        let (key, announcement) = (partition.key, &mut partition.announcement);
        self.announcer.rounds_started += 1;
        let id = RoundId(self.announcer.rounds_started);
        self.timers.cancel(announcement.timer.take());
        announcement.queue_key = None;
        announcement.round = Some(id);
        announcement.is_locating = !announcement.is_located || !announcement.is_live(self.now);
        if announcement.is_locating { self.locate(id, name, key) } else { self.store_entry(id, name) }
    }

    /// Does nothing if the partition has been left, or has a newer round.
    pub(super) fn store_entry(&mut self, id: RoundId, name: PartitionName) {
        let wanted = self.holders_wanted();
        let Some(partition) = self.partitions.get_mut(&name).filter(|it| it.announcement.round == Some(id)) else {
            return;
        };
        let (key, announcement) = (partition.key, &mut partition.announcement);
        // Pending links count too, so that a node which has just been found gets the entry.
        let holders = match announcement.is_locating {
            true => self.links.choose_first_holders(key, wanted, self.now),
            false => self.links.choose_holders(key, wanted, self.now),
        };
        (announcement.is_locating, announcement.is_located) = (false, true);
        announcement.holder_changes = 0;
        announcement.holders = holders.iter().map(|holder| holder.short_distance(key)).collect();

        let data = Some(self.me.to_wire().pack());
        let creator = self.me.id.to_wire();
        let created = Some(self.wall_time());
        let request = StoreRequest { key: key.to_wire(), data, creator, created, ttl_ms: ENTRY_TTL.as_millis() as u32 };
        let body = request.pack();
        // If we are among the nodes nearest to the key, lookups can end here, so we hold the entry too.
        if self.links.count_nearer(key, self.me.id, NEAREST_NODES) < NEAREST_NODES {
            let _ = self.hold_original(request);
        }
        let round = Round { name, started: self.now, unanswered: holders.len() };
        if holders.is_empty() {
            return self.end_round(id, round, self.links.count() == 0);
        }
        self.announcer.rounds.insert(id, round);
        for holder in holders {
            self.lock_link(holder);
            self.links.note_store_sent(holder, self.now);
            self.call(holder, service::LAYER_0, "storeData", body.clone(), STORE_TIMEOUT, CallPurpose::Store(id, key));
        }
    }

    pub(super) fn store_answered(&mut self, id: RoundId, key: NodeId, holder: NodeId, is_stored: bool) {
        self.links.note_store_ended(holder, is_stored, self.now);
        // Only now, since its link may have been pending when the entry was sent.
        self.explore_around(holder, key);
        let Some(mut round) = self.announcer.rounds.remove(&id) else { return };
        round.unanswered -= 1;
        if is_stored || round.unanswered == 0 {
            self.end_round(id, round, is_stored);
            self.start_rounds();
        } else {
            self.announcer.rounds.insert(id, round);
        }
    }

    fn end_round(&mut self, id: RoundId, Round { name, started, .. }: Round, is_stored: bool) {
        let outcome = if is_stored { "stored" } else { "not_stored" };
        metrics::counter!("pombal_overlay_announcements_total", "outcome" => outcome).increment(1);
        let jitter = self.jitter();
        let Some(partition) = self.partitions.get_mut(&name).filter(|it| it.announcement.round == Some(id)) else {
            return;
        };
        let announcement = &mut partition.announcement;
        let had_lapsed = !announcement.is_live(self.now);
        announcement.round = None;
        announcement.failures = if is_stored { 0 } else { announcement.failures.saturating_add(1) };
        let due = match announcement.failures {
            0 => started + REFRESH_PERIOD.mul_f64(jitter),
            failures => self.now + backoff(ANNOUNCE_RETRY_MIN, REFRESH_PERIOD / 4, failures.into()).mul_f64(jitter),
        };
        announcement.timer = Some(self.timers.set(due, Timer::Refresh(name.clone())));
        if is_stored {
            announcement.expires_at = Some(started + ENTRY_TTL);
            // The survey comes after the store. Then, of two nodes that join at once, at least one sees the other.
            if had_lapsed || !partition.is_join_complete {
                let priority = partition.priority;
                self.survey(&name, priority);
            }
        }
    }
}
