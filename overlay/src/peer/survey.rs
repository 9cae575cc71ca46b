//! Reads partitions' lists back: to meet their members, to find nearer holders, and to see that we are listed.
//!
//! A partition is surveyed when it is joined and while it is active. Idle ones take turns at a fixed rate, however many
//! there are: newcomers find us, and what one lookup reveals of the network serves every key nearby.

use pombal_proto::overlay::dht::PeerDescriptor;
use rand::Rng;

use super::state::{Asker, Found, Name, Peer, Survey, Timer, Urgency};
use crate::{
    address::Contact,
    limits::{ANNOUNCE_RETRY_MIN, IDLE_SURVEY_GAP, SURVEY_PERIOD, SURVEYS_AT_ONCE, UPDATE_PERIOD},
    rpc::Body,
    timers::backoff,
};

/// The share of entries found is an average over about this many surveys.
const SAMPLE: f64 = 200.0;
/// How often in a row a survey is repeated at once because it revealed nearer holders.
const MOVES_MAX: u8 = 3;
/// Misses in a row that have the entry stored again. Once is too few: the withdrawal of a partition that was left and
/// joined again travels hop by hop, and can arrive after that store too.
const MISSES_MENDED_MAX: u8 = 3;

impl Peer {
    pub(super) fn survey(&mut self, name: &Name, urgency: Urgency) {
        let Some(Survey { ticket, .. }) = self.partitions.get_mut(name).map(|it| &mut it.survey) else { return };
        *ticket = Some(self.surveyor.queue.push(name, urgency, *ticket));
        self.start_surveys();
    }

    /// For a partition that has neighbours. Its list may name members who formed a group apart from ours.
    pub(super) fn survey_if_older(&mut self, name: &Name, is_new_activity: bool) {
        let age = if is_new_activity { UPDATE_PERIOD } else { SURVEY_PERIOD };
        if self
            .partitions
            .get(name)
            .is_some_and(|it| it.is_settled && it.survey.last.is_none_or(|at| at + age <= self.now))
        {
            self.survey(name, Urgency::Upkeep);
        }
    }

    /// After a time without any link, in which members may have come and gone.
    pub(super) fn survey_everything(&mut self) {
        for (name, partition) in self.partitions.iter_mut().filter(|(_, it)| it.is_settled) {
            partition.survey.ticket = Some(self.surveyor.queue.push(name, Urgency::Backlog, partition.survey.ticket));
        }
        self.start_surveys();
    }

    pub(super) fn cancel_survey(&mut self, survey: &Survey) {
        self.surveyor.queue.cancel(survey.ticket);
        self.timers.cancel(survey.timer);
    }

    fn start_surveys(&mut self) {
        while self.can_reach_network()
            && self.surveyor.running < SURVEYS_AT_ONCE
            && let Some(name) = self.surveyor.queue.pop()
            && let Some(partition) = self.partitions.get_mut(&name)
        {
            self.timers.cancel(partition.survey.timer.take());
            (partition.survey.ticket, partition.survey.last) = (None, Some(self.now));
            self.surveyor.running += 1;
            let key = partition.key;
            self.look_up(key, Asker::Survey(name));
        }
    }

    pub(super) fn surveyed(&mut self, name: &Name, found: Found) {
        self.surveyor.running -= 1;
        self.act_on_survey(name, found);
        self.start_surveys();
    }

    fn act_on_survey(&mut self, name: &Name, Found { entries, nearest, is_complete, lists_us }: Found) {
        let listed = entries.iter().filter(|entry| !entry.deleted);
        let contacts = listed.filter_map(|entry| Contact::from_wire(&PeerDescriptor::unpack(entry.data.as_ref()?)?));
        self.meet_listed(name, contacts.filter(|contact| contact.id != self.me.id).collect());

        let (wanted, spread, phase) = (self.holders_wanted(), self.jitter(), self.rng.random());
        let Some(partition) = self.partitions.get(name) else { return };
        let is_better = |it: &&Contact| partition.announcement.would_gain(it.id.rough_distance(partition.key), wanted);
        let unlinked = nearest.iter().take(wanted).filter(is_better).filter(|it| self.links.get(it.id).is_none());
        let better: Vec<&Contact> = unlinked.collect();
        let has_moved = better.into_iter().filter(|contact| self.reach(contact)).count() > 0;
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
        let (share, sample) = (&mut self.surveyor.found_share, f64::from(is_listed));
        *share = Some(share.map_or(sample, |share| share + (sample - share) / SAMPLE));

        let idle_period = SURVEY_PERIOD.max(IDLE_SURVEY_GAP * self.partitions.len() as u32);
        let Some(partition) = self.partitions.get_mut(name) else { return };
        let survey = &mut partition.survey;
        survey.failures = if is_complete && is_listed { 0 } else { survey.failures.saturating_add(1) };
        survey.moves = if has_moved { survey.moves.saturating_add(1) } else { 0 };
        let rest = match survey.failures {
            // The first is anywhere in the period, since all that joined together would otherwise come due together.
            0 if !partition.is_settled => SURVEY_PERIOD + (idle_period - SURVEY_PERIOD).mul_f64(phase),
            0 => idle_period.mul_f64(spread),
            failures => backoff(ANNOUNCE_RETRY_MIN, idle_period, failures.into()).mul_f64(spread),
        };
        self.timers.cancel(survey.timer);
        survey.timer = Some(self.timers.set(self.now + rest, Timer::Survey(name.clone())));

        let (urgency, is_early_miss) = (partition.urgency, survey.failures <= MISSES_MENDED_MAX);
        let is_final = is_complete && (!has_moved || survey.moves > MOVES_MAX);
        if is_final {
            self.await_members(name);
        }
        if (has_moved && !is_final) || (!is_listed && is_early_miss) {
            self.announce(name, urgency.min(Urgency::Upkeep));
        }
    }
}
