//! Finds blocks by time. Rows of one outage lie close together, so their searches share most of their steps.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use pombal_chain::{Head, Registry, Unreachable};

const TIMES_REMEMBERED_MAX: usize = 4096;

/// Seconds since the epoch, by block number.
#[derive(Default)]
pub struct BlockTimes(Mutex<BTreeMap<u64, u64>>);

impl BlockTimes {
    pub async fn time_of(&self, registry: &dyn Registry, block: u64) -> Result<u64, Unreachable> {
        if let Some(&time) = self.0.lock().get(&block) {
            return Ok(time);
        }
        let time = registry.block_time(block).await?;
        let mut times = self.0.lock();
        if times.len() >= TIMES_REMEMBERED_MAX {
            times.clear();
        }
        times.insert(block, time);
        Ok(time)
    }

    /// The block that was the newest at that second. The chain's first block stands in for any earlier time.
    pub async fn newest_by(&self, registry: &dyn Registry, seconds: u64, head: Head) -> Result<u64, Unreachable> {
        if head.timestamp <= seconds {
            return Ok(head.number);
        }
        let (mut early, mut late) = {
            let times = self.0.lock();
            let known = || times.range(..head.number);
            let late = known().find(|(_, time)| **time > seconds).map_or(head.number, |(block, _)| *block);
            (known().rfind(|(block, time)| **time <= seconds && **block < late).map(|(block, _)| *block), late)
        };
        // Backwards in growing steps, and then by halves: an RPC may well lack old blocks.
        let mut step = 1;
        while late > early.map_or(0, |early| early + 1) {
            let block = early.map_or(late.saturating_sub(step), |early| early.midpoint(late));
            if self.time_of(registry, block).await? <= seconds {
                early = Some(block);
            } else {
                (late, step) = (block, step * 2);
            }
        }
        Ok(early.unwrap_or(0))
    }
}
