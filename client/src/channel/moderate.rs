//! An owner's bans, pins and erasures.

use anyhow::{Context, bail, ensure};
use futures::future::join_all;
use pombal_proto::Address;
use serde_json::json;

use super::{
    artifacts::{Found, Held, newest},
    handle::Channel,
    search::{Matches, Until},
};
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
        let search = |provider| self.search(id, Until::End, Some(provider));
        let searches = join_all(providers.iter().map(search)).await;
        if searches.iter().flatten().all(|matches| !matches.entries.iter().any(Entry::is_message)) {
            searches.into_iter().collect::<anyhow::Result<Vec<_>>>()?;
            bail!("there is no message {id:?} in the recent history of {}", self.id());
        }
        let hidden = self.moderate(|moderation| moderation.hide(id)).await;

        let mut erasures = Vec::new();
        for (provider, matches) in providers.iter().zip(searches) {
            let failure = async { self.purge(provider, matches?).await }.await.err();
            erasures
                .push(Erasure { provider: provider.address, failure: failure.map(|failure| format!("{failure:#}")) });
        }
        hidden.context("the message is not hidden, and is erased only at the providers that answer")?;
        Ok(erasures)
    }

    /// Copies under the same id go too, since readers cannot tell which one was meant.
    async fn purge(&self, provider: &Provider, Matches { entries, lacks_changes }: Matches) -> anyhow::Result<()> {
        let messages: Vec<_> = entries.iter().filter(|entry| entry.is_message()).collect();
        let is_edit =
            |entry: &&Entry| entry.is_override() && messages.iter().any(|message| message.author == entry.author);
        // The message goes last, since a second attempt has to find it.
        for (partition, rows) in
            [(self.overrides_partition(), entries.iter().filter(is_edit).collect()), (0, messages.clone())]
        {
            let targets: Vec<_> = rows.iter().map(|row| (row.place.0.cast_signed(), row.place.1.into())).collect();
            let results = provider
                .endpoints
                .rotation()
                .await
                .purge(&self.id().part(partition), &targets, self.client.key())
                .await?;
            ensure!(results.iter().all(|it| it == "deleted" || it == "not_found"), "it does not let the owner erase");
        }
        ensure!(!lacks_changes, "the message is erased, but there were too many edits to look through for its own");
        ensure!(
            messages.iter().all(|it| it.attachment.is_none()),
            "the pieces of its image or file remain; only the app finds those"
        );
        Ok(())
    }

    async fn moderate(&self, change: impl FnOnce(&mut Moderation)) -> anyhow::Result<()> {
        self.ensure_owner()?;
        let answers = self.ask_all(Artifact::Moderation).await?;
        // The provider that is silent may have the newest snapshot, whose bans the next one would lift.
        if let Some(Err(failure)) = answers.iter().find(|answer| answer.is_err()) {
            bail!(
                "the bans and pins are unchanged; try again, or remove the provider that does not answer: {failure:#}"
            );
        }
        let current = newest(&answers)?;
        let is_unreadable = current.is_none() && answers.iter().any(|answer| matches!(answer, Ok(Found::Unreadable)));
        ensure!(
            !is_unreadable,
            "the bans and pins are unchanged, since their snapshot cannot be read; open the channel in the app"
        );
        let mut moderation = Moderation::new(current.as_ref().map(|held| &held.value), &self.owner.to_string());
        change(&mut moderation);
        let next = Held { value: moderation.next_snapshot(now_millis()), is_secret: true };
        self.publish_artifact(Artifact::Moderation, next, Audience::AnyProvider).await
    }
}
