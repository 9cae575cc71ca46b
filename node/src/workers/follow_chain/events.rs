//! Which streams an event makes stale.

use pombal_chain::{Event, Subject};
use pombal_proto::StreamId;

use super::{
    follower::Follower,
    stale::{Mark, StaleStreams},
};
use crate::facts::Reason;

impl Follower {
    /// The registry's events are everyone's. One that is passed over now is met again, should its stream become ours.
    pub(super) fn is_of_no_concern(&self, event: &Event) -> bool {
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
    pub(super) fn note(&self, event: &Event, stale: &StaleStreams, is_outdated: impl Fn(u64) -> bool) {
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
}
