//! `pombal channel renew`.

use std::time::{Duration, SystemTime};

use anyhow::{Context, ensure};
use clap::Args;
use pombal_client::{Client, Kind, Outcome, Renewal};
use serde_json::json;

use super::channel_id::ChannelId;
use super::session::{Session, note_sync, open_channel};
use crate::terminal::remark;

/// The shortest retention is a day, which leaves nearly five hours between being due and expiring.
const CHECK_INTERVAL: Duration = Duration::from_secs(3600);
const RETRY_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Args)]
pub struct Renew {
    /// [default: every channel that the account owns]
    #[arg(value_name = "ID")]
    ids: Vec<ChannelId>,
    /// Keep running, and look again every hour
    #[arg(long)]
    watch: bool,
    /// Renew them even if they are not due
    #[arg(long, conflicts_with = "watch")]
    force: bool,
}

/// By the wall clock, which goes on while the machine is suspended. A clock that is set back ends it too.
async fn pause(time: Duration) {
    let start = SystemTime::now();
    while start.elapsed().is_ok_and(|elapsed| elapsed < time) {
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

impl Renew {
    pub async fn run(self, session: &Session, client: &Client) -> anyhow::Result<()> {
        note_sync(client.sync_at_start().await);
        // A service that could never do anything should say so at once.
        ensure!(
            !self.channels(client).await?.is_empty(),
            "this account owns no channel that can be renewed here; name one"
        );
        for id in &self.ids {
            ensure!(id.0.owner() == client.address().to_string(), "{} is not this account's channel", id.0);
        }
        loop {
            let started = SystemTime::now();
            let mut failures = 0;
            for id in self.channels(client).await? {
                if let Err(failure) = self.renew(session, client, &id).await {
                    remark(format!("error: {}: {failure:#}", id.0));
                    failures += 1;
                }
            }
            if !self.watch {
                ensure!(failures == 0, "{failures} of the channels could not be renewed");
                return Ok(());
            }
            let interval = if failures == 0 { CHECK_INTERVAL } else { RETRY_INTERVAL };
            pause(interval.saturating_sub(started.elapsed().unwrap_or(interval)).max(Duration::from_secs(1))).await;
            note_sync(client.sync_after_change().await);
        }
    }

    async fn channels(&self, client: &Client) -> anyhow::Result<Vec<ChannelId>> {
        let mut ids = self.ids.clone();
        for channel in client.device().channels().await?.into_iter().filter(|it| it.owned && self.ids.is_empty()) {
            match channel.kind {
                Kind::Gated => {
                    remark(format!("warning: {} is contract-backed, and only the app can renew it", channel.id))
                }
                Kind::Open | Kind::Protected => ids.extend(channel.id.parse().ok().map(ChannelId)),
            }
        }
        Ok(ids)
    }

    async fn renew(&self, session: &Session, client: &Client, id: &ChannelId) -> anyhow::Result<()> {
        let mut result = Ok(());
        for Renewal { artifact, outcome } in open_channel(client, id).await?.renew(self.force).await? {
            let (id, artifact) = (id.0.as_str(), artifact.name());
            let (outcome, words) = match outcome.with_context(|| artifact) {
                Ok(Outcome::Renewed) => (Outcome::Renewed, "renewed"),
                Ok(_) if self.watch => continue,
                Ok(Outcome::NotDue) => (Outcome::NotDue, "not due"),
                Ok(Outcome::Absent) => (Outcome::Absent, "there is none"),
                Err(failure) => {
                    result = Err(failure);
                    continue;
                }
            };
            // A closed pipe must not stop the work.
            let _ = session.print(
                format!("{id} {artifact}: {words}"),
                &json!({ "id": id, "artifact": artifact, "outcome": outcome }),
            );
        }
        result
    }
}
