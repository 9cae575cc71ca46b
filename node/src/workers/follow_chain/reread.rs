//! Reads the events of recent blocks again and again, more rarely the older they get, since an RPC may leave some out.

use std::{collections::VecDeque, sync::Arc};

use pombal_chain::{LogQuery, Unreachable};
use pombal_cluster::worker::{WorkError, Worked, Worker};
use pombal_proto::archive::BlockRange;
use tokio::time::sleep;

use super::{
    follower::{FollowRole, Follower},
    head::WINDOW_BLOCKS_MAX,
};

const POLLS_PER_REREADING: u32 = 10;
/// Every rereading covers the last two rounds, every second one the last four, and so on up to this many.
const REREADING_ROUNDS_MAX: usize = 128;
const REREADING_BLOCKS_MAX: u64 = 3000;
/// How far back a member that takes up the following reads again. Whoever followed before it may not have got to that.
const REREADING_BLOCKS_AT_START: u64 = 1000;

pub struct RereadEvents {
    follower: Arc<Follower>,
    round: usize,
    /// The newest block at each of the last rounds, oldest first.
    heads: VecDeque<u64>,
}

impl RereadEvents {
    pub fn new(follower: Arc<Follower>) -> RereadEvents {
        RereadEvents { follower, round: 0, heads: VecDeque::new() }
    }

    /// Goes as far back as the RPCs answer, and fails only if they give nothing. A later round covers the same blocks again.
    async fn reread(&self, wanted: BlockRange, round: usize) -> Result<(), Unreachable> {
        let mut range = wanted;
        loop {
            let page = match self.follower.registry.events(LogQuery::Again { range, round }).await {
                Ok(page) => page,
                Err(cause) => return if range == wanted { Err(cause) } else { Ok(()) },
            };
            page.events.iter().for_each(|event| self.follower.note_old(event));
            if page.first <= range.first {
                return Ok(());
            }
            range.last = page.first - 1;
        }
    }
}

impl Worker for RereadEvents {
    const NAME: &'static str = "reread events";

    async fn wait(&mut self) {
        sleep(self.follower.poll_interval * POLLS_PER_REREADING).await;
    }

    async fn work(&mut self) -> Result<Worked, WorkError> {
        self.round += 1;
        let round = self.round;
        let (newest, inherited) = {
            let mut state = self.follower.state.lock();
            if state.duty != FollowRole::Follow {
                self.heads.clear();
            }
            if !state.is_following {
                return Ok(Worked::Nothing);
            }
            (state.scanned.newest(), state.inherited.take())
        };
        let Some(last) = newest else { return Ok(Worked::Nothing) };
        if let Some(last) = inherited {
            // After a long pause these logs may be gone. The comparison of the catalog makes up for that.
            let _ =
                self.reread(BlockRange { first: last.saturating_sub(REREADING_BLOCKS_AT_START), last }, round).await;
        }
        if self.heads.is_empty() {
            self.heads.push_back(inherited.unwrap_or(last).min(last.saturating_sub(WINDOW_BLOCKS_MAX)));
        }
        let rounds = (2 << round.trailing_zeros().min(REREADING_ROUNDS_MAX.ilog2() - 1)).min(self.heads.len());
        let first = self.heads[self.heads.len() - rounds].max(last.saturating_sub(REREADING_BLOCKS_MAX));
        self.heads.push_back(last);
        if self.heads.len() > REREADING_ROUNDS_MAX {
            self.heads.pop_front();
        }
        // Long rereadings fall on even rounds, so `round` alone would always start them at the same one of two URLs.
        let url = round + (round >> round.trailing_zeros()) / 2;
        self.reread(BlockRange { first, last }, url).await?;
        Ok(Worked::Done)
    }
}
