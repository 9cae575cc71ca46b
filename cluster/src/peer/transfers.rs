//! The snapshots that this member is sending or has just sent, for which the log must not be purged.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

/// A member that cannot catch up in this long will not do so by making the log longer still.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(3600);

/// By receiver.
#[derive(Default)]
pub struct Transfers(Mutex<HashMap<u64, Transfer>>);

struct Transfer {
    /// The snapshot holds at least this much.
    index: u64,
    ended_at: Option<Instant>,
}

/// A transfer under way. If it is dropped unfinished, nothing is kept for it.
pub struct Sending<'a> {
    transfers: &'a Transfers,
    member_id: u64,
}

impl Transfers {
    pub fn begin(&self, member_id: u64, index: u64) -> Sending<'_> {
        self.0.lock().insert(member_id, Transfer { index, ended_at: None });
        Sending { transfers: self, member_id }
    }

    /// How far the log may be purged. `matched` is how much a member holds, if we lead it and it is alive.
    pub fn purge_limit(&self, matched: impl Fn(u64) -> Option<u64>) -> u64 {
        let mut transfers = self.0.lock();
        transfers
            .retain(|&id, it| it.ended_at.is_none_or(|at| at.elapsed() < CATCH_UP_TIMEOUT && matched(id).is_some()));
        transfers.iter().map(|(&id, it)| it.index.max(matched(id).unwrap_or(0))).min().unwrap_or(u64::MAX)
    }
}

impl Sending<'_> {
    pub fn finish(self) {
        self.transfers.0.lock().entry(self.member_id).and_modify(|it| it.ended_at = Some(Instant::now()));
    }
}

impl Drop for Sending<'_> {
    fn drop(&mut self) {
        self.transfers.0.lock().retain(|&id, it| id != self.member_id || it.ended_at.is_some());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_log_is_kept_for_a_receiver_until_it_has_caught_up_or_gone() {
        let transfers = Transfers::default();
        drop(transfers.begin(1, 10));
        assert_eq!(transfers.purge_limit(|_| Some(0)), u64::MAX);

        let sending = transfers.begin(1, 10);
        assert_eq!(transfers.purge_limit(|_| None), 10);
        sending.finish();
        assert_eq!(transfers.purge_limit(|_| Some(0)), 10);
        assert_eq!(transfers.purge_limit(|_| Some(25)), 25);
        assert_eq!(transfers.purge_limit(|_| None), u64::MAX);
    }
}
