//! Tells the time from new blocks, for a member that may have a wrong clock.
//!
//! An old head has two explanations: our clock is fast, or the RPC is behind. The chain is believed over our clock only
//! if its head is advancing, every URL that answers agrees, and no server's own `Date` header says otherwise.

use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use futures::future::join_all;

use crate::{
    ChainTime,
    rpc::{CALL_TIMEOUT, Rpc, SeenHead},
};

/// A head is a few seconds old when we see it. Times that are this close agree.
const TOLERANCE: Duration = Duration::from_secs(10);
/// A head that has changed between two looks this close together is advancing.
const LOOKS_APART_MAX: Duration = Duration::from_secs(15);
const BLOCK_AGE: Duration = Duration::from_secs(1);

/// Costs no call while the heads that we see anyway agree with the machine's clock.
pub async fn observe(rpc: &Rpc) -> Option<ChainTime> {
    let endpoints = rpc.endpoints();
    let heads = || endpoints.all().iter().filter_map(|endpoint| endpoint.seen_head());
    let confirming = || heads().filter_map(|seen| time_at(&seen)).find(|&time| agree(time, SystemTime::now()));
    let mut time = confirming();
    if time.is_none() {
        let asked_at = Instant::now();
        let look = async |endpoint| {
            endpoints.check_chain(endpoint, (asked_at + CALL_TIMEOUT).into()).await.ok()?;
            endpoints.pace.charge();
            endpoint.fetch_head(CALL_TIMEOUT).await.ok()
        };
        join_all(endpoints.all().iter().map(look)).await;
        time = confirming()
            .or_else(|| agreed_time(&heads().filter(|seen| seen.last_seen >= asked_at).collect::<Vec<_>>()));
    }
    Some(ChainTime { millis: time?.duration_since(UNIX_EPOCH).ok()?.as_millis() as u64, at: Instant::now() })
}

/// The present time, going by one URL. `None` if its block and its own clock disagree.
fn time_at(seen: &SeenHead) -> Option<SystemTime> {
    let by_block = UNIX_EPOCH.checked_add(Duration::from_secs(seen.head.timestamp))?;
    let by_block = by_block.checked_add(BLOCK_AGE + seen.first_seen.elapsed())?;
    match seen.date.map(|date| date + Duration::from_millis(500) + seen.last_seen.elapsed()) {
        Some(by_date) => agree(by_date, by_block).then_some(by_date),
        None => Some(by_block),
    }
}

/// The time on which these URLs agree. Those whose heads stand still have no say.
fn agreed_time(heads: &[SeenHead]) -> Option<SystemTime> {
    let is_advancing = |seen: &&SeenHead| seen.previous_seen.is_some_and(|at| at.elapsed() < LOOKS_APART_MAX);
    let times: Vec<SystemTime> = heads.iter().filter(is_advancing).map(time_at).collect::<Option<_>>()?;
    let (earliest, latest) = (*times.iter().min()?, *times.iter().max()?);
    agree(earliest, latest).then_some(latest)
}

fn agree(one: SystemTime, other: SystemTime) -> bool {
    one.max(other).duration_since(one.min(other)).is_ok_and(|apart| apart <= TOLERANCE)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Head;

    const NOW: u64 = 1_800_000_000;

    fn seen(block_time: u64, date: Option<u64>, is_advancing: bool) -> SeenHead {
        let now = Instant::now();
        SeenHead {
            head: Head { number: 1, timestamp: block_time },
            first_seen: now,
            previous_seen: is_advancing.then_some(now),
            last_seen: now,
            date: date.map(|date| UNIX_EPOCH + Duration::from_secs(date)),
        }
    }

    #[test]
    fn only_advancing_heads_that_agree_tell_the_time() {
        let seconds = |heads: &[SeenHead]| Some(agreed_time(heads)?.duration_since(UNIX_EPOCH).unwrap().as_secs());
        assert_eq!(seconds(&[seen(NOW - 2, Some(NOW), true), seen(NOW - 3, None, true)]), Some(NOW));
        assert_eq!(seconds(&[seen(NOW - 1, None, true), seen(NOW - 900, None, false)]), Some(NOW));
        assert_eq!(seconds(&[seen(NOW, Some(NOW), false)]), None, "it has been seen only once");
        assert_eq!(seconds(&[seen(NOW - 90, Some(NOW), true)]), None, "the RPC is behind, by its own clock");
        assert_eq!(seconds(&[seen(NOW, None, true), seen(NOW - 90, None, true)]), None, "they disagree");
    }
}
