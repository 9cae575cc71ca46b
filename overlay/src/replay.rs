//! One partition's recent messages, kept for neighbours that connect after they were sent.
//!
//! A node often has a message before it has neighbours to send it to, and the network has no retransmission. This
//! buffer covers that gap. An ordinary message stays for ten seconds at most. It is dropped sooner, once two neighbours
//! have it or 150 messages are buffered. A *retained* message goes to every new neighbour for 30 seconds.
//!
//! All buffers share one byte budget. A message that does not fit is not kept.

use std::{collections::VecDeque, time::Instant};

use bytes::Bytes;

use crate::{
    address::NodeId,
    limits::{ITEM_OVERHEAD_BYTES, REPLAY_COPIES, REPLAY_MESSAGES_MAX, REPLAY_TTL, RETAINED_TTL},
};

/// In order of expiry.
#[derive(Default)]
pub struct ReplayBuffer(VecDeque<BufferedMessage>);

/// The bytes held by all the buffers of a peer.
pub struct ReplayBudget {
    bytes: usize,
    bytes_max: usize,
}

impl ReplayBudget {
    pub fn new(bytes_max: usize) -> ReplayBudget {
        ReplayBudget { bytes: 0, bytes_max }
    }
}

struct BufferedMessage {
    frame: Bytes,
    sender: Option<NodeId>,
    /// The neighbours that have been sent the message. `None` for a retained message, which every new neighbour gets.
    recipients: Option<Vec<NodeId>>,
    expires: Instant,
}

impl ReplayBuffer {
    /// Whether the frame was kept. `sender` is absent for a message of our own.
    pub fn keep(
        &mut self,
        budget: &mut ReplayBudget,
        frame: Bytes,
        sender: Option<NodeId>,
        recipients: Option<Vec<NodeId>>,
        now: Instant,
    ) -> bool {
        if has_enough_recipients(&recipients) {
            return false;
        }
        self.expire(budget, now);
        if recipients.is_some()
            && self.0.len() >= REPLAY_MESSAGES_MAX
            && let Some(oldest) = self.0.iter().position(|message| message.recipients.is_some())
        {
            budget.bytes -= self.0.remove(oldest).map_or(0, |message| cost(&message.frame));
        }
        // Other nodes' messages may fill only half the budget. The rest is for our own, of which no other copy exists.
        let bytes_max = if sender.is_some() { budget.bytes_max / 2 } else { budget.bytes_max };
        if budget.bytes + cost(&frame) > bytes_max {
            return false;
        }
        budget.bytes += cost(&frame);
        let expires = now + if recipients.is_some() { REPLAY_TTL } else { RETAINED_TTL };
        self.0.insert(
            self.0.partition_point(|it| it.expires <= expires),
            BufferedMessage { frame, sender, recipients, expires },
        );
        true
    }

    /// Sends a new neighbour the messages that it has not had, oldest first. `send` returns whether a frame was queued.
    pub fn offer(&mut self, budget: &mut ReplayBudget, to: NodeId, now: Instant, mut send: impl FnMut(Bytes) -> bool) {
        self.expire(budget, now);
        self.0.retain_mut(|message| {
            let has_it =
                message.sender == Some(to) || message.recipients.iter().flatten().any(|&recipient| recipient == to);
            if !has_it
                && send(message.frame.clone())
                && let Some(recipients) = &mut message.recipients
            {
                recipients.push(to);
            }
            let done = has_enough_recipients(&message.recipients);
            budget.bytes -= if done { cost(&message.frame) } else { 0 };
            !done
        });
    }

    pub fn expire(&mut self, budget: &mut ReplayBudget, now: Instant) {
        while self.0.front().is_some_and(|message| message.expires <= now) {
            self.drop_oldest(budget);
        }
    }

