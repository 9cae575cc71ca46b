//! The one shape of background work.
//!
//! A worker does a small unit of work, and then waits until there may be more. [`Workers`] drives it, and keeps what came
//! of its last attempts, so that an operator can see a job that keeps failing, or that has not run for long. A worker is
//! stopped by dropping its task, so a unit of work must be safe to break off at any `await`.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::time::{self, Interval, MissedTickBehavior};

/// Any error that can be shown. It must hold no secret, since the status page shows it.
pub type WorkError = Box<dyn std::error::Error + Send + Sync>;

pub trait Worker: Send + 'static {
    /// As `pombal status` shows it.
    const NAME: &'static str;

    /// Resolves when the next unit of work may be due. It is called before the first one too.
    fn wait(&mut self) -> impl Future<Output = ()> + Send;

    fn work(&mut self) -> impl Future<Output = Result<Worked, WorkError>> + Send;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Worked {
    /// All that was due is done.
    Done,
    /// There is more, so the next unit follows at once.
    More,
    /// Nothing was due, or it is for another member to do. This counts as neither a success nor a failure.
    Nothing,
}

/// For a worker that is due at once, and then at every `period`. Work that takes longer only delays the next tick.
pub fn ticks(period: Duration) -> Interval {
    let mut ticks = time::interval(period);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    ticks
}

/// Spaces out the passes over all streams or partitions, so that they take a bounded share of a core however many there are.
#[derive(Clone, Copy, Default)]
pub struct Throttle {
    rests_until: Option<time::Instant>,
}

impl Throttle {
    /// The rest after a pass, as a multiple of the time that it took.
    const REST_FACTOR: u32 = 19;
    const REST_MAX: Duration = Duration::from_secs(5);

    /// Call it at the end of a pass.
    pub fn note_pass(&mut self, began_at: time::Instant) {
        self.rests_until = Some(time::Instant::now() + (began_at.elapsed() * Self::REST_FACTOR).min(Self::REST_MAX));
    }

    /// The earliest time from `wanted` on at which the next pass may begin.
    pub fn allowed(self, wanted: time::Instant) -> time::Instant {
        self.rests_until.map_or(wanted, |until| until.max(wanted))
    }

    pub async fn rest(self) {
        if let Some(until) = self.rests_until.filter(|&until| until > time::Instant::now()) {
            time::sleep_until(until).await;
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WorkerStatus {
    pub name: &'static str,
    pub is_busy: bool,
    /// Its last attempt failed.
    pub is_failing: bool,
    /// How long ago.
    pub last_success: Option<Duration>,
    /// How long ago, and what it was.
    pub last_error: Option<(Duration, String)>,
}

#[derive(Default)]
struct Record {
    is_busy: bool,
    is_failing: bool,
    last_success: Option<Instant>,
    last_error: Option<(Instant, String)>,
}

type Records = Vec<(&'static str, Arc<Mutex<Record>>)>;

/// One member's workers. Clones share the list.
#[derive(Clone, Default)]
pub struct Workers(Arc<Mutex<Records>>);

impl Workers {
    /// Adds the worker to the list, and returns the task that drives it. That never ends.
    pub fn run<W: Worker>(&self, mut worker: W) -> impl Future<Output = ()> + Send + use<W> {
        let record = Arc::<Mutex<Record>>::default();
        self.0.lock().push((W::NAME, record.clone()));
        async move {
            let mut has_more = false;
            loop {
                if has_more {
                    tokio::task::yield_now().await;
                } else {
                    worker.wait().await;
                }
                record.lock().is_busy = true;
                let outcome = worker.work().await;
                has_more = matches!(outcome, Ok(Worked::More));
                record.lock().note(outcome);
            }
        }
    }

    /// Sorted by name.
    pub fn statuses(&self) -> Vec<WorkerStatus> {
        let status = |(name, record): &(&'static str, Arc<Mutex<Record>>)| {
            let record = record.lock();
            WorkerStatus {
                name,
                is_busy: record.is_busy,
                is_failing: record.is_failing,
                last_success: record.last_success.map(|at| at.elapsed()),
                last_error: record.last_error.as_ref().map(|(at, text)| (at.elapsed(), text.clone())),
            }
        };
        let mut statuses: Vec<_> = self.0.lock().iter().map(status).collect();
        statuses.sort_by_key(|status| status.name);
        statuses
    }
}

impl Record {
    fn note(&mut self, outcome: Result<Worked, WorkError>) {
        self.is_busy = false;
        self.is_failing = outcome.is_err();
        match outcome {
            Ok(Worked::Nothing) => {}
            Ok(Worked::Done | Worked::More) => self.last_success = Some(Instant::now()),
            Err(error) => self.last_error = Some((Instant::now(), error.to_string())),
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::poll;

    use super::*;

    /// Works through its outcomes, and waits for good once `waits` have passed.
    struct Scripted {
        outcomes: std::vec::IntoIter<Result<Worked, WorkError>>,
        waits: usize,
    }

    impl Worker for Scripted {
        const NAME: &'static str = "scripted";

        async fn wait(&mut self) {
            match self.waits.checked_sub(1) {
                Some(left) => self.waits = left,
                None => std::future::pending().await,
            }
        }

        async fn work(&mut self) -> Result<Worked, WorkError> {
            self.outcomes.next().expect("it was asked for too much work")
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_longer_pass_earns_a_longer_rest_up_to_a_limit() {
        for (pass_millis, rest_millis) in [(0, 0), (10, 190), (60_000, 5000)] {
            let (mut throttle, began_at) = (Throttle::default(), time::Instant::now());
            time::advance(Duration::from_millis(pass_millis)).await;
            throttle.note_pass(began_at);
            assert_eq!(throttle.allowed(began_at) - time::Instant::now(), Duration::from_millis(rest_millis));
        }
    }

    #[tokio::test]
    async fn the_last_success_and_the_last_error_are_both_kept() {
        let after = async |outcomes: Vec<_>, waits| {
            let workers = Workers::default();
            let mut task = Box::pin(workers.run(Scripted { outcomes: outcomes.into_iter(), waits }));
            for _ in 0..3 {
                assert!(poll!(&mut task).is_pending());
            }
            let WorkerStatus { is_failing, last_success, last_error, .. } = workers.statuses().remove(0);
            (is_failing, last_success.is_some(), last_error.map(|(_, text)| text))
        };
        let error = || Some("no disk".to_owned());
        assert_eq!(after(vec![Ok(Worked::Nothing)], 1).await, (false, false, None));
        assert_eq!(after(vec![Ok(Worked::More), Err("no disk".into())], 1).await, (true, true, error()));
        assert_eq!(after(vec![Err("no disk".into()), Ok(Worked::Done)], 2).await, (false, true, error()));
    }
}
