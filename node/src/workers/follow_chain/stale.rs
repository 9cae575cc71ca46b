//! The streams whose state has to be read again.

use std::collections::{HashMap, VecDeque, hash_map::Entry};

use parking_lot::Mutex;
use pombal_proto::StreamId;
use tokio::sync::Notify;

use crate::facts::Reason;

/// Why a stream is stale.
#[derive(Clone, Copy)]
pub struct Mark {
    pub reason: Reason,
    /// A reading of an older block does not settle it.
    pub block: u64,
    /// It is not known to be assigned, and may be. Until it has been read, the search is not complete.
    pub is_new: bool,
}

/// It holds each stream once. Strangers can add to it only by transactions.
#[derive(Default)]
pub struct StaleStreams {
    queue: Mutex<Queue>,
    has_more: Notify,
}

#[derive(Default)]
struct Queue {
    order: VecDeque<StreamId>,
    marks: HashMap<StreamId, Mark>,
    /// Those that are being read count too.
    new_streams: usize,
}

impl StaleStreams {
    pub fn add(&self, id: StreamId, mark: Mark) {
        let Queue { order, marks, new_streams } = &mut *self.queue.lock();
        let old = match marks.entry(id) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                // New streams first, since their messages are being missed.
                if mark.is_new {
                    order.push_front(entry.key().clone())
                } else {
                    order.push_back(entry.key().clone())
                }
                entry.insert(Mark { is_new: false, ..mark })
            }
        };
        *new_streams += usize::from(mark.is_new && !old.is_new);
        *old = Mark {
            reason: old.reason.max(mark.reason),
            block: old.block.max(mark.block),
            is_new: old.is_new || mark.is_new,
        };
        self.has_more.notify_one();
    }

    pub fn new_streams(&self) -> usize {
        self.queue.lock().new_streams
    }

    /// Ends the reading of a stream that [`StaleStreams::next`] has given.
    pub fn finish(&self, mark: Mark) {
        self.queue.lock().new_streams -= usize::from(mark.is_new);
    }

    /// Nothing is lost if it is cancelled.
    pub async fn next(&self) -> (StreamId, Mark) {
        loop {
            let next = {
                let mut queue = self.queue.lock();
                queue.order.pop_front().and_then(|id| queue.marks.remove_entry(&id))
            };
            match next {
                Some(next) => return next,
                None => self.has_more.notified().await,
            }
        }
    }
}
