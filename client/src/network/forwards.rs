//! Reads all of a partition, oldest first, from the provider that has most of it.

use std::{
    collections::{BTreeSet, HashMap},
    time::Duration,
};

use anyhow::{Context, bail};
use futures::future::join_all;
use pombal_proto::{Address, StreamPart, keccak256, limits::TIMESTAMP_MAX};

use super::{
    providers::Provider,
    rows::{Row, Verifier},
};
use crate::{
    answer::Place,
    history::{Failure, Limits, Page, Pager, Source, Wanted},
};

const LIMITS: Limits = Limits { bytes: 16 << 20, silence: Duration::from_secs(30), time: Duration::from_secs(120) };
const ATTEMPTS_MAX: u32 = 6;
const RETRY_PAUSE: Duration = Duration::from_secs(1);

pub struct Forwards {
    /// One for each URL that answers. The first is in use.
    pagers: Vec<Pager>,
    verifier: Verifier,
    part: StreamPart,
    next: Option<Place>,
    /// The rows that have been given out and may come again, since pages overlap.
    given: HashMap<[u8; 32], Place>,
}

/// Those of the provider's URLs that answer, and how many rows it claims.
async fn survey(provider: &Provider, part: &StreamPart) -> (u64, Vec<Pager>) {
    let open = async |url: &crate::BaseUrl| {
        let source = Source { url: url.clone(), http: provider.endpoints.http.clone(), key: None, limits: LIMITS };
        let (capabilities, summary) = (source.capabilities().await.ok()?, source.summary(part).await.ok()?);
        Some((summary.map_or(0, |summary| summary.total_messages), Pager::new(source, capabilities)))
    };
    let (counts, pagers): (Vec<_>, _) =
        join_all(provider.endpoints.urls.iter().map(open)).await.into_iter().flatten().unzip();
    (counts.into_iter().max().unwrap_or(0), pagers)
}

impl Forwards {
    /// Providers that do not answer are added to `silent`, and those that are in it are not asked.
    pub async fn open(
        providers: &[Provider],
        verifier: Verifier,
        part: StreamPart,
        silent: &mut BTreeSet<Address>,
    ) -> anyhow::Result<Forwards> {
        let asked: Vec<_> = providers.iter().filter(|provider| !silent.contains(&provider.address)).collect();
        let surveys = join_all(asked.iter().map(|provider| survey(provider, &part))).await;
        silent
            .extend(asked.iter().zip(&surveys).filter(|(_, (_, pagers))| pagers.is_empty()).map(|(it, _)| it.address));
        let fullest = surveys.into_iter().filter(|(_, pagers)| !pagers.is_empty()).max_by_key(|(count, _)| *count);
        let (_, pagers) = fullest.with_context(|| format!("no provider of {} answers", part.stream))?;
        Ok(Forwards { pagers, verifier, part, next: Some((0, 0)), given: HashMap::new() })
    }

    /// The next rows, which may be none. `None` at the end.
    pub async fn next(&mut self) -> anyhow::Result<Option<Vec<Row>>> {
        let Some(from) = self.next else { return Ok(None) };
        let Page { mut rows, next, .. } = self.page(from).await?;
        rows.retain(|line| self.given.insert(keccak256(&line.message), line.place).is_none());
        self.given.retain(|_, place| next.is_some_and(|next| *place >= next));
        self.next = next;
        Ok(Some(self.verifier.check(self.part.partition, rows).await?))
    }

    async fn page(&mut self, from: Place) -> anyhow::Result<Page> {
        let mut failures = 0;
        loop {
            let pager = &self.pagers[0];
            match pager.page(&self.part, (from, TIMESTAMP_MAX), Wanted::StampedMessages, failures > 2).await {
                Ok(page) => return Ok(page),
                Err(Failure::Transient(_)) if failures + 1 < ATTEMPTS_MAX => failures += 1,
                Err(failure) => bail!("cannot read {} from {}: {failure}", self.part, pager.source.url.as_str()),
            }
            self.pagers.rotate_left(1);
            tokio::time::sleep(RETRY_PAUSE * failures).await;
        }
    }
}
