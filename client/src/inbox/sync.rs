//! Pulling and pushing the account's state, as snapshots that it seals to itself.

use std::time::Duration;

use anyhow::{Context, ensure};
use futures::future::join_all;
use serde::Serialize;

use super::rows::{NO_INBOX, NOT_STORED};
use crate::{
    Client, Mode,
    clock::now_millis,
    format::pieces::{self, Kind, Limit},
    network::{Audience, Proof, Provider, Stream},
    state::{Snapshot, State},
};

const PARTITION: u32 = 1;
/// As the app reads.
const ROWS_AT_ONCE: usize = 60;
/// Anyone can write here, so the reading goes on past junk, as far as this.
const ROWS_MAX: usize = 6_000;
/// The app's own limit, and one that keeps a sealed row under 220 KiB.
const LIMIT: Limit = Limit { utf16_units: 153_600, bytes: 163 << 10 };
/// A snapshot is pushed again after this many days, or after half of the inbox's retention.
const REPUSH_DAYS: f64 = 7.0;
const DAY_MILLIS: f64 = 86_400_000.0;
const INTERVAL: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct SyncReport {
    /// The snapshots that were new here.
    pub merged: usize,
    pub pushed: bool,
    /// No snapshot was found among as many rows as may be read, so there may be one behind the junk.
    pub cut_short: bool,
}

impl Client {
    /// Pulls, merges, and pushes if other devices may lack something. It does not push if the pull fails.
    pub async fn sync(&self) -> anyhow::Result<SyncReport> {
        self.sync_with(&self.own_inbox().await?.context(NO_INBOX)?).await
    }

    /// What a program does when it starts. `None` if the mode says not to, or the account has no inbox.
    pub async fn sync_at_start(&self) -> anyhow::Result<Option<SyncReport>> {
        self.sync_in(&[Mode::Automatic]).await
    }

    /// The same, for after a channel was joined or left, a DM sent or a peer blocked.
    pub async fn sync_after_change(&self) -> anyhow::Result<Option<SyncReport>> {
        self.sync_in(&[Mode::Automatic, Mode::NotOnStart]).await
    }

    /// Syncs every minute unless the mode is manual, and never returns. Run it beside a program's own work.
    pub async fn keep_synced(&self, on_failure: impl Fn(anyhow::Error)) -> std::convert::Infallible {
        loop {
            tokio::time::sleep(INTERVAL).await;
            self.sync_after_change().await.map_or_else(&on_failure, drop);
        }
    }

    /// What the account calls itself in its messages.
    pub async fn set_name(&self, name: Option<&str>) -> anyhow::Result<()> {
        self.change_whole_slice(|state| state.set_username(name, now_millis())).await
    }

    /// Such a slice replaces every other device's. So it is pulled first, in any mode, or their changes would be lost.
    pub(super) async fn change_whole_slice(&self, change: impl FnOnce(&mut State)) -> anyhow::Result<()> {
        if let Some(inbox) = self.own_inbox().await? {
            let report = self
                .pull(&inbox)
                .await
                .context("nothing was changed, since other devices' changes could not be read")?;
            ensure!(
                !report.cut_short,
                "nothing was changed, since junk hides other devices' changes; sync each of them first"
            );
        }
        self.device().update(|data| change(&mut data.synced.state)).await
    }

    async fn sync_in(&self, modes: &[Mode]) -> anyhow::Result<Option<SyncReport>> {
        if modes.contains(&self.device().read().await?.synced.mode)
            && let Some(inbox) = self.own_inbox().await?
        {
            return self.sync_with(&inbox).await.map(Some);
        }
        Ok(None)
    }

    async fn sync_with(&self, inbox: &Stream) -> anyhow::Result<SyncReport> {
        let report = self.pull(inbox).await?;
        let days = inbox.metadata.storage_days().map_or(REPUSH_DAYS, |days| REPUSH_DAYS.min(days.max(1.0) / 2.0));
        // Behind junk, our last snapshot is as good as gone.
        let too_old = if report.cut_short { u64::MAX } else { now_millis().saturating_sub((days * DAY_MILLIS) as u64) };
        let begun =
            self.device().update(|data| data.synced.needs_push(too_old).then(|| data.synced.begin_push(now_millis())));
        let Some(snapshot) = begun.await? else { return Ok(report) };

        let texts = pieces::split(Kind::Sync, &snapshot.to_json().to_string(), &pieces::new_run_id(), LIMIT);
        let rows = texts.iter().map(|text| self.seal(&self.key().public_key(), text)).collect::<anyhow::Result<_>>()?;
        self.network
            .publish(&inbox.id.part(PARTITION), rows, Audience::AnyProvider, Proof::ReadBack(Some(self.key())))
            .await?;
        self.device().update(|data| data.synced.confirm_push(&snapshot)).await?;
        Ok(SyncReport { pushed: true, ..report })
    }

    /// From every provider that answers, since one that is new has none of the snapshots.
    async fn pull(&self, inbox: &Stream) -> anyhow::Result<SyncReport> {
        self.network.endpoints(&inbox.id).await?.context(NOT_STORED)?;
        let providers = self.network.providers(&inbox.id).await?;
        let (mut snapshots, mut is_spent, mut failure) = (Vec::new(), false, None);
        for answer in join_all(providers.iter().map(|provider| self.read_snapshots(provider, inbox))).await {
            match answer {
                Ok(Some(found)) => snapshots.extend(found),
                Ok(None) => is_spent = true,
                Err(cause) => failure = Some(cause),
            }
        }
        if let Some(failure) = failure.filter(|_| snapshots.is_empty()) {
            return Err(failure);
        }
        let cut_short = snapshots.is_empty() && is_spent;
        let merged = self.device().update(|data| data.synced.pull(snapshots).len()).await?;
        Ok(SyncReport { merged, pushed: false, cut_short })
    }

    /// `None` if there was only junk, as far as may be read.
    async fn read_snapshots(&self, provider: &Provider, inbox: &Stream) -> anyhow::Result<Option<Vec<Snapshot>>> {
        let mut reader = self.read_inbox(provider.endpoints.clone(), inbox, PARTITION, ROWS_MAX);
        let (mut texts, mut snapshots) = (Vec::new(), Vec::new());
        let mut has_waited_for_chunks = false;
        while let Some(rows) = reader.next(ROWS_AT_ONCE, 0).await? {
            // That a row opens proves nothing, since anyone can seal one to us.
            let own = self.unseal(rows).await?.into_iter().filter(|(opened, _)| opened.sender == self.address());
            texts.extend(own.map(|(opened, _)| opened.text));
            let joined = pieces::join(Kind::Sync, texts.iter().map(String::as_str));
            snapshots = joined.snapshots.iter().filter_map(Snapshot::from_json).collect();
            if !snapshots.is_empty()
                && (joined.unfinished.is_empty() || std::mem::replace(&mut has_waited_for_chunks, true))
            {
                break;
            }
        }
        Ok(Some(snapshots).filter(|snapshots| !snapshots.is_empty() || !reader.is_spent()))
    }
}
