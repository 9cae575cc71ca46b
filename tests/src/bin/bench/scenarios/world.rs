//! Channels and inboxes with 170 days of history. Six in ten channels are open, one protected, and three gated.

use std::iter::repeat_n;

use bytes::Bytes;
use pombal_tests::{
    Testbed, exports,
    pombo::{Channel, Kind, Mode, Role},
    publisher::{DAY, now},
};

use crate::dataset::{Trio, note, sign_all};

const SPAN: u64 = 170 * DAY;
const ROWS: usize = 2000;
const BIG_ROWS: usize = 50_000;
const PIECE_BYTES: usize = 200 << 10;

pub struct World {
    /// The first is big, and the first six of each ten are open.
    pub channels: Vec<Channel>,
    /// The first of each ten has blobs.
    pub inboxes: Vec<Channel>,
    pub trio: Trio,
    built_at: u64,
}

impl World {
    pub async fn build(testbed: &Testbed, channels: usize) -> World {
        assert!(channels >= 10, "the scenarios need ten channels or more");
        let mut world =
            World { channels: Vec::new(), inboxes: Vec::new(), trio: Trio::launch(testbed).await, built_at: now() };
        let kinds = (0..channels).map(|number| match number % 10 {
            0..6 => Kind::Open,
            6 => Kind::Protected,
            _ => Kind::Visible(Mode::Closed),
        });
        for kind in kinds.chain(repeat_n(Kind::Inbox, 5 * channels)) {
            let channel = Channel::create(testbed, &testbed.sdk.new_account().await, kind).await;
            channel.assign(&world.trio.0).await;
            world.channels.push(channel);
        }
        for channel in &world.channels {
            channel.wait_until_assigned(&world.trio.0).await;
        }
        world.inboxes = world.channels.split_off(channels);

        let channels =
            world.channels.iter().enumerate().map(|(number, it)| world.channel_history(it, number % 100 == 0));
        let inboxes = world.inboxes.iter().enumerate().map(|(number, it)| world.inbox_history(it, number % 10 == 0));
        exports::import(&world.trio.0.members[0], channels.chain(inboxes).flatten()).await;
        // The members go on merging files and trimming their logs.
        tokio::time::sleep(std::time::Duration::from_secs(20)).await;
        world
    }

    /// The time before which all of a conversation lies, but for its newest `rows`.
    pub fn moment_before(&self, rows: usize, is_big: bool) -> u64 {
        self.built_at - SPAN / if is_big { BIG_ROWS } else { ROWS } as u64 * rows as u64
    }

    fn rows(
        &self,
        channel: &Channel,
        role: Role,
        partition: u32,
        count: usize,
        bytes: fn(usize) -> usize,
    ) -> Vec<Bytes> {
        let (stream, first) = (channel.stream(role), self.built_at - SPAN);
        let make = |number: usize| note(&stream, partition, first + SPAN / count as u64 * number as u64, bytes(number));
        sign_all(count, &channel.owner.signing_key(), make)
    }

    fn channel_history(&self, channel: &Channel, is_big: bool) -> Vec<Bytes> {
        let (rows, gated) = (if is_big { BIG_ROWS } else { ROWS }, usize::from(channel.is_gated()));
        let conversation = |number| if number % 50 == 25 { PIECE_BYTES } else { rand::random_range(100..700) };
        [
            self.rows(channel, Role::Messages, 0, rows, conversation),
            self.rows(channel, Role::Messages, 1, 100, |_| 100),
            self.rows(channel, Role::Messages, 2, 20, |_| 100),
            self.rows(channel, Role::Interactions, 0, rows / 2, |_| 100),
            self.rows(channel, Role::Admin, 0, 10, |_| 2 << 10),
            self.rows(channel, Role::Admin, 1, 1, |_| 100 << 10),
            self.rows(channel, Role::Keys, 0, 30 * gated, |_| 300),
            self.rows(channel, Role::Keys, 1, 1000 * gated, |_| 300),
        ]
        .concat()
    }

    fn inbox_history(&self, inbox: &Channel, has_blobs: bool) -> Vec<Bytes> {
        [
            self.rows(inbox, Role::Messages, 0, 200, |_| 450),
            self.rows(inbox, Role::Messages, 1, 60, |_| 20 << 10),
            self.rows(inbox, Role::Messages, 2, 200 * usize::from(has_blobs), |_| PIECE_BYTES),
        ]
        .concat()
    }
}
