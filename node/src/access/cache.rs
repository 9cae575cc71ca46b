//! Puts questions to the chain, and remembers the answers for a short while.
//!
//! Concurrent callers share one call, and silence is never remembered. A key that the chain has accepted before is *known*,
//! as is a stream's owner. Known keys' questions go first, so strangers with fresh keys wait only for each other.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use moka::{Expiry, future::Cache};
use pombal_chain::{At, Gate, Priority, Question, QueueKey, Registry, Unreachable, Until};
use pombal_proto::{Address, StreamId, keccak256};

use crate::{agreed::AgreedSettings, policy::in_force, single_flight::SingleFlight, streams::Streams};

const PUBLISHER_LIFETIME: Duration = Duration::from_secs(60);
/// Shorter than the wait before a publisher's no is asked again, so that the second asking reaches the chain.
pub const REFUSAL_LIFETIME: Duration = Duration::from_secs(2);
/// For this long after a stream has changed, a yes may come from a node that has yet to see the change, and is kept briefly.
const LAG_MAX: Duration = Duration::from_secs(10);
/// What a gate fixes never changes. This only lets the cache forget.
const GATE_LIFETIME: Duration = Duration::from_secs(3600);
/// Keys and values have fixed sizes, so this bounds each cache to a few MiB.
const CACHE_ENTRIES_MAX: u64 = 20_000;

type Digest = [u8; 32];
/// A value, and the time at which it goes stale.
type Dated<T> = (T, Instant);

struct AtItsDate;

impl<K, T> Expiry<K, Dated<T>> for AtItsDate {
    fn expire_after_create(&self, _: &K, (_, stale_at): &Dated<T>, now: Instant) -> Option<Duration> {
        Some(stale_at.saturating_duration_since(now))
    }

    fn expire_after_update(&self, key: &K, value: &Dated<T>, now: Instant, _: Option<Duration>) -> Option<Duration> {
        self.expire_after_create(key, value, now)
    }
}

/// For whom a question is asked.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Message,
    Request,
    /// A row that another provider holds.
    Backfill,
    /// A row that is stored already.
    Recheck,
}

/// On whose behalf, and about which moment, questions are asked.
#[derive(Clone)]
pub struct Inquiry {
    pub stream: StreamId,
    /// The block of the stream's facts. The registry's answers are filed under it, so a permission event retires them.
    pub facts_block: u64,
    pub purpose: Purpose,
    pub at: At,
    pub now_seconds: u64,
    pub may_use_cache: bool,
}

pub struct AnswerCache {
    registry: Arc<dyn Registry>,
    streams: Streams,
    settings: Option<AgreedSettings>,
    recent: Cache<Digest, Dated<Until>>,
    /// The questions whose last answer was yes.
    accepted: Cache<Digest, ()>,
    gates: Cache<Address, Dated<Option<Gate>>>,
    asking: SingleFlight<Digest, Result<Until, Unreachable>>,
    reading_gates: SingleFlight<Address, Result<Option<Gate>, Unreachable>>,
}

impl Inquiry {
    fn queue_key(&self, is_known: bool) -> QueueKey {
        let priority = match self.purpose {
            Purpose::Backfill | Purpose::Recheck => Priority::Background,
            _ if is_known => Priority::Known,
            _ => Priority::Unknown,
        };
        QueueKey { is_for_request: self.purpose == Purpose::Request, ..priority.about(&self.stream) }
    }
}

impl AnswerCache {
    pub fn new(registry: Arc<dyn Registry>, streams: Streams, settings: Option<AgreedSettings>) -> AnswerCache {
        AnswerCache {
            registry,
            streams,
            settings,
            recent: Cache::builder().max_capacity(CACHE_ENTRIES_MAX).expire_after(AtItsDate).build(),
            accepted: Cache::new(CACHE_ENTRIES_MAX),
            gates: Cache::builder().max_capacity(CACHE_ENTRIES_MAX).expire_after(AtItsDate).build(),
            asking: SingleFlight::default(),
            reading_gates: SingleFlight::default(),
        }
    }

