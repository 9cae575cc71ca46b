//! An owner's bans, pins and erasures.

use anyhow::{Context, ensure};
use futures::future::join_all;
use pombal_proto::{Address, StreamPart};
use serde_json::json;

use super::{artifacts::Held, handle::Channel};
use crate::{
    Message,
    clock::now_millis,
    format::artifact::{Artifact, Moderation},
    network::{Audience, Provider},
    timeline::Entry,
};

/// What one provider did about an erasure.
#[derive(Debug)]
pub struct Erasure {
    pub provider: Address,
    /// Why it may still have the message.
    pub failure: Option<String>,
}

impl Channel {
    /// Readers hide all that the account has written and will write. Nothing stops it from publishing.
    pub async fn set_banned(&self, account: Address, is_banned: bool) -> anyhow::Result<()> {
        ensure!(!is_banned || account != self.owner, "the owner cannot be banned");
        self.moderate(|moderation| moderation.set_banned(account, is_banned)).await
    }

    pub async fn pin(&self, message: &Message) -> anyhow::Result<()> {
        let Message { id, author, name, text, timestamp, .. } = message;
        let shown = json!({ "sender": author.to_string(), "senderName": name, "ensName": null, "text": text, "timestamp": timestamp });
        self.moderate(|moderation| moderation.set_pin(id, Some((now_millis(), shown)))).await
    }

    pub async fn unpin(&self, id: &str) -> anyhow::Result<()> {
        self.moderate(|moderation| moderation.set_pin(id, None)).await
    }

    /// Hides a message from all readers, and erases it and its edits at every provider. It is safe to repeat.
    pub async fn erase(&self, id: &str) -> anyhow::Result<Vec<Erasure>> {
        self.ensure_owner()?;
        let providers = self.client.network.providers_now(self.id()).await?;
        // After an earlier attempt, only some of them may still have it.
        let mut found = Err(anyhow::anyhow!("no provider stores {}", self.id()));
        for provider in &providers {
            if found.is_err() {
                found = self.search(id, Some(provider)).await;
            }
        }
        let timeline = found?;
        let message = timeline.message(id).context("the message has gone")?;
        self.moderate(|moderation| moderation.hide(id)).await?;

        let target = |entry: &Entry| (entry.place.0.cast_signed(), entry.place.1.into());
        let edits =
            timeline.changes(id).iter().filter(|change| change.is_override() && change.author == message.author);
        // The message goes last, since a second attempt has to find it.
        let purges = [
            (self.id().part(self.overrides_partition()), edits.map(target).collect()),
            (self.id().part(0), vec![target(message)]),
        ];
        let pieces =
            message.attachment.as_ref().map(|_| "the pieces of its image or file remain; only the app finds those");
        let outcomes = join_all(providers.iter().map(|provider| self.purge(provider, &purges))).await;
        let erasure = |(provider, outcome): (Provider, anyhow::Result<()>)| Erasure {
            provider: provider.address,
            failure: outcome.err().map(|failure| format!("{failure:#}")).or(pieces.map(str::to_owned)),
        };
        Ok(providers.into_iter().zip(outcomes).map(erasure).collect())
    }

    async fn purge(&self, provider: &Provider, purges: &[(StreamPart, Vec<(i64, i64)>)]) -> anyhow::Result<()> {
        for (part, targets) in purges {
            let results = provider.endpoints.rotation().await.purge(part, targets, self.client.key()).await?;
            ensure!(
                results.iter().all(|result| result == "deleted" || result == "not_found"),
                "it does not let the owner erase"
            );
        }
        Ok(())
    }

    async fn moderate(&self, change: impl FnOnce(&mut Moderation)) -> anyhow::Result<()> {
        self.ensure_owner()?;
        let current = self.current(Artifact::Moderation).await.context("nothing was changed")?;
        let mut moderation = Moderation::new(current.as_ref().map(|held| &held.value), &self.owner.to_string());
        change(&mut moderation);
        let next = Held { value: moderation.next_snapshot(now_millis()), is_secret: true };
        self.publish_artifact(Artifact::Moderation, next, Audience::AnyProvider).await
    }
}
