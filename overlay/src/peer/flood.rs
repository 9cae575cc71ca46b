//! Sends and receives stream messages.
//!
//! A new message goes to the inbox once, and to every neighbour except its sender. Its bytes are not changed. If too
//! few neighbours get it, the replay buffer keeps it for later ones. [`super::receipts`] spares the servers of
//! one cluster some copies.
//!
//! Duplicates are detected by a hash of the bytes. Stock relays use the message id instead. That would let one forged
//! message suppress the real one, and would discard messages that arrive late.
//!
//! There are no acknowledgements and no retransmission. A neighbour whose outbox is full misses the message.

use bytes::Bytes;
use pombal_proto::{
    StreamPart,
    overlay::{
        delivery::MessageHead,
        dht::{Any, Envelope, envelope},
    },
};
use prost::Message;

use super::state::{PartitionName, Peer};
use crate::{
    address::NodeId,
    inbox::Received,
    limits::{FRAME_BYTES_MAX, LARGE_MESSAGE_BYTES},
    rpc::{self, STREAM_MESSAGE_TYPE, service},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PublishError {
    #[error("the partition has not been joined")]
    NotJoined,
    #[error("the message does not fit a frame of {FRAME_BYTES_MAX} bytes")]
    TooLarge,
    #[error("the bytes are not a stream message of this partition")]
    WrongPartition,
    /// This is the only error for which a later retry can succeed.
    #[error("there is no room to queue the message for any neighbour")]
    Congested,
}

#[derive(PartialEq)]
enum Retention {
    UntilDelivered,
    UntilExpiry,
}

fn belongs_to(part: &StreamPart, message: &Bytes) -> bool {
    let id = MessageHead::decode(message.clone()).ok().and_then(|head| head.id);
    id.is_some_and(|it| it.stream_id == part.stream.as_str() && u32::try_from(it.partition) == Ok(part.partition))
}

/// It shares the frame's memory.
fn message_in(frame: &Bytes) -> Option<Bytes> {
    let envelope::Body::Rpc(rpc) = Envelope::decode(frame.clone()).ok()?.body? else { return None };
    Some(rpc.body?.value)
}

impl Peer {
    pub fn publish(&mut self, part: &StreamPart, message: Bytes) -> Result<(), PublishError> {
        self.publish_with(part, message, Retention::UntilDelivered)
    }

    pub fn publish_retained(&mut self, part: &StreamPart, message: Bytes) -> Result<(), PublishError> {
        self.publish_with(part, message, Retention::UntilExpiry)
    }

    fn publish_with(&mut self, part: &StreamPart, message: Bytes, retention: Retention) -> Result<(), PublishError> {
        let name = self.partition_named(&part.to_string(), "").ok_or(PublishError::NotJoined)?;
        let frame = self.message_frame(&name, message.clone());
        if frame.len() > FRAME_BYTES_MAX {
            return Err(PublishError::TooLarge);
        }
        if !belongs_to(part, &message) {
            return Err(PublishError::WrongPartition);
        }
        if !self.broadcast(&name, frame, None, Vec::new(), retention) {
            return Err(PublishError::Congested);
        }
        self.seen_messages.insert(&message);
        metrics::counter!("pombal_overlay_messages_published_total").increment(1);
        Ok(())
    }

    /// The sender need not be a neighbour: a stock node replays its buffer before it answers our handshake.
    pub(super) fn receive_message(&mut self, name: &PartitionName, from: NodeId, body: Any) -> Option<Received> {
        let count = |outcome| metrics::counter!("pombal_overlay_messages_total", "outcome" => outcome).increment(1);
        let part = self.partitions.get(name)?.part.clone();
        if body.type_url != STREAM_MESSAGE_TYPE || !belongs_to(&part, &body.value) {
            count("misplaced");
            return None;
        }
        let Some(hash) = self.seen_messages.insert(&body.value) else {
            count("duplicate");
            return None;
        };
        count("new");
        let frame = self.message_frame(name, body.value.clone());
        // The sender's frame can hold far more memory than the inbox counts. Ours adds little to a large message.
        let in_own_frame = (body.value.len() >= LARGE_MESSAGE_BYTES).then(|| message_in(&frame)).flatten();
        let bytes = in_own_frame.unwrap_or_else(|| Bytes::copy_from_slice(&body.value));
        let served = match bytes.len() >= LARGE_MESSAGE_BYTES {
            true => self.send_receipts(name, from, hash, &frame),
            false => Vec::new(),
        };
        self.broadcast(name, frame, Some(from), served, Retention::UntilDelivered);
        Some(Received { part, bytes, arrived_at: self.now })
    }

    fn message_frame(&mut self, name: &PartitionName, message: Bytes) -> Bytes {
        let body = Any { type_url: STREAM_MESSAGE_TYPE.to_owned(), value: message };
        let rpc = rpc::notification("sendStreamMessage", self.random_id(), body);
        rpc::frame(self.random_id(), &format!("{}{name}", service::DELIVERY), envelope::Body::Rpc(rpc))
    }

    /// Returns whether the frame was queued for a neighbour. If there is no neighbour to send it to, returns whether it
    /// was kept for later ones. The `served` neighbours get it in another way.
    fn broadcast(
        &mut self,
        name: &PartitionName,
        frame: Bytes,
        sender: Option<NodeId>,
        served: Vec<NodeId>,
        retention: Retention,
    ) -> bool {
        let Some(partition) = self.partitions.get_mut(name) else { return false };
        let others = partition.neighbors.iter().map(|neighbor| neighbor.id).filter(|&id| Some(id) != sender);
        let has_others = others.clone().next().is_some();
        let recipients: Vec<NodeId> =
            others.filter(|&id| served.contains(&id) || self.links.send(id, frame.clone())).collect();
        let is_sent = !recipients.is_empty();
        if has_others && !is_sent {
            return false;
        }
        let recipients = (retention == Retention::UntilDelivered).then_some(recipients);
        let is_kept = partition.replay.keep(&mut self.replay_budget, frame, sender, recipients, self.now);
        if is_kept {
            self.schedule_maintenance(name);
        }
        is_sent || is_kept
    }
}
