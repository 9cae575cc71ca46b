//! Which streams are due, which are being worked on, and which have to wait after falling short.

use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use pombal_cluster::Catalog;
use pombal_proto::{
    StreamId,
    archive::{Backfill, StreamFacts},
};
use tokio::time::Instant;

use super::{queues::Urgency, round::Step};
use crate::policy::{
    backfill::{History, Settings, is_fetchable, next_round_at},
    model::Role,
};

const FIRST_RETRY_PAUSE: Duration = Duration::from_secs(2);
const OFF: &str = "backfill.enabled is false";
const REFUSED: &str = "the stream is refused";

#[derive(Default)]
pub struct Schedule {
    /// When the members' last time without listeners ended.
    listening_since: u64,
    due: BTreeMap<(Urgency, StreamId), Step>,
    /// How many of each stream's tasks have yet to end.
    tasks: HashMap<StreamId, usize>,
    retries: HashMap<StreamId, Retry>,
}

struct Retry {
    assigned_in: u64,
    ended_at: Instant,
    /// Counted from `ended_at`. It doubles with each attempt.
    pause: Duration,
}

/// What a look through the catalog has found.
pub struct PlanSummary {
    /// Until another stream is due.
    pub wait: Duration,
    /// By [`History::label`].
    pub counts: HashMap<&'static str, usize>,
}

impl Schedule {
    pub fn listening_since(&self) -> u64 {
        self.listening_since
    }

    /// Every stream is then due, however often it has failed.
    pub fn note_break(&mut self, listening_since: u64) {
        self.listening_since = listening_since;
        self.retries.clear();
    }

    /// `partitions` has the streams that the listeners know of. The others' turn comes when they do.
    pub fn plan(
        &mut self,
        catalog: &Catalog,
        partitions: &HashMap<StreamId, u32>,
        settings: &Settings,
        now: u64,
    ) -> PlanSummary {
        let mut summary = PlanSummary { wait: Duration::MAX, counts: HashMap::new() };
        let none = Backfill::default();
        self.due.clear();
        self.retries.retain(|stream, _| partitions.contains_key(stream));
        for (stream, &partitions) in partitions {
            let Some(entry) = catalog.entry(stream.as_str()) else { continue };
            let Some(facts) = entry.facts.as_ref().filter(|facts| facts.assigned) else { continue };
            let backfill = entry.backfill.as_ref().unwrap_or(&none);
            let history = History::of(stream.as_str(), facts, backfill, self.listening_since, now);
            *summary.counts.entry(history.label()).or_default() += 1;
            if self.tasks.contains_key(stream) {
                continue;
            }
            let retry = self.retries.get(stream).filter(|retry| retry.assigned_in == backfill.assigned_in);
            let pause = retry.map(|it| it.pause.min(settings.compare_interval).saturating_sub(it.ended_at.elapsed()));
            match (self.next_step(stream, facts, backfill, partitions, settings, now), pause) {
                (Err(wait), _) => {
                    summary.wait = summary.wait.min(wait);
                    // A provisional round that keeps being repeated has to keep its growing pause.
                    if !backfill.is_provisional {
                        self.retries.remove(stream);
                    }
                }
                (Ok(_), Some(pause)) if !pause.is_zero() => summary.wait = summary.wait.min(pause),
                (Ok(step), _) => _ = self.due.insert((urgency(stream, backfill), stream.clone()), step),
            }
        }
        summary
    }

    /// The step that is due, or as `Err` the time until one is.
    fn next_step(
        &self,
        stream: &StreamId,
        facts: &StreamFacts,
        backfill: &Backfill,
        partitions: u32,
        settings: &Settings,
        now: u64,
    ) -> Result<Step, Duration> {
        let refuse = |why| if backfill.obstacle == why { Err(Duration::MAX) } else { Ok(Step::Refuse(why)) };
        if !is_fetchable(stream.as_str(), facts, now) {
            let is_unseen = backfill.assigned_in != 0 && backfill.assigned_at == 0;
            return if is_unseen { Ok(Step::Acknowledge) } else { Err(Duration::MAX) };
        }
        match next_round_at(backfill, partitions, self.listening_since, settings) {
            _ if !settings.is_enabled => refuse(OFF),
            _ if partitions == 0 => refuse(REFUSED),
            due_at if due_at <= now || !backfill.obstacle.is_empty() => Ok(Step::List { partitions, is_new: true }),
            _ if backfill.unread().next().is_some() => Ok(Step::List { partitions, is_new: false }),
            due_at => Err(Duration::from_millis(due_at - now)),
        }
    }

    /// The most urgent stream that is due. It has one task from now on.
    pub fn take_due(&mut self) -> Option<(Urgency, StreamId, Step)> {
        let ((urgency, stream), step) = self.due.pop_first()?;
        self.add_task(&stream);
        Some((urgency, stream, step))
    }

    pub fn add_task(&mut self, stream: &StreamId) {
        *self.tasks.entry(stream.clone()).or_default() += 1;
    }

    /// Its next pause is the shortest again.
    pub fn reset_pause(&mut self, stream: &StreamId) {
        self.retries.remove(stream);
    }

    /// After its last task, a stream that is still due waits, and longer each time.
    pub fn end_task(&mut self, stream: StreamId, assigned_in: u64) {
        match self.tasks.remove(&stream) {
            Some(count @ 2..) => _ = self.tasks.insert(stream, count - 1),
            _ => {
                let before = self.retries.get(&stream).filter(|retry| retry.assigned_in == assigned_in);
                let pause = before.map_or(FIRST_RETRY_PAUSE, |retry| retry.pause.saturating_mul(2));
                self.retries.insert(stream, Retry { assigned_in, ended_at: Instant::now(), pause });
            }
        }
    }
}

fn urgency(stream: &StreamId, backfill: &Backfill) -> Urgency {
    match (backfill.round_at == 0 && backfill.assigned_in != 0, Role::of(stream.as_str()) == Some(Role::Admin)) {
        (true, true) => Urgency::NewAdmin,
        (true, false) => Urgency::New,
        (false, true) => Urgency::Admin,
        (false, false) => Urgency::Other,
    }
}
