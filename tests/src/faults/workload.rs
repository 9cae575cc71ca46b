//! Publishers, readers, purgers, relays and strangers that run throughout, and write down what they saw.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use futures::future::{join_all, try_join_all};
use http::StatusCode;
use pombal_proto::{SigningKey, wire::ContentType};
use rand::{
    Rng, SeedableRng,
    rngs::StdRng,
    seq::{IndexedRandom, SliceRandom},
};
use serde::Deserialize;
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::checker::{Answer, Attempt, History, Purge, RowId, Time};
use crate::{
    Member, Protocol, Reply, altered, data_path,
    pombo::{Channel, Role},
    publisher::{Note, Publisher},
    signed::throwaway_key,
};

const PUBLISH_PAUSE: Duration = Duration::from_millis(50);
const READ_PAUSE: Duration = Duration::from_millis(80);
const PURGE_PAUSE: Duration = Duration::from_millis(400);
const STRANGER_PAUSE: Duration = Duration::from_millis(300);
/// A member that is stopped by a signal never answers.
const CALL_TIMEOUT: Duration = Duration::from_secs(6);
/// A whole history is tens of megabytes, and many runs share the cores.
const REPLICA_TIMEOUT: Duration = Duration::from_secs(30);
/// Most reads ask only for this much of the past.
const RECENT_MILLIS: u64 = 4000;

struct Partition {
    stream: String,
    number: u32,
    author: SigningKey,
}

/// Streams that strangers try to read.
pub struct Guarded {
    pub once_public: String,
    pub gated: String,
}

pub struct Workload {
    pub history: RefCell<History>,
    pub publisher: Publisher,
    pub guarded: Guarded,
    /// One message in this many is large.
    pub large_one_in: Cell<usize>,
    /// Reads ask only for metadata, and so never for the bucket.
    pub skips_contents: Cell<bool>,
    /// Two clusters are running, and a purge reaches only one. So its row is not published again.
    pub is_split: Cell<bool>,
    /// Only the owner may publish in the last.
    partitions: Vec<Partition>,
    /// Every member that may ever run.
    members: Vec<Member>,
    recent: RefCell<Vec<RowId>>,
    rng: RefCell<StdRng>,
    started: Instant,
}

#[derive(Deserialize)]
struct Row {
    timestamp: u64,
    #[serde(rename = "storedAt")]
    stored_at: u64,
    content: Option<serde_json::Value>,
}

impl Workload {
    pub fn new(channel: &Channel, guarded: Guarded, members: &[Member], publisher: Publisher, seed: u64) -> Workload {
        let open = [3, 4, 0].into_iter().map(|number| Partition {
            stream: channel.stream(Role::Messages),
            number,
            author: throwaway_key(),
        });
        // Only the owner may publish here, so these messages depend on the chain.
        let closed = Partition { stream: channel.stream(Role::Admin), number: 0, author: channel.owner.signing_key() };
        Workload {
            history: RefCell::default(),
            publisher,
            guarded,
            large_one_in: 20.into(),
            skips_contents: false.into(),
            is_split: false.into(),
            partitions: open.chain([closed]).collect(),
            members: members.iter().map(Member::remote).collect(),
            recent: RefCell::default(),
            rng: StdRng::seed_from_u64(seed).into(),
            started: Instant::now(),
        }
    }

    pub fn now(&self) -> Time {
        self.started.elapsed()
    }

    pub async fn wait_for_two_listeners(&self) {
        join_all(self.partitions.iter().map(|it| self.publisher.join(&it.stream, it.number, 2))).await;
    }

    /// Never returns.
    pub async fn run(&self) {
        let readers = join_all((0..self.members.len()).map(|member| self.read_forever(member)));
        let purgers = join_all((0..2).map(|_| self.purge_forever()));
        tokio::join!(self.publish_forever(), readers, purgers, self.spam_forever(), self.pry());
    }

    fn pick(&self, below: usize) -> usize {
        self.rng.borrow_mut().random_range(0..below)
    }

