//! The frames that wait to be written to one socket.
//!
//! Frames leave in order. Adding one never blocks: if this outbox or all outboxes together are at their byte limit, the
//! frame is refused. A slow reader therefore loses frames, and delays no other socket.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use crate::limits::{FRAME_BYTES_MAX, ITEM_OVERHEAD_BYTES, OUTBOX_BYTES_MAX, OUTBOX_BYTES_RESERVED};

/// Why we close a socket. The numbers are WebSocket close codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Close {
    Normal = 1000,
    /// A stock node that gets this code removes us from its contacts.
    Leaving = 1001,
    FrameTooLarge = 1009,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Outgoing {
    Frame(Bytes),
    /// Comes after the last frame.
    Close(Close),
}

pub struct Outbox {
    queue: Mutex<Queue>,
    changed: Notify,
    aborted: CancellationToken,
    /// Shared by all the outboxes of a peer.
    total_bytes: Arc<AtomicUsize>,
    total_bytes_max: usize,
}

#[derive(Default)]
struct Queue {
    frames: VecDeque<Bytes>,
    bytes: usize,
    close: Option<Close>,
}

impl Outbox {
    pub fn new(total_bytes: Arc<AtomicUsize>, total_bytes_max: usize) -> Outbox {
        Outbox {
            queue: Mutex::default(),
            changed: Notify::new(),
            aborted: CancellationToken::new(),
            total_bytes,
            total_bytes_max,
        }
    }

    /// Returns whether the frame was queued. An oversized frame is refused, because it would make the other node close
    /// the connection.
    pub fn push(&self, frame: Bytes) -> bool {
        let cost = frame.len() + ITEM_OVERHEAD_BYTES;
        let mut queue = self.queue.lock();
        if queue.close.is_some() {
            return false;
        }
        let has_room = queue.bytes + cost <= OUTBOX_BYTES_RESERVED
            || queue.bytes + cost <= OUTBOX_BYTES_MAX && self.total_bytes.load(Relaxed) + cost <= self.total_bytes_max;
        if !has_room || frame.len() > FRAME_BYTES_MAX {
            let reason = if has_room { "too_large" } else { "slow_peer" };
            metrics::counter!("pombal_overlay_frames_unsent_total", "reason" => reason).increment(1);
            return false;
        }
        queue.bytes += cost;
        self.total_bytes.fetch_add(cost, Relaxed);
        queue.frames.push_back(frame);
        self.changed.notify_one();
        true
    }

    /// Closes the socket after the queued frames. If called twice, the first code is used.
    pub fn close(&self, close: Close) {
        self.queue.lock().close.get_or_insert(close);
        self.changed.notify_one();
    }

    /// Drops the socket at once, with whatever is queued.
    pub fn abort(&self) {
        self.close(Close::Normal);
        self.aborted.cancel();
    }

    pub fn is_aborted(&self) -> bool {
        self.aborted.is_cancelled()
    }

    pub async fn aborted(&self) {
        self.aborted.cancelled().await;
    }

    pub fn pop(&self) -> Option<Outgoing> {
        let mut queue = self.queue.lock();
        let Some(frame) = queue.frames.pop_front() else { return queue.close.map(Outgoing::Close) };
        queue.bytes -= frame.len() + ITEM_OVERHEAD_BYTES;
        self.total_bytes.fetch_sub(frame.len() + ITEM_OVERHEAD_BYTES, Relaxed);
        Some(Outgoing::Frame(frame))
    }

    /// Waits for a new frame or a close, and may also wake spuriously. Only the task that empties the outbox may call
    /// it.
    pub async fn changed(&self) {
        self.changed.notified().await;
    }

    /// Waits for a close. The same task calls it while it is still dialling.
    pub async fn closed(&self) {
        while self.queue.lock().close.is_none() {
            self.changed().await;
        }
    }
}

impl Drop for Outbox {
    fn drop(&mut self) {
        self.total_bytes.fetch_sub(self.queue.get_mut().bytes, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ALL_OUTBOXES_BYTES_MAX: usize = 8 * OUTBOX_BYTES_MAX;

    #[test]
    fn frames_leave_before_the_close() {
        let outbox = Outbox::new(Arc::default(), usize::MAX);
        assert!(outbox.push("a".into()));
        assert!(!outbox.push(vec![0; FRAME_BYTES_MAX + 1].into()));
        outbox.close(Close::Leaving);
        assert!(!outbox.push("b".into()));
        assert_eq!(outbox.pop(), Some(Outgoing::Frame("a".into())));
        assert_eq!(outbox.pop(), Some(Outgoing::Close(Close::Leaving)));
    }

    #[test]
    fn slow_readers_are_bounded_and_leave_room_for_small_frames_to_others() {
        let total = Arc::new(AtomicUsize::new(0));
        let frame = Bytes::from(vec![0; FRAME_BYTES_MAX - ITEM_OVERHEAD_BYTES]);
        let slow: Vec<_> = (0..20).map(|_| Outbox::new(total.clone(), ALL_OUTBOXES_BYTES_MAX)).collect();
        for outbox in &slow {
            while outbox.push(frame.clone()) {}
            assert!(outbox.queue.lock().bytes <= OUTBOX_BYTES_MAX);
        }
        assert_eq!(total.load(Relaxed), ALL_OUTBOXES_BYTES_MAX);
        assert!(Outbox::new(total.clone(), ALL_OUTBOXES_BYTES_MAX).push("ping".into()));
        drop(slow);
        assert_eq!(total.load(Relaxed), 0);
    }
}
