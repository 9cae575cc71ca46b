//! Fetches from the chain what `policy` needs to judge a publisher, a reader or a purge.
//!
//! A message waits for its answers for as long as that takes, since a busy RPC is no reason to skip a check. A client's
//! request waits a few seconds, and is then told that we do not know.

mod cache;

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use pombal_chain::{At, Gate, Question, Registry};
use pombal_cluster::Scope;
use pombal_proto::{Address, Message, StreamId, archive::StreamFacts, signature::Signed};
use tokio::time::timeout;

pub use self::cache::REFUSAL_LIFETIME;
use self::cache::{AnswerCache, Inquiry, Purpose};
use crate::{
    agreed::AgreedSettings,
    clock,
    policy::{
        self, ChainAnswer, erase, in_force,
        ingest::{self, Verdict},
        model::gate_of,
        read::Access,
    },
    streams::Streams,
};

pub const CLIENT_TIMEOUT: Duration = Duration::from_secs(5);

pub struct AccessChecker {
    cache: Arc<AnswerCache>,
    streams: Streams,
}

/// Who claims to have published a message, and where: all of it that the chain is asked about.
#[derive(Clone)]
pub struct Authorship {
    pub stream: StreamId,
    pub publisher: Bytes,
    pub signature: Bytes,
    pub signed: Signed,
}

impl Authorship {
    /// It keeps the message's bytes alive.
    pub fn of(message: &Message, signed: &Signed) -> Authorship {
        Authorship {
            stream: message.part.stream.clone(),
            publisher: message.publisher.clone(),
            signature: message.signature.clone(),
            signed: signed.clone(),
        }
    }

    fn may_publish(&self) -> Question {
        Question::Publish { stream: self.stream.clone(), user: self.publisher.clone() }
    }

    fn contract_accepts(&self) -> Option<Question> {
        Some(Question::Signature { check: self.signed.contract_check?, signature: self.signature.clone() })
    }
}

impl AccessChecker {
    /// Without `settings`, no answer about a reader is kept.
    pub fn new(registry: Arc<dyn Registry>, streams: Streams, settings: Option<AgreedSettings>) -> AccessChecker {
        AccessChecker { cache: Arc::new(AnswerCache::new(registry, streams.clone(), settings)), streams }
    }

    /// Whether the public may publish there, or the chain has let this publisher do so before.
    pub fn is_known_publisher(&self, stream: &StreamId, publisher: &Bytes) -> bool {
        let is_open = |facts: StreamFacts| in_force(facts.public_publish_until, clock::now_seconds());
        self.streams.facts(stream.as_str()).is_some_and(is_open)
            || self.cache.is_known(stream, &Question::Publish { stream: stream.clone(), user: publisher.clone() })
    }

    /// The same, and if the publisher is a contract, whether that has accepted the signer before.
    pub fn is_known_author(&self, author: &Authorship) -> bool {
        self.is_known_publisher(&author.stream, &author.publisher)
            && author.contract_accepts().is_none_or(|question| self.cache.is_known(&author.stream, &question))
    }

    pub async fn judge_arrival(&self, author: &Authorship) -> Verdict {
        let facts = self.streams.facts(author.stream.as_str()).unwrap_or_default();
        self.judge(present(&author.stream, &facts, Purpose::Message), &facts, author).await
    }

    /// The same, but its questions wait behind those of live messages and readers.
    pub async fn judge_fetched(&self, author: &Authorship) -> Verdict {
        let facts = self.streams.facts(author.stream.as_str()).unwrap_or_default();
        self.judge(present(&author.stream, &facts, Purpose::Backfill), &facts, author).await
    }

    /// As the chain stood at `at`, with permissions running out by the row's time of arrival.
    pub async fn judge_stored(&self, author: &Authorship, at: At, stored_at: u64) -> Verdict {
        let facts = self.streams.facts(author.stream.as_str()).unwrap_or_default();
        let inquiry =
            Inquiry { at, now_seconds: stored_at / 1000, ..present(&author.stream, &facts, Purpose::Recheck) };
        self.judge(inquiry, &facts, author).await
    }

