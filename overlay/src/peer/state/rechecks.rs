//! When a partition without neighbours is surveyed early.

use std::time::{Duration, Instant};

use super::queue::Priority;
use crate::{
    limits::{
        RECHECK_DELAY_MIN, RECHECK_DELAY_PAST_GAP, RECHECK_DELAY_STEADY, RECHECKS_AFTER_JOIN, RECHECKS_AFTER_MEMBER,
        STEADY_RECHECKS_MAX,
    },
    timers::backoff,
};

/// Why a member may be waiting for us. The likeliest comes last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RecheckReason {
    /// The partition is one of many that were joined at a start.
    BulkJoin,
    Join,
    /// One is listed, or was our neighbour until now.
    Member,
}

/// A series of early surveys.
#[derive(Default)]
pub struct Rechecks {
    reason: Option<RecheckReason>,
    left: u8,
    done: u8,
    planned: Option<(Instant, Priority)>,
}

impl Rechecks {
    /// Starts a series, unless one with as good a reason is running. Each sign of a member makes its series last longer.
    pub fn start(&mut self, reason: RecheckReason) {
        if self.reason < Some(reason) {
            *self = Rechecks { reason: Some(reason), left: RECHECKS_AFTER_JOIN, ..Rechecks::default() };
        }
        if reason == RecheckReason::Member {
            self.left = RECHECKS_AFTER_MEMBER;
        }
    }

    pub fn follow_a_join(&self) -> bool {
        matches!(self.reason, Some(RecheckReason::BulkJoin | RecheckReason::Join))
    }

    /// The delay and the priority of the next survey, if the series has one left. A survey that ends before the planned
    /// one is due, as when a join takes several, does not count.
    pub fn next(&mut self, now: Instant, longest: Duration, jitter: f64) -> Option<(Duration, Priority)> {
        if self.planned.is_none_or(|(due, _)| due <= now) {
            self.planned = self.advance().map(|(delay, priority)| (now + delay.min(longest).mul_f64(jitter), priority));
        }
        self.planned.map(|(due, priority)| (due - now, priority))
    }

    fn advance(&mut self) -> Option<(Duration, Priority)> {
        let (Some(reason), Some(left)) = (self.reason, self.left.checked_sub(1)) else {
            *self = Rechecks::default();
            return None;
        };
        (self.left, self.done) = (left, self.done.saturating_add(1));
        Some(match (reason, self.done) {
            // The first waits until all have had their first survey. The second must then not wait behind the others'
            // first, or it could fall into the same gap a few minutes later.
            (RecheckReason::BulkJoin, 1) => (RECHECK_DELAY_STEADY, Priority::Idle),
            (RecheckReason::BulkJoin, _) => (RECHECK_DELAY_PAST_GAP, Priority::Low),
            (RecheckReason::Join, 1) => (RECHECK_DELAY_MIN, Priority::Normal),
            (RecheckReason::Join, _) => (RECHECK_DELAY_PAST_GAP, Priority::Normal),
            (RecheckReason::Member, done @ ..=STEADY_RECHECKS_MAX) => {
                (backoff(RECHECK_DELAY_MIN, RECHECK_DELAY_STEADY, done.into()), Priority::Normal)
            }
            (RecheckReason::Member, done) => {
                let doublings = u32::from(done - STEADY_RECHECKS_MAX) + 1;
                (backoff(RECHECK_DELAY_STEADY, Duration::MAX, doublings), Priority::Idle)
            }
        })
    }
}
