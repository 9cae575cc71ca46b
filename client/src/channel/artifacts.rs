//! Reading and publishing the moderation snapshot, the image and the challenge.

use anyhow::{Context, ensure};
use futures::future::join_all;
use serde_json::Value;

use super::handle::Channel;
use crate::{
    format::{
        artifact::{Artifact, Moderation, rank},
        json,
        pieces::{self, Kind, Limit},
    },
    network::{Audience, Endpoints, Proof, Provider, Row, Stream},
    timeline::Rules,
};

/// The highest of this many rows counts.
const MODERATION_ROWS: usize = 10;
/// For a snapshot of 64 chunks, of which those rows held only the end.
const MORE_MODERATION_ROWS: usize = 65;
const CHUNKS_WRITTEN_MAX: usize = 4;
/// A row may take 219 KiB on the wire, and encryption adds a third.
const OPEN_ROW_BYTES_MAX: usize = 218 << 10;
const PROTECTED_ROW_BYTES_MAX: usize = 163 << 10;

#[derive(Clone)]
pub struct Held {
    pub value: Value,
    /// Whether it is encrypted if the channel has a password. An image need not be.
    pub is_secret: bool,
}

/// What a provider has of an artifact.
#[derive(Clone)]
pub enum Found {
    Nothing,
    /// Rows that are not that artifact under our password.
    Unreadable,
    Held(Held),
}

impl Found {
    pub fn held(self) -> Option<Held> {
        if let Found::Held(held) = self { Some(held) } else { None }
    }
}

/// The copy that counts. It fails if there is none and some provider has not answered, since that one may have it.
pub fn newest(answers: &[anyhow::Result<Found>]) -> anyhow::Result<Option<Held>> {
    let held = answers.iter().flatten().cloned().filter_map(Found::held).max_by_key(|held| rank(&held.value));
    match (held, answers.iter().find_map(|answer| answer.as_ref().err())) {
        (None, Some(failure)) => anyhow::bail!("{failure:#}"),
        (held, _) => Ok(held),
    }
}

impl Channel {
    pub(super) fn admin(&self) -> anyhow::Result<&Stream> {
        self.admin.as_deref().with_context(|| format!("{} has no admin stream", self.id()))
    }

    async fn read_artifact(&self, endpoints: Endpoints, artifact: Artifact) -> anyhow::Result<Found> {
        self.password()?;
        let rows_max = 2 * (MODERATION_ROWS + MORE_MODERATION_ROWS);
        let mut reader = self.client.network.backwards(endpoints, self.admin()?, artifact as u32, rows_max);
        let count = if artifact == Artifact::Moderation { MODERATION_ROWS } else { 1 };
        let rows = reader.next(count, 0).await?.unwrap_or_default();
        let Some(first) = rows.first() else { return Ok(Found::Nothing) };

        let plain_image =
            first.json().filter(|_| artifact == Artifact::Image).and_then(|text| json::parse::<json::Object>(&text));
        let is_secret = plain_image.is_none();
        let text = |_: &Row, text| Some(text);
        let values = match (artifact, plain_image) {
            (_, Some(image)) => vec![image.into()],
            (Artifact::Moderation, _) => {
                let mut texts = self.decrypt(rows, text).await?;
                let join = |texts: &[String]| pieces::join(Kind::Admin, texts.iter().map(String::as_str));
                if !join(&texts).unfinished.is_empty() {
                    texts.extend(
                        self.decrypt(reader.next(MORE_MODERATION_ROWS, 0).await?.unwrap_or_default(), text).await?,
                    );
                }
                join(&texts).snapshots
            }
            _ => self.decrypt(rows, |_, text| json::parse(&text)).await?,
        };
        let owner = self.owner.to_string();
        let value = values.into_iter().filter(|value| artifact.is(value, &owner)).max_by_key(rank);
        Ok(value.map_or(Found::Unreadable, |value| Found::Held(Held { value, is_secret })))
    }

    /// Each provider's answer, in their order.
    pub(super) async fn ask_each(&self, providers: &[Provider], artifact: Artifact) -> Vec<anyhow::Result<Found>> {
        join_all(providers.iter().map(|provider| self.read_artifact(provider.endpoints.clone(), artifact))).await
    }

    /// Every provider, since one that is new may have nothing, and what is published next replaces what was read.
    pub(super) async fn ask_all(&self, artifact: Artifact) -> anyhow::Result<Vec<anyhow::Result<Found>>> {
        let providers = self.client.network.providers(&self.admin()?.id).await?;
        ensure!(!providers.is_empty(), "no provider stores the admin stream of {}; add one first", self.id());
        Ok(self.ask_each(&providers, artifact).await)
    }

    /// For a reader, who asks the other providers only if the first has no snapshot.
    pub(super) async fn rules(&self) -> anyhow::Result<Rules> {
        let (network, Some(admin)) = (&self.client.network, &self.admin) else { return Ok(Rules::default()) };
        let Some(endpoints) = network.endpoints(&admin.id).await? else { return Ok(Rules::default()) };
        let mut snapshot = self.read_artifact(endpoints, Artifact::Moderation).await?.held();
        if snapshot.is_none() && network.providers(&admin.id).await?.len() > 1 {
            snapshot = newest(&self.ask_all(Artifact::Moderation).await?).unwrap_or_default();
        }
        Ok(Rules::from(&Moderation::new(snapshot.as_ref().map(|held| &held.value), "")))
    }

    pub(super) async fn publish_artifact(
        &self,
        artifact: Artifact,
        held: Held,
        audience: Audience,
    ) -> anyhow::Result<()> {
        let mut texts = vec![held.value.to_string()];
        if artifact == Artifact::Moderation {
            let bytes = if self.is_protected() { PROTECTED_ROW_BYTES_MAX } else { OPEN_ROW_BYTES_MAX };
            texts =
                pieces::split(Kind::Admin, &texts[0], &pieces::new_run_id(), Limit { utf16_units: usize::MAX, bytes });
            let most = (CHUNKS_WRITTEN_MAX * bytes) >> 10;
            ensure!(
                texts.len() <= CHUNKS_WRITTEN_MAX + 1,
                "the bans and pins would take over {most} KiB; lift some first"
            );
        }
        let mut rows = Vec::new();
        for text in texts {
            rows.push((self.client.key().clone(), if held.is_secret { self.encrypt(text).await? } else { text }));
        }
        let part = self.admin()?.id.part(artifact as u32);
        let published = self.client.network.publish(&part, rows, audience, Proof::ReadBack(None)).await;
        published.map(drop).with_context(|| format!("cannot publish the channel's {}", artifact.name()))
    }
}