    /// Each question is asked only if those before it passed, so we run no contract that the owner has not let in.
    async fn judge(&self, inquiry: Inquiry, facts: &StreamFacts, author: &Authorship) -> Verdict {
        let yes = ChainAnswer::Yes;
        let mut answers = ingest::Answers { may_publish: yes, contract_accepts: yes, may_speak: yes };
        // The public's permission first, so that a throwaway key costs no call. After an outage the facts may be old.
        if inquiry.purpose == Purpose::Recheck || !in_force(facts.public_publish_until, inquiry.now_seconds) {
            answers.may_publish = self.ask(&inquiry, author.may_publish()).await;
        }
        if let Some(question) = author.contract_accepts()
            && ingest::judge(answers) == Verdict::Store
        {
            // Anyone can make the high-s twin of a member's signature. Its refusal must not silence the member, nor the
            // member's acceptance admit it.
            let may_use_cache = author.signed.contract_check.is_some_and(|check| check.canonical);
            answers.contract_accepts = self.ask(&Inquiry { may_use_cache, ..inquiry.clone() }, question).await;
        }
        if let Some(address) = ingest::reserving_gate(author.stream.as_str(), facts)
            && ingest::judge(answers) == Verdict::Store
        {
            answers.may_speak = match (self.cache.gate(&inquiry, address).await, author.signed.signer) {
                (Err(_), _) => ChainAnswer::Unreachable,
                (Ok(Some(gate)), Some(signer)) if ingest::reserves_for_staff(&gate) => {
                    self.is_staff(&inquiry, address, &gate, signer).await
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
        let inquiry = present(stream, facts, Purpose::Request);
        timeout(CLIENT_TIMEOUT, self.ask(&inquiry, question)).await.unwrap_or(ChainAnswer::Unreachable)
    }

    /// `None` if it cannot be established. An erasure is for good, so it rests on no cached right.
    pub async fn may_erase(&self, stream: &StreamId, facts: &StreamFacts, user: Address) -> Option<Scope> {
        let inquiry = &Inquiry { may_use_cache: false, ..present(stream, facts, Purpose::Request) };
        let in_gate = async {
            let Some(address) = gate_of(facts) else { return (ChainAnswer::No, (!facts.link_missing).into()) };
            match self.cache.gate(inquiry, address).await {
                Ok(Some(gate)) => (self.is_staff(inquiry, address, &gate, user).await, (!gate.sealed).into()),
                Ok(None) => (ChainAnswer::No, ChainAnswer::No),
                Err(_) => (ChainAnswer::Unreachable, ChainAnswer::Unreachable),
            }
        };
        let both =
            async { tokio::join!(self.ask(inquiry, Question::Delete { stream: stream.clone(), user }), in_gate) };
        let (holds_delete, (is_staff, signers_are_authors)) = timeout(2 * CLIENT_TIMEOUT, both).await.ok()?;
        erase::scope(user, &erase::EraseRights { holds_delete, is_staff, signers_are_authors })
    }

    async fn is_staff(&self, inquiry: &Inquiry, address: Address, gate: &Gate, user: Address) -> ChainAnswer {
        let mut moderator = ChainAnswer::No;
        let mut banned = ChainAnswer::Unreachable;
        if user != gate.owner {
            moderator = self.ask(inquiry, Question::Moderator { gate: address, user }).await;
        }
        if moderator == ChainAnswer::Yes {
            banned = self.ask(inquiry, Question::Banned { gate: address, user }).await;
        }
        policy::is_staff(user == gate.owner, moderator, banned)
    }

    async fn ask(&self, inquiry: &Inquiry, question: Question) -> ChainAnswer {
        let answer = self.cache.ask(inquiry, question).await;
        answer.map_or(ChainAnswer::Unreachable, |until| in_force(until, inquiry.now_seconds).into())
    }
}

fn present(stream: &StreamId, facts: &StreamFacts, purpose: Purpose) -> Inquiry {
    Inquiry {
        stream: stream.clone(),
        facts_block: facts.block,
        purpose,
        at: At::Latest,
        now_seconds: clock::now_seconds(),
        may_use_cache: true,
    }
}