    /// Returns whether the message was large.
    fn send(&self, (index, timestamp): RowId) -> bool {
        let Partition { stream, number, author } = &self.partitions[index];
        // Now and then a large one, so that answers run to several pages and files to several blocks.
        let is_large = self.pick(self.large_one_in.get()) == 0;
        let mut padding = vec![0; if is_large { 16 << 10 } else { 100 }];
        self.rng.borrow_mut().fill(&mut padding[..]);
        let content = json!({ "dated": timestamp, "padding": hex::encode(padding) });
        let note = Note { timestamp, ..Note::json(stream, *number, content) };
        let original = note.sign(author);
        let altered = match self.pick(16) {
            0 => Some(altered::padded(&original, 1000)),
            1 => Some(altered::high_s_twin(&original)),
            2 => Some(altered::with_first_byte_moved(&original, ContentType::Binary)),
            3 => Some(altered::with_key_id(&original, "another")),
            _ => None,
        };
        let mut copies = Vec::from_iter([original].into_iter().chain(altered));
        copies.shuffle(&mut *self.rng.borrow_mut());
        copies.into_iter().for_each(|copy| _ = self.publisher.send_now(stream, *number, copy));
        is_large
    }

    fn publish(&self, row: RowId) {
        self.history.borrow_mut().published.insert(row, self.now());
        if self.send(row) {
            self.history.borrow_mut().large.insert(row.1);
        }
    }

    async fn publish_forever(&self) {
        loop {
            let row = (self.pick(self.partitions.len()), Note::next_timestamp());
            self.recent.borrow_mut().push(row);
            self.publish(row);
            sleep(PUBLISH_PAUSE).await;
        }
    }

    async fn spam_forever(&self) {
        let index = self.partitions.len() - 1;
        let Partition { stream, number, .. } = &self.partitions[index];
        loop {
            sleep(STRANGER_PAUSE).await;
            let timestamp = Note::next_timestamp();
            self.history.borrow_mut().forbidden.insert((index, timestamp));
            let note = Note { timestamp, ..Note::json(stream, *number, json!({ "dated": timestamp })) };
            self.publisher.send_now(stream, *number, note.sign(&throwaway_key()));
        }
    }

    /// Strangers read what they may not, at every member. Never returns.
    pub async fn pry(&self) {
        let at = async |member: usize| {
            for was_once_public in [true, false].into_iter().cycle() {
                sleep(STRANGER_PAUSE).await;
                let (start, target, Guarded { once_public, gated }) =
                    (self.now(), &self.members[member], &self.guarded);
                let read = async {
                    match was_once_public {
                        true => target.get(Protocol::Http1, &data_path(once_public, 0, "last?count=1")).await,
                        false => target.signed_get(&throwaway_key(), gated, 0, "last?count=1").await,
                    }
                };
                let Ok(Ok(Reply { status, .. })) = timeout(CALL_TIMEOUT, read).await else { continue };
                let attempt = Attempt { member, start, was_once_public, is_served: status == StatusCode::OK };
                self.history.borrow_mut().attempts.extend((!status.is_server_error()).then_some(attempt));
            }
        };
        join_all((0..self.members.len()).map(at)).await;
    }

    fn recent_row(&self) -> Option<RowId> {
        let recent = self.recent.borrow();
        recent[recent.len().saturating_sub(40)..].choose(&mut *self.rng.borrow_mut()).copied()
    }

    /// The reply, if it is a 200. A member may be down or refuse, but it has no cause to blame the request.
    async fn call(&self, request: impl Future<Output = anyhow::Result<Reply>>) -> Option<Reply> {
        self.call_within(CALL_TIMEOUT, request).await.ok()
    }

    async fn call_within(
        &self,
        time: Duration,
        request: impl Future<Output = anyhow::Result<Reply>>,
    ) -> anyhow::Result<Reply> {
        let reply = timeout(time, request).await??;
        // A member that has just started with a wrong clock finds a signature out of date.
        assert!(!reply.status.is_client_error() || reply.status == StatusCode::UNAUTHORIZED, "{reply:?}");
        ensure!(reply.status == StatusCode::OK, "{reply:?}");
        Ok(reply)
    }

    async fn rows(
        &self,
        member: usize,
        index: usize,
        from: u64,
        format: &str,
        time: Duration,
    ) -> anyhow::Result<Vec<(RowId, u64)>> {
        let Partition { stream, number, .. } = &self.partitions[index];
        // No partition has that many rows. Answers to `last` are cached, and must be as current as any.
        let query = if from == 0 { "last?count=10000".into() } else { format!("from?fromTimestamp={from}") };
        let path = data_path(stream, *number, &format!("{query}&format={format}"));
        let start = self.now();
        let reply = self.call_within(time, self.members[member].get(Protocol::Http1, &path)).await?;
        let rows: Vec<Row> = reply.json().expect("a whole 200 does not parse");
        // The readings of one message count as one row.
        let merge = |readings: &[Row]| {
            let Row { timestamp, stored_at, content } = &readings[0];
            if readings.iter().any(|it| it.stored_at != *stored_at) {
                self.history.borrow_mut().doubled.push(((index, *timestamp), start, self.now()));
            }
            // An altered copy's content is written in hex.
            let displaced = &mut self.history.borrow_mut().displaced;
            match content {
                Some(serde_json::Value::String(_)) => _ = displaced.insert((index, *timestamp)),
                Some(original) => {
                    assert_eq!(original["dated"], *timestamp);
                    displaced.remove(&(index, *timestamp));
                }
                None => {}
            }
            ((index, *timestamp), *stored_at)
        };
        Ok(rows.chunk_by(|one, other| one.timestamp == other.timestamp).map(merge).collect())
    }

