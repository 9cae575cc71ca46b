//! Fetches from the chain what `policy` needs to judge a publisher, a reader or a purge.
//!
//! Answers are cached briefly, and concurrent askers share one call. Silence is never cached. Publishers, readers and
//! purgers have separate budgets of calls, so a flood of one kind cannot starve the others.

mod lane;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use moka::{Expiry, future::Cache};
use pombal_cluster::Scope;
use pombal_proto::{Address, Message, StreamId, archive::StreamFacts, keccak256, signature::Signed};
use tokio::time::timeout;

use self::lane::Lane;
use crate::{
    chain::{At, Question, Registry, Unreachable, Until},
    clock,
    policy::{
        self, ChainAnswer, erase, in_force,
        ingest::{self, Answers, Verdict},
        model::{Gate, gate_of},
        read::Access,
    },
    streams::Streams,
};

const PUBLISHER_LIFETIME: Duration = Duration::from_secs(60);
/// Shorter than the wait before a publisher's no is asked again, so that the second asking reaches the chain.
pub const REFUSAL_LIFETIME: Duration = Duration::from_secs(2);
/// What a gate fixes never changes. This only lets the cache forget.
const GATE_LIFETIME: Duration = Duration::from_secs(3600);
/// Keys and values have fixed sizes, so this bounds each cache to a few MiB.
const CACHE_ENTRIES_MAX: u64 = 20_000;
/// A client is told that we do not know, rather than kept waiting for a turn.
const CLIENT_PATIENCE: Duration = Duration::from_secs(5);

/// A value, and the time at which it goes stale. That is counted from the question, since an answer can be slow.
type Dated<T> = (T, Instant);

struct AtItsDate;

impl<K, T> Expiry<K, Dated<T>> for AtItsDate {
    fn expire_after_create(&self, _: &K, (_, stale_at): &Dated<T>, now: Instant) -> Option<Duration> {
        Some(stale_at.saturating_duration_since(now))
    }
}

pub struct Authority {
    registry: Arc<dyn Registry>,
    streams: Streams,
    access_ttl: Duration,
    answers: Cache<[u8; 32], Dated<Until>>,
    gates: Cache<Address, Dated<Option<Gate>>>,
    publishers: Lane,
    readers: Lane,
    purgers: Lane,
}

/// On whose behalf, and about which moment, questions are asked.
#[derive(Clone, Copy)]
struct Inquiry<'a> {
    stream: &'a StreamId,
    facts: &'a StreamFacts,
    lane: &'a Lane,
    at: At,
    now_seconds: u64,
    may_use_cache: bool,
}

impl Authority {
    pub fn new(registry: Arc<dyn Registry>, streams: Streams, access_ttl: Duration) -> Authority {
        Authority {
            answers: Cache::builder().max_capacity(CACHE_ENTRIES_MAX).expire_after(AtItsDate).build(),
            gates: Cache::builder().max_capacity(CACHE_ENTRIES_MAX).expire_after(AtItsDate).build(),
            publishers: Lane::new(registry.clone()),
            readers: Lane::new(registry.clone()),
            purgers: Lane::new(registry.clone()),
            registry,
            streams,
            access_ttl,
        }
    }

    pub async fn judge_arrival(&self, message: &Message, signed: &Signed) -> Verdict {
        let facts = self.streams.facts(message.part.stream.as_str()).unwrap_or_default();
        self.judge(present(&message.part.stream, &facts, &self.publishers), message, signed).await
    }

    /// As the chain stood at `block`, with permissions running out by the message's time of arrival.
    pub async fn judge_in_hindsight(&self, message: &Message, signed: &Signed, block: u64, stored_at: u64) -> Verdict {
        let facts = self.streams.facts(message.part.stream.as_str()).unwrap_or_default();
        let present = present(&message.part.stream, &facts, &self.publishers);
        let past = Inquiry { at: At::Block(block), now_seconds: stored_at / 1000, may_use_cache: false, ..present };
        self.judge(past, message, signed).await
    }

    /// Each question is asked only if those before it passed, so we run no contract that the owner has not let in.
    async fn judge(&self, inquiry: Inquiry<'_>, message: &Message, signed: &Signed) -> Verdict {
        let Inquiry { stream, facts, .. } = inquiry;
        let yes = ChainAnswer::Yes;
        let mut answers = Answers { may_publish: yes, contract_accepts: yes, may_speak: yes };
        // The public's permission first, so that a throwaway key costs no call.
        if inquiry.at != At::Latest || !in_force(facts.public_publish_until, inquiry.now_seconds) {
            answers.may_publish =
                self.ask(inquiry, Question::Publish { stream: stream.clone(), user: message.publisher.clone() }).await;
        }
        if let Some(check) = signed.contract_check
            && ingest::judge(answers) == Verdict::Store
        {
            // Anyone can make the high-s twin of a member's signature. Its refusal must not silence the member, nor the
            // member's acceptance admit it.
            let inquiry = Inquiry { may_use_cache: inquiry.may_use_cache && check.canonical, ..inquiry };
            answers.contract_accepts =
                self.ask(inquiry, Question::Signature { check, signature: message.signature.clone() }).await;
        }
        if let Some(address) = ingest::reserving_gate(stream.as_str(), facts)
            && ingest::judge(answers) == Verdict::Store
        {
            answers.may_speak = match (self.gate(inquiry, address).await, signed.signer) {
                (Err(_), _) => ChainAnswer::Unreachable,
                (Ok(Some(gate)), Some(signer)) if ingest::reserves_for_staff(&gate) => {
                    self.is_staff(inquiry, address, &gate, signer).await
                }
                (Ok(gate), _) => (!gate.is_some_and(|gate| ingest::reserves_for_staff(&gate))).into(),
            };
        }
        ingest::judge(answers)
    }