    /// Whether the question is about a key that the chain is likely to accept.
    pub fn is_known(&self, stream: &StreamId, question: &Question) -> bool {
        let user: &[u8] = match question {
            // Anyone can make the high-s twin of a member's signature.
            Question::Signature { check, .. } if !check.canonical => return false,
            Question::Signature { check, .. } => &check.signer.0,
            // It is asked only about moderators.
            Question::Banned { .. } => return true,
            Question::Publish { user, .. } => user,
            Question::Subscribe { user, .. }
            | Question::Delete { user, .. }
            | Question::Access { user, .. }
            | Question::Moderator { user, .. } => &user.0,
        };
        stream.owner().parse::<Address>().is_ok_and(|owner| owner.0 == user)
            || self.accepted.contains_key(&digest(question, 0, At::Latest))
    }

    pub async fn ask(self: &Arc<Self>, inquiry: &Inquiry, question: Question) -> Result<Until, Unreachable> {
        let key = digest(&question, inquiry.facts_block, inquiry.at);
        if inquiry.may_use_cache
            && let Some((until, _)) = self.recent.get(&key).await
        {
            return Ok(until);
        }
        // Boxed, since every message under way holds a future as large as its largest branch.
        let call = Box::pin(self.clone().call(inquiry.clone(), question, key));
        if inquiry.may_use_cache { self.asking.run(key, call).await } else { call.await }
    }

    async fn call(self: Arc<Self>, inquiry: Inquiry, question: Question, key: Digest) -> Result<Until, Unreachable> {
        // An answer's life is counted from the question, since it can be slow in coming.
        let asked_at = Instant::now();
        let queue_key = inquiry.queue_key(self.is_known(&inquiry.stream, &question));
        let until = self.registry.ask(&question, inquiry.at, &queue_key).await?;
        if !inquiry.may_use_cache {
            return Ok(until);
        }
        let is_yes = in_force(until, inquiry.now_seconds);
        let lifetime = match (&question, is_yes) {
            (Question::Access { .. } | Question::Subscribe { .. }, _) => {
                self.settings.as_ref().map_or(Duration::ZERO, |it| it.rules().access_ttl)
            }
            (Question::Publish { .. }, _) if self.streams.has_changed_within(&inquiry.stream, LAG_MAX) => {
                REFUSAL_LIFETIME
            }
            (Question::Publish { .. } | Question::Signature { .. }, true) => PUBLISHER_LIFETIME,
            _ => REFUSAL_LIFETIME,
        };
        self.recent.insert(key, (until, asked_at.checked_add(lifetime).unwrap_or(asked_at))).await;
        let timeless = digest(&question, 0, At::Latest);
        if is_yes {
            self.accepted.insert(timeless, ()).await
        } else {
            self.accepted.invalidate(&timeless).await
        }
        Ok(until)
    }

    pub async fn gate(self: &Arc<Self>, inquiry: &Inquiry, address: Address) -> Result<Option<Gate>, Unreachable> {
        if let Some((gate, _)) = self.gates.get(&address).await {
            return Ok(gate);
        }
        let answers = self.clone();
        let queue_key = inquiry.queue_key(true);
        let read = Box::pin(async move {
            let gate = answers.registry.gate(address, &queue_key).await?;
            // A contract may yet be deployed there.
            let lifetime = if gate.is_some() { GATE_LIFETIME } else { REFUSAL_LIFETIME };
            answers.gates.insert(address, (gate, Instant::now() + lifetime)).await;
            Ok(gate)
        });
        self.reading_gates.run(address, read).await
    }
}

/// A key of fixed size for a question. A contract's answers do not depend on the stream's facts.
fn digest(question: &Question, facts_block: u64, at: At) -> Digest {
    let at = match at {
        At::Latest => u64::MAX.to_be_bytes(),
        At::Block(block) => block.to_be_bytes(),
    };
    let of_stream = |kind: u8, stream: &StreamId, user: &[u8]| {
        let id = stream.as_str().as_bytes();
        let facts_block = facts_block.to_be_bytes();
        keccak256(&[&[kind][..], &at, &facts_block, &(id.len() as u32).to_be_bytes(), id, user].concat())
    };
    let of_contract =
        |kind: u8, contract: &Address, user: &Address| keccak256(&[&[kind][..], &at, &contract.0, &user.0].concat());
    match question {
        Question::Publish { stream, user } => of_stream(0, stream, user),
        Question::Subscribe { stream, user } => of_stream(1, stream, &user.0),
        Question::Delete { stream, user } => of_stream(2, stream, &user.0),
        Question::Signature { check, .. } => of_contract(3, &check.contract, &check.signer),
        Question::Access { gate, user } => of_contract(4, gate, user),
        Question::Moderator { gate, user } => of_contract(5, gate, user),
        Question::Banned { gate, user } => of_contract(6, gate, user),
    }
}