    async fn read_forever(&self, member: usize) {
        loop {
            sleep(READ_PAUSE).await;
            let (start, Some(row @ (index, timestamp))) = (self.now(), self.recent_row()) else { continue };
            let kind = self.pick(10);
            let (span, rows) = if kind == 0 {
                let Partition { stream, number, author } = &self.partitions[index];
                let reply = self.call(self.members[member].stored(author, stream, *number, &[(timestamp, 0)])).await;
                ((row, row), reply.map(|it| Vec::from_iter((it.results() == ["present"]).then_some((row, None)))))
            } else {
                let from = if kind <= 2 { 0 } else { timestamp - RECENT_MILLIS };
                let has_contents = kind.is_multiple_of(3) && !self.skips_contents.get();
                let format = if has_contents { "object" } else { "metadata" };
                let rows = self.rows(member, index, from, format, CALL_TIMEOUT).await.ok();
                let rows = rows.map(|rows| rows.into_iter().map(|(row, stored_at)| (row, Some(stored_at))).collect());
                (((index, from), (index, u64::MAX)), rows)
            };
            let answer = rows.map(|rows| Answer { member, start, end: self.now(), span, rows });
            self.history.borrow_mut().answers.extend(answer);
        }
    }

    async fn purge_forever(&self) {
        loop {
            sleep(PURGE_PAUSE).await;
            // Now and then an old one, which with a bucket may be cold.
            let old = self.recent.borrow().choose(&mut *self.rng.borrow_mut()).copied();
            let row = if self.pick(4) == 0 { old } else { self.recent_row() };
            if let Some(row) = row {
                self.purge(row).await;
            }
        }
    }

    /// Returns whether it was answered.
    async fn purge(&self, row @ (index, timestamp): RowId) -> bool {
        let Partition { stream, number, author } = &self.partitions[index];
        let place = self.history.borrow().purges.len();
        self.history.borrow_mut().purges.push(Purge { row, start: self.now(), end: None });
        let member = &self.members[self.pick(self.members.len())];
        let Some(reply) = self.call(member.purge(author, stream, *number, &[(timestamp, 0)])).await else {
            return false;
        };
        assert_ne!(reply.results(), ["forbidden"]);
        self.history.borrow_mut().purges[place].end = Some(self.now());
        if !self.is_split.get() {
            self.send(row);
        }
        true
    }

    /// Publishes two large messages side by side, and purges the first once `is_ready` has resolved.
    pub async fn purge_beside_another(&self, is_ready: impl Future<Output = ()>) {
        let usual = self.large_one_in.replace(1);
        let rows = [(); 2].map(|()| (0, Note::next_timestamp()));
        rows.into_iter().for_each(|row| self.publish(row));
        self.large_one_in.set(usual);
        is_ready.await;
        while !self.purge(rows[0]).await {
            sleep(READ_PAUSE).await;
        }
    }

    /// Every row that one member serves.
    pub async fn replica(&self, member: usize) -> anyhow::Result<BTreeMap<RowId, u64>> {
        let reads = (0..self.partitions.len()).map(|index| self.rows(member, index, 0, "object", REPLICA_TIMEOUT));
        let partitions = try_join_all(reads).await.with_context(|| format!("member {member} does not answer"))?;
        Ok(partitions.into_iter().flatten().collect())
    }

    /// Reads everything from one member, and writes that down too.
    pub async fn sweep(&self, member: usize) -> anyhow::Result<()> {
        let start = self.now();
        let rows = self.replica(member).await?.into_iter().map(|(row, stored_at)| (row, Some(stored_at))).collect();
        let span = ((0, 0), (usize::MAX, u64::MAX));
        self.history.borrow_mut().answers.push(Answer { member, start, end: self.now(), span, rows });
        Ok(())
    }
}
