//! Reads the events of the newest blocks.
//!
//! The head always comes first. After a pause only the newest blocks are read, and the ones before them are left as a gap
//! for the search. Each poll overlaps the last, for reorganisations and for nodes whose logs lag. Because an RPC may also
//! leave events out for longer, older blocks are read again and again, more rarely the older they get.

use std::collections::{HashSet, VecDeque};

use pombal_chain::{Event, LogQuery, Subject, Unreachable};
use pombal_proto::{StreamId, archive::BlockRange};
use tokio::time::{MissedTickBehavior, interval, sleep};

use super::{
    Duty, Follower,
    stale::{Mark, StaleStreams},
};
use crate::facts::Reason;

const OVERLAP_BLOCKS: u64 = 64;
/// With the blocks that come between two full polls, this stays under the usual cap of 100.
const WINDOW_BLOCKS_MAX: u64 = 80;
/// A full poll asks for the head, and then for the logs up to it. The polls between ask for the logs alone.
const POLLS_PER_FULL_POLL: u32 = 5;
/// A member that leaves the following to the leader still looks at the head, to know that its own RPCs work.
const POLLS_PER_PROBE: u32 = 10;
const POLLS_PER_REREADING: u32 = 10;
/// Every rereading covers the last two rounds, every second one the last four, and so on up to this many.
const REREADING_ROUNDS_MAX: usize = 128;
const REREADING_BLOCKS_MAX: u64 = 3000;
/// How far back a member that takes up the following reads again. Whoever followed before it may not have got to that.
const REREADING_BLOCKS_AT_START: u64 = 1000;

/// What one poll leaves for the next.
#[derive(Default)]
struct Window {
    /// Polls that may still leave the head out.
    quick_polls: u32,
    /// Its events that concern us.
    events: HashSet<Event>,
}

impl Follower {
    pub(super) async fn follow_head(&self) {
        let mut ticks = interval(self.poll_interval);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut window, mut was_reachable, mut polls_until_probe) = (Window::default(), true, 0);
        loop {
            ticks.tick().await;
            let is_ours = self.state.lock().duty == Duty::Follow;
            let outcome = if is_ours {
                self.poll(&mut window).await
            } else if polls_until_probe == 0 || !was_reachable || self.registry.outage().is_some() {
                (window, polls_until_probe) = (Window::default(), POLLS_PER_PROBE - 1);
                self.registry.head().await.map(drop)
            } else {
                (window, polls_until_probe) = (Window::default(), polls_until_probe - 1);
                Ok(())
            };
            self.state.lock().is_following = is_ours && outcome.is_ok();
            match &outcome {
                Err(cause) if was_reachable => tracing::warn!("the chain is unreachable: {cause}"),
                Ok(()) if !was_reachable => tracing::info!("the chain is reachable again"),
                _ => {}
            }
            was_reachable = outcome.is_ok();
            metrics::gauge!("pombal_chain_reachable").set(u8::from(was_reachable));
        }
    }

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
        let head = self.registry.head().await?.number;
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

    /// The registry's events are everyone's. One that is passed over now is met again, should its stream become ours.
    fn is_of_no_concern(&self, event: &Event) -> bool {
        match &event.subject {
            Subject::Permission { stream, .. } => self.streams.facts(stream.as_str()).is_none(),
            Subject::Existence(stream) | Subject::Metadata(stream) => self.streams.depending_on(stream).is_empty(),
            Subject::Assignment(_) | Subject::Registered { .. } | Subject::Unregistered => false,
        }
    }

    /// Acts on an event from outside the window, unless the facts that it bears on were read after it.
    pub(super) fn note_old(&self, event: &Event) {
        self.note(event, &self.backlog, |facts_block| facts_block < event.block);
    }

    /// `is_outdated` is asked with the block of a known stream's facts.
    fn note(&self, event: &Event, stale: &StaleStreams, is_outdated: impl Fn(u64) -> bool) {
        let mark = |id: &StreamId, may_be_new: bool| {
            let facts = self.streams.facts(id.as_str());
            let is_new = may_be_new && !facts.as_ref().is_some_and(|facts| facts.assigned);
            if facts.map_or(may_be_new, |facts| is_outdated(facts.block)) {
                stale.add(id.clone(), Mark { reason: Reason::Event, block: event.block, is_new });
            }
        };
        match &event.subject {
            Subject::Assignment(stream) => mark(stream, true),
            Subject::Permission { stream, .. } => mark(stream, false),
            Subject::Existence(stream) | Subject::Metadata(stream) => {
                self.streams.depending_on(stream).iter().for_each(|id| mark(id, false));
            }
            Subject::Registered { .. } | Subject::Unregistered => {
                // Either one switches every assignment on or off.
                self.streams.all().keys().for_each(|id| mark(id, false));
                let mut state = self.state.lock();
                state.is_registered = None;
                if let Subject::Registered { transaction } = event.subject {
                    state.registration = state.registration.into_iter().chain([(event.block, transaction)]).min();
                }
            }
        }
    }

    pub(super) async fn read_again(&self) {
        // The newest block at each of the last rounds, oldest first.
        let mut heads = VecDeque::new();
        for round in 1usize.. {
            sleep(self.poll_interval * POLLS_PER_REREADING).await;
            let (newest, inherited) = {
                let mut state = self.state.lock();
                if state.duty != Duty::Follow {
                    heads.clear();
                }
                if !state.is_following {
                    continue;
                }
                (state.scanned.newest(), state.inherited.take())
            };
            let Some(last) = newest else { continue };
            if let Some(last) = inherited {
                self.reread(BlockRange { first: last.saturating_sub(REREADING_BLOCKS_AT_START), last }, round).await;
            }
            if heads.is_empty() {
                heads.push_back(inherited.unwrap_or(last).min(last.saturating_sub(WINDOW_BLOCKS_MAX)));
            }
            let rounds = (2 << round.trailing_zeros().min(REREADING_ROUNDS_MAX.ilog2() - 1)).min(heads.len());
            let first = heads[heads.len() - rounds];
            // The long rereadings come at even rounds. Without the second term they would all start at one URL of two.
            let url = round + (round >> round.trailing_zeros()) / 2;
            self.reread(BlockRange { first: first.max(last.saturating_sub(REREADING_BLOCKS_MAX)), last }, url).await;
            heads.push_back(last);
            if heads.len() > REREADING_ROUNDS_MAX {
                heads.pop_front();
            }
        }
    }

    /// Goes as far back as the RPCs answer. A later round covers the same blocks again.
    async fn reread(&self, mut range: BlockRange, round: usize) {
        while let Ok(page) = self.registry.events(LogQuery::Again { range, round }).await {
            page.events.iter().for_each(|event| self.note_old(event));
            if page.first <= range.first {
                break;
            }
            range.last = page.first - 1;
        }
    }
}