    pub async fn may_read(&self, stream: &StreamId, facts: &StreamFacts, access: Access, user: Address) -> ChainAnswer {
        let question = match access {
            Access::Anyone => return ChainAnswer::Yes,
            Access::Gone => return ChainAnswer::No,
            Access::Gate(gate) => Question::Access { gate, user },
            Access::Subscribers => Question::Subscribe { stream: stream.clone(), user },
        };
        let answer = self.ask(present(stream, facts, &self.readers), question);
        timeout(CLIENT_PATIENCE, answer).await.unwrap_or(ChainAnswer::Unreachable)
    }

    /// `None` if it cannot be established. An erasure is for good, so it rests on no cached right.
    pub async fn may_erase(&self, stream: &StreamId, facts: &StreamFacts, user: Address) -> Option<Scope> {
        let inquiry = Inquiry { may_use_cache: false, ..present(stream, facts, &self.purgers) };
        let in_gate = async {
            let Some(address) = gate_of(facts) else { return (ChainAnswer::No, (!facts.link_missing).into()) };
            match self.gate(inquiry, address).await {
                Ok(Some(gate)) => (self.is_staff(inquiry, address, &gate, user).await, (!gate.sealed).into()),
                Ok(None) => (ChainAnswer::No, ChainAnswer::No),
                Err(_) => (ChainAnswer::Unreachable, ChainAnswer::Unreachable),
            }
        };
        let both =
            async { tokio::join!(self.ask(inquiry, Question::Delete { stream: stream.clone(), user }), in_gate) };
        let (holds_delete, (is_staff, signers_are_authors)) = timeout(2 * CLIENT_PATIENCE, both).await.ok()?;
        erase::scope(user, &erase::Standing { holds_delete, is_staff, signers_are_authors })
    }

    async fn is_staff(&self, inquiry: Inquiry<'_>, address: Address, gate: &Gate, user: Address) -> ChainAnswer {
        let (mut moderator, mut banned) = (ChainAnswer::No, ChainAnswer::Unreachable);
        if user != gate.owner {
            moderator = self.ask(inquiry, Question::Moderator { gate: address, user }).await;
        }
        if moderator == ChainAnswer::Yes {
            banned = self.ask(inquiry, Question::Banned { gate: address, user }).await;
        }
        policy::is_staff(user == gate.owner, moderator, banned)
    }

    async fn gate(&self, inquiry: Inquiry<'_>, address: Address) -> Result<Option<Gate>, Arc<Unreachable>> {
        let load = async {
            let gate = inquiry.lane.call(inquiry.stream, self.registry.gate(address)).await?;
            // A contract may yet be deployed there.
            Ok((gate, Instant::now() + if gate.is_some() { GATE_LIFETIME } else { REFUSAL_LIFETIME }))
        };
        Ok(Box::pin(self.gates.try_get_with(address, load)).await?.0)
    }

    async fn ask(&self, inquiry: Inquiry<'_>, question: Question) -> ChainAnswer {
        let load = inquiry.lane.call(inquiry.stream, async {
            let asked_at = Instant::now();
            let until = self.registry.ask(&question, inquiry.at).await?;
            let lifetime = match (&question, in_force(until, inquiry.now_seconds)) {
                (Question::Access { .. } | Question::Subscribe { .. }, _) => self.access_ttl,
                (Question::Publish { .. } | Question::Signature { .. }, true) => PUBLISHER_LIFETIME,
                _ => REFUSAL_LIFETIME,
            };
            Ok((until, asked_at.checked_add(lifetime).unwrap_or(asked_at)))
        });
        // Boxed, since every message under way holds a future as large as its largest branch.
        let answer = match inquiry.may_use_cache {
            true => Box::pin(self.answers.try_get_with(cache_key(&question, inquiry.facts), load)).await.ok(),
            false => Box::pin(load).await.ok(),
        };
        answer.map_or(ChainAnswer::Unreachable, |(until, _)| in_force(until, inquiry.now_seconds).into())
    }
}

fn present<'a>(stream: &'a StreamId, facts: &'a StreamFacts, lane: &'a Lane) -> Inquiry<'a> {
    Inquiry { stream, facts, lane, at: At::Latest, now_seconds: clock::now_seconds(), may_use_cache: true }
}

/// A registry's answer is filed under the block of the stream's facts, so a permission event retires it at once.
fn cache_key(question: &Question, facts: &StreamFacts) -> [u8; 32] {
    let of_stream = |kind: u8, stream: &StreamId, user: &[u8]| {
        keccak256(&[&[kind][..], &facts.block.to_be_bytes(), &keccak256(stream.as_str().as_bytes()), user].concat())
    };
    let of_contract =
        |kind: u8, contract: &Address, user: &Address| keccak256(&[&[kind][..], &contract.0, &user.0].concat());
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
