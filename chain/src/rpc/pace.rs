//! How fast we call: never above the setting, and more slowly when an RPC says so.
//!
//! Members often share one RPC limit without knowing it. So the rate falls by a fraction and rises by a constant, as
//! TCP's does, which lets them settle on equal shares. Limiter crates take a fixed rate, and so do not fit.

use std::{num::NonZeroU32, time::Duration};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

const RATE_MIN: f64 = 2.0;
/// Where a pace without a limit drops to at the least, when it first meets an RPC's.
const FIRST_RATE_MIN: f64 = 10.0;
const DECREASE: f64 = 0.7;
/// Calls a second, gained in each second of calling at the full rate.
const INCREASE: f64 = 2.0;
/// Refusals this close together have one cause.
const DECREASE_INTERVAL: Duration = Duration::from_secs(1);
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_millis(100);
/// After this long without a refusal, only the setting counts again.
const MEMORY: Duration = Duration::from_secs(60);
/// After a quiet time, this much of it may be made up at once.
const BURST: Duration = Duration::from_millis(200);

pub struct Pace {
    /// Calls a second. Infinite if there is no limit.
    ceiling: f64,
    state: Mutex<State>,
}

struct State {
    /// The lowered rate, and when it was last lowered.
    slowed: Option<(f64, Instant)>,
    /// The time up to which calls have been paid for.
    paid_until: Instant,
    /// Answers since the start of this second, or since the rate was last lowered.
    answers: (u32, Instant),
}

impl Pace {
    pub fn new(calls_per_second: Option<NonZeroU32>) -> Pace {
        let now = Instant::now();
        Pace {
            ceiling: calls_per_second.map_or(f64::INFINITY, |calls| calls.get().into()),
            state: Mutex::new(State { slowed: None, paid_until: now, answers: (0, now) }),
        }
    }

    /// Resolves when a call may be made.
    pub async fn wait(&self) {
        loop {
            let paid_until = self.state.lock().paid_until;
            if paid_until <= Instant::now() {
                return;
            }
            sleep_until(paid_until).await;
        }
    }

    /// Counts a call, whether or not it has waited. Later ones wait the longer for it.
    pub fn charge(&self) {
        let mut state = self.state.lock();
        let now = Instant::now();
        state.slowed.take_if(|(_, at)| now - *at > MEMORY);
        let rate = state.slowed.map_or(self.ceiling, |(rate, _)| rate);
        let start = state.paid_until.max(now.checked_sub(BURST).unwrap_or(now));
        state.paid_until = start + Duration::from_secs_f64(1.0 / rate);
    }

    pub fn note_answer(&self) {
        let State { slowed, answers, .. } = &mut *self.state.lock();
        match slowed {
            Some((rate, _)) => *rate = (*rate + INCREASE / *rate).min(self.ceiling),
            None if answers.1.elapsed() > Duration::from_secs(1) => *answers = (0, Instant::now()),
            None => {}
        }
        answers.0 = answers.0.saturating_add(1);
    }

    pub fn note_rate_limit(&self) {
        let mut state = self.state.lock();
        let now = Instant::now();
        state.paid_until = state.paid_until.max(now + PAUSE_AFTER_REFUSAL);
        let answers = f64::from(state.answers.0);
        let rate = match state.slowed {
            Some((_, at)) if now - at < DECREASE_INTERVAL => return,
            // The last decrease brought no answer at all.
            Some(_) if answers == 0.0 => RATE_MIN,
            Some((rate, _)) => rate * DECREASE,
            None => answers.max(FIRST_RATE_MIN / DECREASE).min(self.ceiling) * DECREASE,
        };
        state.slowed = Some((rate.max(RATE_MIN).min(self.ceiling), now));
        state.answers = (0, now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Calls flat out for a minute at an RPC that answers `limit` calls in each second. Returns answers and refusals.
    async fn run(pace: &Pace, limit: u32) -> (u32, u32) {
        let start = Instant::now();
        let mut answered = 0;
        let mut refused = 0;
        let mut window = (0, 0);
        while start.elapsed() < Duration::from_secs(60) {
            pace.wait().await;
            pace.charge();
            let second = start.elapsed().as_secs();
            window = (second, if window.0 == second { window.1 + 1 } else { 1 });
            if window.1 <= limit {
                answered += 1;
                pace.note_answer();
            } else {
                refused += 1;
                pace.note_rate_limit();
            }
        }
        (answered, refused)
    }

    #[tokio::test(start_paused = true)]
    async fn the_setting_is_kept_to() {
        let (answered, refused) = run(&Pace::new(NonZeroU32::new(15)), 1000).await;
        assert!((895..=905).contains(&answered) && refused == 0, "{answered} {refused}");
    }

    #[tokio::test(start_paused = true)]
    async fn an_rpcs_limit_is_found_and_mostly_used() {
        let (answered, refused) = run(&Pace::new(None), 25).await;
        assert!(answered > 1100 && refused < answered / 20, "{answered} {refused}");
    }

    #[tokio::test(start_paused = true)]
    async fn an_rpc_that_refuses_everything_is_asked_at_the_lowest_pace() {
        let (_, refused) = run(&Pace::new(None), 0).await;
        assert!(refused < 140, "{refused}");
    }
}
