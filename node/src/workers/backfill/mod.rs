//! On the leader: fetches the history that we lack from each stream's other providers, its *sources*.
//!
//! ```text
//! schedule ─▶ round ─▶ queues ─▶ fetch ─▶ partition ─▶ questions ─▶ provider ─▶ a source
//!  what is     who are   one for   cursors   windows │     retries,     URLs, pace
//!  due         sources   each                        │     allowance
//!                                                    └─▶ admit ─▶ the log
//! ```
//!
//! No source is trusted. Its rows pass ingest's checks, and what it can cost is bounded for each answer, each stream and each
//! provider. Progress is replicated, so a new leader goes on where the last one stopped. [`crate::policy::backfill`] says when
//! a stream is due.

mod admit;
mod allowance;
mod context;
mod fetch;
mod partition;
mod provider;
mod questions;
mod queues;
mod round;
mod schedule;

use std::{sync::Arc, time::Duration};

use pombal_chain::ProviderUrls;
use pombal_cluster::worker::{Throttle, WorkError, Worked, Worker};
use pombal_proto::{
    StreamId,
    archive::{BackfillNotes, command::Kind},
};
use tokio::{
    sync::watch,
    task::JoinSet,
    time::{Instant, sleep_until},
};

pub use self::context::Context;
use self::{
    fetch::{Fetched, fetch},
    provider::Provider,
    queues::{Queues, Urgency},
    schedule::Schedule,
};
use super::listen::PartitionCounts;
use crate::{clock, observations::OwnObservations, policy::backfill::History};

/// How soon it notices that it leads, or that the listeners have had a break.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// A plan looks through all streams.
const PLAN_INTERVAL_MIN: Duration = Duration::from_millis(100);
/// In case the clock has jumped.
const PLAN_INTERVAL_MAX: Duration = Duration::from_secs(600);
/// Each asks the chain about every registered provider.
const ROUNDS_AT_ONCE: usize = 32;

pub struct FetchHistory {
    context: Arc<Context>,
    observations: OwnObservations,
    partitions: watch::Receiver<PartitionCounts>,
    facts_version: u64,
    /// `None` on a member that does not lead.
    leading: Option<Leading>,
}

/// Dropping it stops every task.
struct Leading {
    schedule: Schedule,
    queues: Queues,
    tasks: JoinSet<Ended>,
    rounds: usize,
    ended: Option<Ended>,
    asked_spools_at: Option<Instant>,
    planned_at: Option<Instant>,
    next_plan_at: Instant,
    planning: Throttle,
}

enum Ended {
    Round(Urgency, StreamId, anyhow::Result<Vec<ProviderUrls>>),
    Fetch(Urgency, StreamId, Arc<Provider>, Fetched),
}

impl FetchHistory {
    pub fn new(context: Context, observations: OwnObservations, partitions: watch::Receiver<PartitionCounts>) -> Self {
        FetchHistory { context: Arc::new(context), observations, partitions, facts_version: 0, leading: None }
    }
}

impl Worker for FetchHistory {
    const NAME: &'static str = "fetch history";

    async fn wait(&mut self) {
        let poll_at = Instant::now() + POLL_INTERVAL;
        let Some(leading) = &mut self.leading else { return sleep_until(poll_at).await };
        tokio::select! {
            Some(ended) = leading.tasks.join_next() => {
                leading.ended = Some(ended.unwrap_or_else(|bug| std::panic::resume_unwind(bug.into_panic())));
            }
            version = self.context.cluster.facts_changed(self.facts_version) => {
                self.facts_version = version;
                leading.plan_within(Duration::ZERO);
            }
            Ok(()) = self.partitions.changed() => leading.plan_within(Duration::ZERO),
            () = sleep_until(leading.next_plan_at.min(poll_at)) => {}
        }
    }

    async fn work(&mut self) -> Result<Worked, WorkError> {
        let context = &self.context;
        let cluster = &context.cluster;
        if !cluster.is_leader() || cluster.active_format() < Kind::Backfill(BackfillNotes::default()).format() {
            if self.leading.take().is_some() {
                report(|_| 0);
            }
            return Ok(Worked::Nothing);
        }
        let leading = self.leading.get_or_insert_with(Leading::new);
        let outcome = leading.ended.take().map_or(Ok(Worked::Nothing), |ended| leading.go_on_from(context, ended));

        leading.look_for_break(context, self.observations.get().listening_since).await;
        if leading.next_plan_at <= Instant::now() {
            let partitions = self.partitions.borrow().clone();
            leading.plan(context, &partitions);
        }
        leading.start_tasks(context);
        outcome
    }
}

