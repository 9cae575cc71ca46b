//! Reads the events of the newest blocks.
//!
//! The head always comes first. After a pause only the newest blocks are read, and the ones before them are left as a gap
//! for the search. Each poll overlaps the last, for reorganisations and for nodes whose logs lag.

use std::{collections::HashSet, sync::Arc};

use pombal_chain::{Event, LogQuery, Unreachable};
use pombal_cluster::worker::{WorkError, Worked, Worker, ticks};
use pombal_proto::archive::BlockRange;
use tokio::time::Interval;

use super::follower::{FollowRole, Follower};

const OVERLAP_BLOCKS: u64 = 64;
/// With the blocks that come between two full polls, this stays under the usual cap of 100.
pub const WINDOW_BLOCKS_MAX: u64 = 80;
/// A full poll asks for the head, and then for the logs up to it. The polls between ask for the logs alone.
const POLLS_PER_FULL_POLL: u32 = 5;
/// A member that leaves the following to the leader still looks at the head, to know that its own RPCs work.
const POLLS_PER_PROBE: u32 = 10;

/// What one poll leaves for the next.
#[derive(Default)]
struct Window {
    /// Polls that may still leave the head out.
    quick_polls: u32,
    /// Its events that concern us.
    events: HashSet<Event>,
}

pub struct FollowHead {
    follower: Arc<Follower>,
    ticks: Interval,
    window: Window,
    was_reachable: bool,
    polls_until_probe: u32,
}

impl FollowHead {
    pub fn new(follower: Arc<Follower>) -> FollowHead {
        let ticks = ticks(follower.poll_interval);
        FollowHead { follower, ticks, window: Window::default(), was_reachable: true, polls_until_probe: 0 }
    }

    /// What a member does that leaves the following to the leader.
    async fn probe(&mut self) -> Result<Worked, Unreachable> {
        self.window = Window::default();
        if self.polls_until_probe > 0 && self.was_reachable && self.follower.registry.outage().is_none() {
            self.polls_until_probe -= 1;
            return Ok(Worked::Nothing);
        }
        self.polls_until_probe = POLLS_PER_PROBE - 1;
        self.follower.registry.head().await.map(|_| Worked::Done)
    }
}

impl Worker for FollowHead {
    const NAME: &'static str = "follow head";

    async fn wait(&mut self) {
        self.ticks.tick().await;
    }

    async fn work(&mut self) -> Result<Worked, WorkError> {
        let is_ours = self.follower.state.lock().duty == FollowRole::Follow;
        let outcome = match is_ours {
            true => self.follower.poll(&mut self.window).await.map(|()| Worked::Done),
            false => self.probe().await,
        };
        let mut state = self.follower.state.lock();
        // Events are of no use to a member that cannot read the state that they point to.
        let outcome = outcome.and_then(|worked| state.calls_failure.clone().map_or(Ok(worked), Err));
        state.is_following = is_ours && outcome.is_ok();
        match &outcome {
            Err(cause) if self.was_reachable => tracing::warn!("the chain is unreachable: {cause}"),
            Ok(_) if !self.was_reachable => tracing::info!("the chain is reachable again"),
            _ => {}
        }
        self.was_reachable = outcome.is_ok();
        metrics::gauge!("pombal_chain_reachable").set(u8::from(self.was_reachable));
        Ok(outcome?)
    }
}

impl Follower {
    async fn poll(&self, window: &mut Window) -> Result<(), Unreachable> {
        let newest = self.state.lock().scanned.newest();
        if let Some(newest) = newest.filter(|_| window.quick_polls > 0)
            && let Ok(page) = self.registry.events(LogQuery::Since(newest.saturating_sub(OVERLAP_BLOCKS))).await
        {
            window.quick_polls -= 1;
            self.note_window(window, page.first, page.events);
            return Ok(());
        }
        window.quick_polls = 0;
        let mut head = self.registry.head().await?.number;
        // Every member would refuse the true head after a wrong one that is far ahead, so a jump has to be shown twice.
        if newest.is_none_or(|newest| head > newest.saturating_add(OVERLAP_BLOCKS)) {
            head = head.min(self.registry.head().await?.number);
        }
        if let Some(newest) = newest.filter(|&newest| head.saturating_add(OVERLAP_BLOCKS) < newest) {
            return Err(Unreachable(format!("the RPC is at block {head}, and we have seen block {newest}")));
        }
        let first = newest.unwrap_or(head).min(head).saturating_sub(OVERLAP_BLOCKS);
        let range = BlockRange { first: first.max(head.saturating_sub(WINDOW_BLOCKS_MAX - 1)), last: head };
        let read = self.registry.events(LogQuery::Newest(range)).await.map(|page| {
            self.note_window(window, page.first, page.events);
            BlockRange { first: page.first, last: head }
        });

        let mut state = self.state.lock();
        // Blocks whose logs could not be read are a gap too.
        state.head = state.head.max(Some(head));
        state.has_seen_head = true;
        let read = read?;
        state.wants_comparison |= newest.is_some_and(|newest| read.first > newest + 1);
        state.scanned.add(read);
        window.quick_polls = POLLS_PER_FULL_POLL - 1;
        Ok(())
    }

    /// Acts on the events that have appeared in the window since the last poll, and on those that have gone.
    fn note_window(&self, window: &mut Window, first: u64, events: Vec<Event>) {
        let now: HashSet<Event> = events.into_iter().filter(|event| !self.is_of_no_concern(event)).collect();
        window.events.retain(|event| event.block >= first);
        now.symmetric_difference(&window.events).for_each(|event| self.note(event, &self.urgent, |_| true));
        window.events = now;
    }
}
