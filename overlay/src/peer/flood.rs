//! Stream messages: each goes, unchanged, to every neighbour but its sender, and to the inbox once.
//!
//! Duplicates are told by a hash of the bytes. Telling them by id, as stock relays do, would let one forged message
//! suppress the real one, and would discard messages that come late.

use bytes::Bytes;
use pombal_proto::{
    StreamPart,
    overlay::{
        delivery::MessageHead,
        dht::{Any, envelope},
    },
};
use prost::Message;

use super::state::{Name, Peer};
use crate::{
    address::NodeId,
    inbox::Received,
    limits::FRAME_BYTES_MAX,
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
    /// The only one that trying again later can cure.
    #[error("there is no room to queue the message for any neighbour")]
    Congested,
}

#[derive(PartialEq)]
enum Keep {
    UntilTaken,
    ForEveryNewcomer,
}

fn belongs_to(part: &StreamPart, message: &Bytes) -> bool {
    let place = MessageHead::decode(message.clone()).ok().and_then(|head| head.id);
    place.is_some_and(|it| it.stream_id == part.stream.as_str() && u32::try_from(it.partition) == Ok(part.partition))
}

impl Peer {
    pub fn publish(&mut self, part: &StreamPart, message: Bytes) -> Result<(), PublishError> {
        self.originate(part, message, Keep::UntilTaken)
    }

    pub fn post_notice(&mut self, part: &StreamPart, message: Bytes) -> Result<(), PublishError> {
        self.originate(part, message, Keep::ForEveryNewcomer)
    }

    fn originate(&mut self, part: &StreamPart, message: Bytes, keep: Keep) -> Result<(), PublishError> {
        let name = self.partition_named(&part.to_string(), "").ok_or(PublishError::NotJoined)?;
        let frame = self.message_frame(&name, message.clone());
        if frame.len() > FRAME_BYTES_MAX {
            return Err(PublishError::TooLarge);
        }
        if !belongs_to(part, &message) {
            return Err(PublishError::WrongPartition);
        }
        if !self.spread(&name, frame, None, keep) {
            return Err(PublishError::Congested);
        }
        self.seen_messages.insert(&message);
        metrics::counter!("pombal_overlay_messages_published_total").increment(1);
        Ok(())
    }

    /// The sender need not be a neighbour: a stock node replays its buffer before it answers our handshake.
    pub(super) fn receive_message(&mut self, name: &Name, from: NodeId, body: Any) -> Option<Received> {
        let count = |outcome| metrics::counter!("pombal_overlay_messages_total", "outcome" => outcome).increment(1);
        let part = self.partitions.get(name)?.part.clone();
        if body.type_url != STREAM_MESSAGE_TYPE || !belongs_to(&part, &body.value) {
            count("misplaced");
            return None;
        }
        if !self.seen_messages.insert(&body.value) {
            count("duplicate");
            return None;
        }
        count("new");
        // A copy, so that what the inbox counts is all the memory that the message holds.
        let bytes = Bytes::copy_from_slice(&body.value);
        let frame = self.message_frame(name, body.value);
        self.spread(name, frame, Some(from), Keep::UntilTaken);
        Some(Received { part, bytes, arrived_at: self.now })
    }

    fn message_frame(&mut self, name: &Name, message: Bytes) -> Bytes {
        let body = Any { type_url: STREAM_MESSAGE_TYPE.to_owned(), value: message };
        let rpc = rpc::notification("sendStreamMessage", self.fresh_id(), body);
        rpc::frame(self.fresh_id(), &format!("{}{name}", service::DELIVERY), envelope::Body::Rpc(rpc))
    }

    /// Whether a neighbour took the frame or, there being none to ask, it was kept for the next.
    fn spread(&mut self, name: &Name, frame: Bytes, sender: Option<NodeId>, keep: Keep) -> bool {
        let Some(partition) = self.partitions.get_mut(name) else { return false };
        let others = partition.neighbors.iter().map(|neighbor| neighbor.id).filter(|&id| Some(id) != sender);
        let has_others = others.clone().next().is_some();
        let takers: Vec<NodeId> = others.filter(|&id| self.links.send(id, frame.clone())).collect();
        let is_taken = !takers.is_empty();
        if has_others && !is_taken {
            return false;
        }
        let takers = (keep == Keep::UntilTaken).then_some(takers);
        let is_kept = partition.replay.keep(&mut self.replay_budget, frame, sender, takers, self.now);
        if is_kept {
            self.tend_later(name);
        }
        is_taken || is_kept
    }
}