impl Leading {
    fn new() -> Leading {
        Leading {
            schedule: Schedule::default(),
            queues: Queues::default(),
            tasks: JoinSet::new(),
            rounds: 0,
            ended: None,
            asked_spools_at: None,
            planned_at: None,
            next_plan_at: Instant::now(),
            planning: Throttle::default(),
        }
    }

    fn plan_within(&mut self, time: Duration) {
        let wanted = Instant::now() + time.min(PLAN_INTERVAL_MAX);
        let allowed = self.planned_at.map_or(wanted, |at| wanted.max(at + PLAN_INTERVAL_MIN));
        self.next_plan_at = self.next_plan_at.min(self.planning.allowed(allowed));
    }

    async fn look_for_break(&mut self, context: &Context, listening_since: u64) {
        let is_news = listening_since != 0 && listening_since != self.schedule.listening_since();
        if !is_news || self.asked_spools_at.is_some_and(|at| at.elapsed() < POLL_INTERVAL) {
            return;
        }
        // A spool has its rows' times of arrival, which no source can give us. So it goes first.
        if context.cluster.status().await.members.iter().all(|member| member.spool_bytes.unwrap_or(0) == 0) {
            self.schedule.note_break(listening_since);
            self.plan_within(Duration::ZERO);
        }
        self.asked_spools_at = Some(Instant::now());
    }

    fn plan(&mut self, context: &Context, partitions: &PartitionCounts) {
        let (now, began_at) = (clock::now_millis(), Instant::now());
        let summary =
            context.cluster.with_catalog(|catalog| self.schedule.plan(catalog, partitions, &context.settings, now));
        report(|label| summary.counts.get(label).copied().unwrap_or(0));
        self.queues.forget_idle();
        self.planning.note_pass(began_at);
        self.planned_at = Some(Instant::now());
        self.next_plan_at = Instant::now() + PLAN_INTERVAL_MAX;
        self.plan_within(summary.wait);
    }

    fn start_tasks(&mut self, context: &Arc<Context>) {
        // In an outage each would only fail, and then wait for longer than the outage lasts.
        while self.rounds < ROUNDS_AT_ONCE
            && context.registry.outage().is_none()
            && let Some((urgency, stream, step)) = self.schedule.take_due()
        {
            let taking = round::take(context.clone(), stream.clone(), step);
            self.tasks.spawn(async move { Ended::Round(urgency, stream, taking.await) });
            self.rounds += 1;
        }
        while let Some((provider, urgency, stream)) = self.queues.start() {
            let fetching = fetch(context.clone(), provider.clone(), stream.clone());
            self.tasks.spawn(async move { Ended::Fetch(urgency, stream, provider, fetching.await) });
        }
    }

    /// A source's failure is its stream's affair, and no failure of this worker.
    fn go_on_from(&mut self, context: &Context, ended: Ended) -> Result<Worked, WorkError> {
        let (urgency, stream, sources) = match ended {
            Ended::Round(urgency, stream, sources) => {
                self.rounds -= 1;
                (urgency, stream, sources)
            }
            Ended::Fetch(urgency, stream, provider, fetched) => {
                self.queues.finish(provider.address());
                if fetched == (Fetched::Failed { got_somewhere: true }) {
                    self.schedule.reset_pause(&stream);
                }
                (urgency, stream, Ok(Vec::from_iter((fetched == Fetched::Part).then(|| provider.listed.clone()))))
            }
        };
        for source in sources.iter().flatten() {
            self.schedule.add_task(&stream);
            self.queues.push(source.clone(), urgency, stream.clone());
        }
        let assigned_in = context.backfill(&stream).assigned_in;
        self.schedule.end_task(stream, assigned_in);
        self.plan_within(POLL_INTERVAL);
        sources.map(|_| Worked::Done).map_err(Into::into)
    }
}

fn report(count: impl Fn(&str) -> usize) {
    for label in History::LABELS {
        metrics::gauge!("pombal_backfill_streams", "state" => label).set(count(label) as f64);
    }
}
