//! Looks up the member lists of the partitions that we have joined.
//!
//! A *survey* is one such lookup. It has three uses:
//!
//! - It finds members to become our neighbours.
//! - It finds nodes that are nearer to the key than our holders. We link to them and announce again.
//! - It shows whether our entry is listed. If it is not, we announce again.
//!
//! A partition is surveyed when it is joined, and regularly while it has neighbours. Idle partitions take turns at a
//! fixed total rate, however many there are, so each may wait a long time. A new member does not mind, since it finds us
//! through our entry.
//!
//! A member that came before us has stopped looking, so we have to find it. For its sake a partition without a neighbour
//! from outside the cluster gets a few *rechecks*, which are early surveys: after the join, after it loses its last such
//! neighbour, and for as long as the list names a member that we have not reached.

use std::time::Duration;

use pombal_proto::overlay::dht::PeerDescriptor;
use rand::Rng;

use super::state::{LookupResult, PartitionName, Peer, Priority, RecheckReason, Rechecks, Requester, Survey, Timer};
use crate::{
    address::Contact,
    limits::{ANNOUNCE_RETRY_MIN, CONCURRENT_SURVEYS_MAX, IDLE_SURVEY_INTERVAL, SURVEY_PERIOD, UPDATE_PERIOD},
    rpc::Body,
    timers::backoff,
};

/// How often in a row a survey is repeated at once because it revealed nearer holders.
const REPEATS_MAX: u8 = 3;
/// How many surveys in a row may miss our entry and still trigger a new announcement. One is too few: after a partition
/// is left and joined again, the withdrawal travels hop by hop, and can arrive after that announcement too.
const MISSES_REPAIRED_MAX: u8 = 3;

impl Peer {
    pub(super) fn survey(&mut self, name: &PartitionName, priority: Priority) {
        let Some(Survey { queue_key, .. }) = self.partitions.get_mut(name).map(|it| &mut it.survey) else { return };
        *queue_key = Some(self.surveyor.queue.push(name, priority, *queue_key));
        self.start_surveys();
    }

    /// Surveys a partition that has neighbours, unless that was done recently. Its list may name members of a group
    /// that formed separately from ours.
    pub(super) fn survey_if_older(&mut self, name: &PartitionName, is_new_activity: bool) {
        let age = if is_new_activity { UPDATE_PERIOD } else { SURVEY_PERIOD };
        if self
            .partitions
            .get(name)
            .is_some_and(|it| it.is_join_complete && it.survey.last.is_none_or(|at| at + age <= self.now))
        {
            self.survey(name, Priority::Normal);
        }
    }

    /// Called after a time without any link, during which members may have changed.
    pub(super) fn survey_all_partitions(&mut self) {
        for (name, partition) in self.partitions.iter_mut().filter(|(_, it)| it.is_join_complete) {
            partition.survey.queue_key =
                Some(self.surveyor.queue.push(name, Priority::Low, partition.survey.queue_key));
        }
        self.start_surveys();
    }

    pub(super) fn recheck_after_last_neighbor(&mut self, name: &PartitionName) {
        let jitter = self.jitter();
        let Some(Survey { rechecks, timer, queue_key, .. }) = self.partitions.get_mut(name).map(|it| &mut it.survey)
        else {
            return;
        };
        *rechecks = Rechecks::default();
        rechecks.start(RecheckReason::Member);
        // A survey that is queued or under way sets the next one itself.
        if queue_key.is_some() {
            self.survey(name, Priority::Normal);
        } else if timer.is_some()
            && let Some((delay, priority)) = rechecks.next(self.now, SURVEY_PERIOD, jitter)
        {
            self.schedule_survey(name, delay, priority);
        }
    }

    /// Whether the entry is ours, or was left behind by a server of our cluster that has stopped or restarted.
    fn is_own_or_leftover(&self, listed: &Contact) -> bool {
        let is_gone = self.cluster_ids.contains(&listed.id) && self.links.get(listed.id).is_none();
        let mut servers = self.discovery.cluster_contacts.iter().chain([&self.me]);
        let has_cluster_address = listed.endpoint.is_some() && servers.any(|server| server.endpoint == listed.endpoint);
        listed.id == self.me.id || !self.cluster_peers.contains(&listed.id) && (is_gone || has_cluster_address)
    }

    fn schedule_survey(&mut self, name: &PartitionName, delay: Duration, priority: Priority) {
        if let Some(partition) = self.partitions.get_mut(name) {
            let timer = self.timers.set(self.now + delay, Timer::Survey(name.clone(), priority));
            self.timers.cancel(partition.survey.timer.replace(timer));
        }
    }

