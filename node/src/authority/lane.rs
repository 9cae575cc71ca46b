//! A budget of chain calls, shared fairly between stream owners.
//!
//! Anyone can assign a stream to us and name any contract as its gate. Without a budget, one such owner could take all
//! of the RPC's attention, and so manufacture an outage for everyone. It bounds the calls under way, not their rate.

use std::{
    hash::{BuildHasher, RandomState},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use pombal_proto::StreamId;
use tokio::sync::Semaphore;

use crate::chain::{Registry, Unreachable};

const CALLS_AT_ONCE: usize = 32;
const CALLS_AT_ONCE_PER_OWNER: usize = 8;
/// Owners are hashed into this many shares, which keeps the table's size fixed. The hash is keyed at random.
const SHARES: usize = 256;
const PROBE_INTERVAL: Duration = Duration::from_millis(500);

pub struct Lane {
    registry: Arc<dyn Registry>,
    all: Semaphore,
    shares: Vec<Semaphore>,
    hasher: RandomState,
    outage: Arc<Mutex<Outage>>,
}

#[derive(Default)]
struct Outage {
    is_being_checked: bool,
    /// While this is set no call is made. Otherwise a backlog would drain at the pace of time-outs.
    confirmed: Option<Unreachable>,
}

impl Lane {
    pub fn new(registry: Arc<dyn Registry>) -> Lane {
        let shares = std::iter::repeat_with(|| Semaphore::new(CALLS_AT_ONCE_PER_OWNER)).take(SHARES).collect();
        Lane {
            registry,
            all: Semaphore::new(CALLS_AT_ONCE),
            shares,
            hasher: RandomState::new(),
            outage: Arc::default(),
        }
    }

    /// Waiting for a turn is back-pressure, and does not count towards the call's time limit.
    pub async fn call<T>(
        &self,
        stream: &StreamId,
        call: impl Future<Output = Result<T, Unreachable>>,
    ) -> Result<T, Unreachable> {
        let _share = self.shares[self.hasher.hash_one(stream.owner()) as usize % SHARES].acquire().await;
        let _turn = self.all.acquire().await;
        if let Some(cause) = self.outage.lock().confirmed.clone() {
            return Err(cause);
        }
        call.await.inspect_err(|_| self.check_for_outage())
    }

    /// One failed call is no outage, since the contract that was called may have caused it. A silent head is.
    fn check_for_outage(&self) {
        if std::mem::replace(&mut self.outage.lock().is_being_checked, true) {
            return;
        }
        let (registry, outage) = (self.registry.clone(), self.outage.clone());
        tokio::spawn(async move {
            while let Err(cause) = registry.head().await {
                outage.lock().confirmed = Some(cause);
                tokio::time::sleep(PROBE_INTERVAL).await;
            }
            *outage.lock() = Outage::default();
        });
    }
}

#[cfg(test)]
mod tests {
    use futures::{FutureExt, future::join_all};

    use super::*;
    use crate::dev::BuiltInRegistry;

    #[tokio::test]
    async fn one_owners_flood_leaves_room_for_others() {
        let lane = Lane::new(Arc::new(BuiltInRegistry));
        let streams: Vec<StreamId> = (0..100).map(|n| format!("flooder/{n}").parse().unwrap()).collect();
        let mut flood =
            Box::pin(join_all(streams.iter().take(30).map(|id| lane.call::<()>(id, std::future::pending()))));
        assert!((&mut flood).now_or_never().is_none());
        assert_eq!(lane.all.available_permits(), CALLS_AT_ONCE - CALLS_AT_ONCE_PER_OWNER);
        assert!(lane.call(&streams[99], async { Ok(()) }).now_or_never().is_none());

        // One owner in 256 shares the flooder's share, so several are tried.
        let is_served =
            |n| lane.call(&format!("owner{n}/s").parse().unwrap(), async { Ok(()) }).now_or_never().is_some();
        assert!((0..8).any(is_served));
    }
}
