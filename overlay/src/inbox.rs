//! The queue of received messages. It drops nothing.
//!
//! A socket queues its message first and waits for room afterwards. So a socket that closes while it waits loses
//! nothing that it had read. In return, each socket can exceed the byte limit by one message.

use std::time::Instant;

use bytes::Bytes;
use parking_lot::Mutex;
use pombal_proto::StreamPart;
use tokio::sync::{mpsc, watch};

use crate::limits::ITEM_OVERHEAD_BYTES;

/// A message that names a joined partition. Nothing else about it has been checked.
#[derive(Clone, Debug)]
pub struct Received {
    pub part: StreamPart,
    /// The encoded `StreamMessage`, unchanged.
    pub bytes: Bytes,
    pub arrived_at: Instant,
}

impl Received {
    fn cost(&self) -> usize {
        self.bytes.len() + ITEM_OVERHEAD_BYTES
    }
}

/// Received messages in order of arrival. While it is full, sockets that bring messages are not read.
pub struct Inbox {
    messages: mpsc::UnboundedReceiver<Received>,
    bytes: watch::Sender<usize>,
}

pub(crate) struct InboxSender {
    messages: Mutex<Option<mpsc::UnboundedSender<Received>>>,
    bytes: watch::Sender<usize>,
    bytes_max: usize,
}

pub(crate) fn channel(bytes_max: usize) -> (InboxSender, Inbox) {
    let (sender, messages) = mpsc::unbounded_channel();
    let bytes = watch::Sender::new(0);
    (InboxSender { messages: Mutex::new(Some(sender)), bytes: bytes.clone(), bytes_max }, Inbox { messages, bytes })
}

impl Inbox {
    /// `None` after shutdown, once drained. Cancelling the call loses nothing.
    pub async fn recv(&mut self) -> Option<Received> {
        self.messages.recv().await.inspect(|message| release(&self.bytes, message))
    }

    pub fn try_recv(&mut self) -> Option<Received> {
        self.messages.try_recv().ok().inspect(|message| release(&self.bytes, message))
    }
}

impl Drop for Inbox {
    /// A peer that only publishes needs no inbox, and must not stall for lack of a reader.
    fn drop(&mut self) {
        self.messages.close();
        while self.try_recv().is_some() {}
    }
}

impl InboxSender {
    pub fn push(&self, message: Received) {
        if let Some(sender) = &*self.messages.lock() {
            self.bytes.send_modify(|bytes| *bytes += message.cost());
            if let Err(unread) = sender.send(message) {
                release(&self.bytes, &unread.0);
            }
        }
    }

    pub fn is_full(&self) -> bool {
        *self.bytes.borrow() >= self.bytes_max
    }

    pub async fn wait_for_room(&self) {
        // It cannot fail, since `self` is a sender.
        let _ = self.bytes.subscribe().wait_for(|&bytes| bytes < self.bytes_max).await;
    }

    pub fn close(&self) {
        self.messages.lock().take();
    }
}

fn release(bytes: &watch::Sender<usize>, message: &Received) {
    bytes.send_modify(|bytes| *bytes -= message.cost());
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    const INBOX_BYTES_MAX: usize = 1 << 20;

    fn half_full() -> Received {
        let bytes = vec![0; INBOX_BYTES_MAX / 2].into();
        Received { part: "a/b#0".parse().unwrap(), bytes, arrived_at: Instant::now() }
    }

    #[tokio::test]
    async fn a_full_inbox_holds_senders_back_and_drains_after_closing() {
        let (sender, mut inbox) = channel(INBOX_BYTES_MAX);
        sender.push(half_full());
        sender.push(half_full());
        assert!(sender.is_full() && sender.wait_for_room().now_or_never().is_none());
        assert!(inbox.try_recv().is_some());
        assert!(sender.wait_for_room().now_or_never().is_some());
        sender.close();
        assert!(inbox.recv().await.is_some());
        assert!(inbox.recv().await.is_none());
    }

    #[test]
    fn a_dropped_inbox_is_never_full() {
        let (sender, inbox) = channel(INBOX_BYTES_MAX);
        sender.push(half_full());
        sender.push(half_full());
        drop(inbox);
        sender.push(half_full());
        sender.push(half_full());
        assert!(!sender.is_full());
    }
}
