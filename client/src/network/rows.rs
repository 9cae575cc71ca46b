//! Checking rows. Neither a provider nor a neighbour is trusted to have done it.

use std::{borrow::Cow, collections::HashMap, sync::Arc};

use anyhow::Context;
use bytes::Bytes;
use pombal_chain::{At, Priority, Public, Question, WritableRegistry};
use pombal_proto::{
    Address, Message, StreamId, StreamPart,
    archive::ContentKind,
    signature::{self, ContractCheck},
};
use tokio::task::spawn_blocking;

use crate::{answer::Line, clock::now_millis, format::streams::Metadata};

/// Rows from made-up publishers cost a call each. Past this many, only the owner is still asked about.
const QUESTIONS_MAX: usize = 64;

/// A stream, as the chain has it.
#[derive(Clone)]
pub struct Stream {
    pub id: StreamId,
    pub metadata: Metadata,
    pub public: Public,
}

/// A message of the partition that was asked for, signed by someone who may publish there.
#[derive(Clone)]
pub struct Row {
    pub message: Message,
    pub publisher: Address,
    /// When the provider says that it got the message.
    pub stored_at: Option<u64>,
}

impl Row {
    /// `None` unless the content is JSON that Streamr has not encrypted.
    pub fn json(&self) -> Option<Cow<'_, str>> {
        Some(self.message.content().filter(|content| content.kind() == ContentKind::Json)?.text())
    }
}

pub struct Verifier {
    registry: Arc<dyn WritableRegistry>,
    stream: StreamId,
    may_anyone_publish: bool,
    may_publish: HashMap<Address, bool>,
    questions: usize,
}

fn check_signature(part: &StreamPart, bytes: Bytes, stored_at: Option<i64>) -> Option<(Row, Option<ContractCheck>)> {
    let message = Message::parse(bytes).ok().filter(|message| message.part == *part)?;
    let publisher = Address::try_from(&message.publisher[..]).ok()?;
    let signed = signature::verify(&message).ok()?;
    let stored_at = stored_at.and_then(|time| u64::try_from(time).ok()).filter(|&time| time > 0);
    Some((Row { message, publisher, stored_at }, signed.contract_check))
}

impl Verifier {
    pub fn new(registry: Arc<dyn WritableRegistry>, stream: &Stream) -> Verifier {
        let (stream, may_anyone_publish) = (stream.id.clone(), stream.public.may_publish);
        Verifier { registry, stream, may_anyone_publish, may_publish: HashMap::new(), questions: 0 }
    }

    /// Those that pass, in the same order. It fails only if the chain cannot be asked.
    pub async fn check(&mut self, partition: u32, lines: Vec<Line>) -> anyhow::Result<Vec<Row>> {
        let part = self.stream.part(partition);
        let check = move |line: Line| check_signature(&part, line.message, line.stored_at);
        let signed: Vec<_> = spawn_blocking(move || lines.into_iter().filter_map(check).collect()).await?;
        let mut rows = Vec::new();
        for (row, contract_check) in signed {
            let signature = row.message.signature.clone();
            let is_signed = match contract_check {
                Some(check) => {
                    self.questions < QUESTIONS_MAX && self.ask(Question::Signature { check, signature }).await?
                }
                None => true,
            };
            if is_signed && self.may_publish(row.publisher).await? {
                rows.push(row);
            }
        }
        Ok(rows)
    }

    async fn may_publish(&mut self, publisher: Address) -> anyhow::Result<bool> {
        if let Some(verdict) = self.may_anyone_publish.then_some(true).or(self.may_publish.get(&publisher).copied()) {
            return Ok(verdict);
        }
        if self.questions >= QUESTIONS_MAX && publisher.to_string() != self.stream.owner() {
            return Ok(false);
        }
        let verdict =
            self.ask(Question::Publish { stream: self.stream.clone(), user: publisher.0.to_vec().into() }).await?;
        self.may_publish.insert(publisher, verdict);
        Ok(verdict)
    }

    async fn ask(&mut self, question: Question) -> anyhow::Result<bool> {
        self.questions += 1;
        let until = self.registry.ask(&question, At::Latest, &Priority::Known.about(&self.stream)).await;
        Ok(until.context("cannot ask the chain who may publish")? > now_millis() / 1000)
    }
}