    pub fn clear(&mut self, budget: &mut ReplayBudget) {
        budget.bytes -= std::mem::take(&mut self.0).iter().map(|message| cost(&message.frame)).sum::<usize>();
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn drop_oldest(&mut self, budget: &mut ReplayBudget) {
        budget.bytes -= self.0.pop_front().map_or(0, |message| cost(&message.frame));
    }
}

fn has_enough_recipients(recipients: &Option<Vec<NodeId>>) -> bool {
    recipients.as_ref().is_some_and(|recipients| recipients.len() >= REPLAY_COPIES)
}

fn cost(frame: &Bytes) -> usize {
    frame.len() + ITEM_OVERHEAD_BYTES
}

#[cfg(test)]
mod tests {
    use super::*;

    const REPLAY_BYTES_MAX: usize = 32 << 20;

    fn offered(replay: &mut ReplayBuffer, budget: &mut ReplayBudget, to: NodeId, now: Instant) -> Vec<Bytes> {
        let mut frames = Vec::new();
        replay.offer(budget, to, now, |frame| {
            frames.push(frame);
            true
        });
        frames
    }

    #[test]
    fn a_message_goes_to_two_neighbours_other_than_its_sender() {
        let mut replay = ReplayBuffer::default();
        let mut budget = ReplayBudget::new(REPLAY_BYTES_MAX);
        let now = Instant::now();
        let [sender, a, b, c] = [(); 4].map(|()| NodeId::random());
        assert!(replay.keep(&mut budget, "m".into(), Some(sender), Some(Vec::new()), now));
        assert_eq!([sender, a, a, b, c].map(|to| offered(&mut replay, &mut budget, to, now).len()), [0, 1, 0, 1, 0]);
        assert_eq!(budget.bytes, 0);
    }

    #[test]
    fn a_retained_message_goes_to_every_new_neighbour_and_to_one_that_comes_back() {
        let mut replay = ReplayBuffer::default();
        let mut budget = ReplayBudget::new(REPLAY_BYTES_MAX);
        let now = Instant::now();
        let [a, b, c] = [(); 3].map(|()| NodeId::random());
        assert!(replay.keep(&mut budget, "m".into(), None, None, now));
        assert_eq!([a, b, c, a].map(|to| offered(&mut replay, &mut budget, to, now).len()), [1; 4]);
        for _ in 0..2 * REPLAY_MESSAGES_MAX {
            replay.keep(&mut budget, "another node's".into(), Some(b), Some(Vec::new()), now);
        }
        assert_eq!(offered(&mut replay, &mut budget, a, now + std::time::Duration::from_secs(29)), ["m"]);
        assert!(offered(&mut replay, &mut budget, a, now + RETAINED_TTL).is_empty());
    }

    #[test]
    fn the_last_150_are_kept_for_ten_seconds() {
        let mut replay = ReplayBuffer::default();
        let mut budget = ReplayBudget::new(REPLAY_BYTES_MAX);
        let now = Instant::now();
        for number in 0..200 {
            replay.keep(&mut budget, vec![number].into(), None, Some(Vec::new()), now);
        }
        assert_eq!(offered(&mut replay, &mut budget, NodeId::random(), now).concat(), (50..200).collect::<Vec<u8>>());
        assert!(offered(&mut replay, &mut budget, NodeId::random(), now + REPLAY_TTL).is_empty());
        assert_eq!(budget.bytes, 0);
    }

    #[test]
    fn messages_of_others_leave_room_for_ours() {
        let mut replay = ReplayBuffer::default();
        let mut budget = ReplayBudget::new(REPLAY_BYTES_MAX);
        let now = Instant::now();
        let frame = Bytes::from(vec![0; 1 << 20]);
        while replay.keep(&mut budget, frame.clone(), Some(NodeId::random()), Some(Vec::new()), now) {}
        assert!(replay.keep(&mut budget, frame.clone(), None, Some(Vec::new()), now));
        while replay.keep(&mut budget, frame.clone(), None, Some(Vec::new()), now) {}
        assert!(budget.bytes <= REPLAY_BYTES_MAX);
        replay.clear(&mut budget);
        assert_eq!(budget.bytes, 0);
    }
}
