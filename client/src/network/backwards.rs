//! Reads a partition from its newest row towards its oldest, within a budget.

use std::collections::HashSet;

use anyhow::Context;
use pombal_proto::{SigningKey, StreamPart, keccak256};

use super::{
    providers::Endpoints,
    rows::{Row, Verifier},
};
use crate::{
    answer::Line,
    window::{Newest, Window},
};

const PAGE_ROWS_MAX: usize = 1000;
/// Rows of one millisecond beyond this many cannot be asked for, and are passed over.
const CROWD_MAX: usize = 10_000;
/// A page costs at least this many rows of the budget, so that a provider cannot make it last by sending one at a time.
const PAGE_COST_MIN: usize = 10;
const BYTES_MAX: usize = 128 << 20;

pub struct Backwards {
    endpoints: Endpoints,
    verifier: Verifier,
    part: StreamPart,
    key: Option<SigningKey>,
    /// Fetched and not yet given out, oldest first.
    unread: Vec<Line>,
    /// Every row later than this has been fetched.
    to: Option<i64>,
    /// The hashes of the rows at `to` that have been.
    fetched_at_to: HashSet<[u8; 32]>,
    has_fetched_all: bool,
    rows_left: usize,
    bytes_left: usize,
}

impl Backwards {
    /// It looks at no more than `rows_max` rows, valid or not.
    pub fn new(endpoints: Endpoints, verifier: Verifier, part: StreamPart, rows_max: usize) -> Backwards {
        Backwards {
            endpoints,
            verifier,
            part,
            key: None,
            unread: Vec::new(),
            to: None,
            fetched_at_to: HashSet::new(),
            has_fetched_all: false,
            rows_left: rows_max,
            bytes_left: BYTES_MAX,
        }
    }

    /// Only for the account's own inbox. A provider that asked for a signature anywhere else would learn who reads.
    pub fn signed_by(self, key: &SigningKey) -> Backwards {
        Backwards { key: Some(key.clone()), ..self }
    }

    pub fn before(self, timestamp: Option<u64>) -> Backwards {
        let to = timestamp.map(|it| i64::try_from(it).unwrap_or(i64::MAX) - 1);
        Backwards { to, has_fetched_all: timestamp == Some(0), ..self }
    }

    /// Every row with a later timestamp than this has been given out. `None` once all have.
    pub fn reached(&self) -> Option<u64> {
        let fetched = (!self.has_fetched_all).then_some(self.to.unwrap_or(i64::MAX));
        self.unread.last().map(|line| line.place.0).or(fetched).map(|timestamp| timestamp.max(0).cast_unsigned())
    }

    /// Whether the budget has run out before the rows.
    pub fn is_spent(&self) -> bool {
        self.reached().is_some() && (self.rows_left == 0 || self.bytes_left == 0)
    }

    /// Up to `count` more rows that are not older than `since`, newest first. It may be none although more follow.
    /// `None` if there is no other, or the budget is spent.
    pub async fn next(&mut self, count: usize, since: u64) -> anyhow::Result<Option<Vec<Row>>> {
        if self.is_spent() || self.reached().is_none_or(|reached| reached < since) {
            return Ok(None);
        }
        if self.unread.is_empty() {
            self.fetch(count.clamp(1, PAGE_ROWS_MAX)).await?;
        }
        let is_wanted = |line: &&Line| line.place.0.cast_unsigned() >= since;
        let taken = self.unread.iter().rev().take(count.min(self.rows_left)).take_while(is_wanted).count();
        let lines: Vec<Line> = self.unread.drain(self.unread.len() - taken..).rev().collect();
        self.rows_left -= taken;
        self.bytes_left = self.bytes_left.saturating_sub(lines.iter().map(|line| line.message.len()).sum());
        Ok(Some(self.verifier.check(self.part.partition, lines).await?))
    }

    async fn fetch(&mut self, count: usize) -> anyhow::Result<()> {
        let count = CROWD_MAX.min(count + self.fetched_at_to.len());
        let window = Window { part: self.part.clone(), from: 0, to: self.to, count };
        let answer = self.endpoints.rotation().await.newest(&window, self.key.as_ref()).await;
        let Newest { mut lines, may_have_older } = answer.with_context(|| format!("cannot read {}", self.part))?;
        lines.retain(|line| Some(line.place.0) != self.to || !self.fetched_at_to.contains(&keccak256(&line.message)));
        self.rows_left = self.rows_left.saturating_sub(PAGE_COST_MIN.saturating_sub(lines.len()));

        let to = lines.first().map(|oldest| oldest.place.0).or(self.to.map(|to| to - 1));
        if to != self.to {
            self.fetched_at_to.clear();
        }
        let at_to = lines.iter().take_while(|line| Some(line.place.0) == to);
        self.fetched_at_to.extend(at_to.map(|line| keccak256(&line.message)));
        self.has_fetched_all = !may_have_older || to.is_none_or(|to| to < 0);
        (self.to, self.unread) = (to, lines);
        Ok(())
    }
}