    pub(super) fn cancel_survey(&mut self, survey: &Survey) {
        self.surveyor.queue.cancel(survey.queue_key);
        self.timers.cancel(survey.timer);
    }

    fn start_surveys(&mut self) {
        while self.can_reach_network()
            && self.surveyor.running < CONCURRENT_SURVEYS_MAX
            && let Some(name) = self.surveyor.queue.pop()
            && let Some(partition) = self.partitions.get_mut(&name)
        {
            self.timers.cancel(partition.survey.timer.take());
            partition.survey.queue_key = None;
            partition.survey.last = Some(self.now);
            self.surveyor.running += 1;
            let key = partition.key;
            self.look_up(key, Requester::Survey(name));
        }
    }

    pub(super) fn survey_finished(&mut self, name: &PartitionName, found: LookupResult) {
        self.surveyor.running -= 1;
        self.act_on_survey(name, found);
        self.start_surveys();
    }

    fn act_on_survey(
        &mut self,
        name: &PartitionName,
        LookupResult { entries, nearest, is_complete, lists_us }: LookupResult,
    ) {
        let listed = entries.iter().filter(|entry| !entry.deleted);
        let contacts = listed.filter_map(|entry| Contact::from_wire(&PeerDescriptor::unpack(entry.data.as_ref()?)?));
        let others: Vec<Contact> = contacts.filter(|contact| !self.is_own_or_leftover(contact)).collect();
        let lists_outsider = others.iter().any(|contact| !self.cluster_peers.contains(&contact.id));
        self.add_listed_members(name, others);

        let wanted = self.holders_wanted();
        let jitter = self.jitter();
        let phase = self.rng.random();
        let Some(partition) = self.partitions.get(name) else { return };
        let is_better =
            |it: &&Contact| partition.announcement.is_better_holder(it.id.short_distance(partition.key), wanted);
        let unlinked = nearest.iter().filter(is_better).filter(|it| self.links.get(it.id).is_none());
        let better: Vec<&Contact> = unlinked.collect();
        let found_nearer = better.into_iter().filter(|contact| self.ensure_holder_link(contact)).count() > 0;
        // Anyone can overwrite or delete our entry.
        let is_listed = lists_us || self.links.count() == 0;
        let outcome = if !is_complete {
            "no_answer"
        } else if is_listed {
            "listed"
        } else {
            "not_listed"
        };
        metrics::counter!("pombal_overlay_surveys_total", "outcome" => outcome).increment(1);

        let idle_period = SURVEY_PERIOD.max(IDLE_SURVEY_INTERVAL * self.partitions.len() as u32);
        let Some(partition) = self.partitions.get_mut(name) else { return };
        let is_active = partition.is_active(&self.cluster_peers);
        let survey = &mut partition.survey;
        if is_active {
            survey.rechecks = Rechecks::default();
        } else if lists_outsider {
            survey.rechecks.start(RecheckReason::Member);
        } else if !partition.is_join_complete {
            let is_bulk = partition.priority != Priority::High;
            survey.rechecks.start(if is_bulk { RecheckReason::BulkJoin } else { RecheckReason::Join });
        }
        survey.failures = if is_complete && is_listed { 0 } else { survey.failures.saturating_add(1) };
        survey.repeats = if found_nearer { survey.repeats.saturating_add(1) } else { 0 };
        let usual = match survey.failures {
            // After the rechecks, the first periodic survey falls at a random point of the period. Otherwise partitions
            // that were joined together would be due together.
            0 if !survey.is_periodic => (SURVEY_PERIOD + (idle_period - SURVEY_PERIOD).mul_f64(phase), Priority::Idle),
            0 => (idle_period.mul_f64(jitter), Priority::Idle),
            failures => (backoff(ANNOUNCE_RETRY_MIN, idle_period, failures.into()).mul_f64(jitter), Priority::Low),
        };
        let recheck = survey.rechecks.next(self.now, idle_period, jitter);
        survey.is_periodic = recheck.is_none() && survey.failures == 0;
        let (delay, next_priority) = recheck.map_or(usual, |recheck| recheck.min(usual));

        let priority = partition.priority;
        let is_early_miss = survey.failures <= MISSES_REPAIRED_MAX;
        let is_final = is_complete && (!found_nearer || survey.repeats > REPEATS_MAX);
        self.schedule_survey(name, delay, next_priority);
        if is_final {
            self.start_join_timer(name);
        }
        if (found_nearer && !is_final) || (!is_listed && is_early_miss) {
            self.announce(name, priority.min(Priority::Normal));
        }
    }
}
