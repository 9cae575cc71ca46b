//! Which providers store a channel, and for how long.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use futures::future::join_all;
use pombal_chain::Change;
use pombal_proto::Address;
use serde::Serialize;
use serde_json::json;

use super::{
    artifacts::{Found, newest},
    handle::Channel,
};
use crate::{
    Payer,
    clock::now_millis,
    format::{
        artifact::rank,
        json,
        streams::{Role, check_days},
    },
    network::{Audience, Provider, Stream},
};

#[derive(Clone, Debug, Serialize)]
pub struct Storage {
    /// By each stored stream's suffix. `None` leaves it to each provider.
    pub days: BTreeMap<&'static str, Option<f64>>,
    pub providers: Vec<ProviderReport>,
}

#[derive(Clone, Debug, Serialize)]
pub struct ProviderReport {
    pub address: String,
    /// Those that a browser can use.
    pub urls: Vec<String>,
    /// The suffixes of the streams that it is assigned.
    pub streams: Vec<&'static str>,
    /// What its `/capabilities` lists. A plain Streamr node has none.
    pub features: Vec<String>,
    /// Why it does not answer.
    pub failure: Option<String>,
}

/// A stream that should be stored, as the chain has it now.
struct Stored {
    role: Role,
    stream: Stream,
    providers: Vec<Provider>,
}

impl Stored {
    fn has(&self, provider: Address) -> bool {
        self.providers.iter().any(|it| it.address == provider)
    }
}

fn admin_providers(streams: &[Stored]) -> Vec<Provider> {
    streams.iter().find(|it| it.role == Role::Admin).map(|it| it.providers.clone()).unwrap_or_default()
}

async fn report(provider: Provider, streams: &[Stored]) -> ProviderReport {
    let features = provider.endpoints.rotation().await.features().await;
    ProviderReport {
        address: provider.address.to_string(),
        urls: provider.endpoints.urls.iter().map(|url| url.as_str().to_owned()).collect(),
        streams: streams.iter().filter(|it| it.has(provider.address)).map(|it| it.role.suffix()).collect(),
        failure: features.as_ref().err().map(ToString::to_string),
        features: features.unwrap_or_default(),
    }
}

impl Channel {
    async fn stored_streams(&self) -> anyhow::Result<Vec<Stored>> {
        let (network, mut streams) = (&self.client.network, Vec::new());
        for role in Role::ALL.into_iter().filter(|&role| role != Role::Ephemeral) {
            if let Some(stream) = network.stream(&role.beside(self.id())).await? {
                streams.push(Stored { role, providers: network.providers_now(&stream.id).await?, stream });
            }
        }
        Ok(streams)
    }

    /// Anyone may look.
    pub async fn storage(&self) -> anyhow::Result<Storage> {
        let streams = self.stored_streams().await?;
        let providers: BTreeMap<_, _> =
            streams.iter().flat_map(|it| &it.providers).map(|it| (it.address, it.clone())).collect();
        let reports: Vec<_> = providers.into_values().map(|provider| report(provider, &streams)).collect();
        Ok(Storage {
            days: streams.iter().map(|it| (it.role.suffix(), it.stream.metadata.storage_days())).collect(),
            providers: join_all(reports).await,
        })
    }

    /// Assigns the provider, and then sees that it has the artifacts. A contract-backed channel's are left to the app.
    pub async fn add_provider(&self, address: Address, payer: &dyn Payer) -> anyhow::Result<()> {
        self.ensure_owner()?;
        let network = &self.client.network;
        let (provider, streams) = (network.choose_provider(Some(address)).await?, self.stored_streams().await?);
        // Before the change: afterwards a read may reach the newcomer, and find nothing.
        let mut artifacts = Vec::new();
        if !self.is_gated() {
            self.password()?;
            for artifact in self.artifacts() {
                let held = newest(&self.ask_each(&admin_providers(&streams), artifact).await);
                artifacts.extend(held.context("nothing was changed")?.map(|held| (artifact, held)));
            }
        }
        let lacking = streams.iter().filter(|it| !it.has(address));
        let changes = lacking.map(|it| Change::AddProvider { stream: it.stream.id.clone(), provider: address });
        network.change(self.client.key(), changes.collect(), payer).await?;
        let earlier = admin_providers(&streams);
        for Stored { stream, mut providers, .. } in streams {
            providers.retain(|known| known.address != address);
            network.note_providers(&stream.id, [providers, vec![provider.clone()]].concat());
        }
        for (artifact, held) in artifacts {
            // The transactions took a while, in which it may have changed.
            let mut answers = self.ask_each(&earlier, artifact).await;
            answers.push(Ok(Found::Held(held.clone())));
            let held = newest(&answers)?.unwrap_or(held);
            let copied = self.publish_artifact(artifact, held.renewed(), Audience::Each(vec![provider.clone()])).await;
            copied.with_context(|| format!("{address} is assigned, but run this again"))?;
        }
        Ok(())
    }

    /// It refuses unless every provider that remains has the artifacts. Messages that only this one has are lost.
    pub async fn remove_provider(&self, address: Address, payer: &dyn Payer) -> anyhow::Result<()> {
        self.ensure_owner()?;
        self.password().context("the remaining providers could be left without what members need")?;
        let streams = self.stored_streams().await?;
        ensure!(streams.iter().any(|it| it.has(address)), "{address} does not store {}", self.id());
        let providers = admin_providers(&streams);
        if providers.iter().any(|provider| provider.address != address) {
            self.hand_over(&providers, address).await.context("nothing was changed")?;
        }
        let storing = streams.iter().filter(|it| it.has(address));
        let changes = storing.map(|it| Change::RemoveProvider { stream: it.stream.id.clone(), provider: address });
        self.client.network.change(self.client.key(), changes.collect(), payer).await?;
        for Stored { stream, mut providers, .. } in streams {
            providers.retain(|known| known.address != address);
            self.client.network.note_providers(&stream.id, providers);
        }
        Ok(())
    }

    /// Brings every other provider up to the newest copy of each artifact.
    async fn hand_over(&self, providers: &[Provider], leaving: Address) -> anyhow::Result<()> {
        let remaining: Vec<_> = providers.iter().filter(|provider| provider.address != leaving).cloned().collect();
        for artifact in self.artifacts() {
            let mut answers = Vec::new();
            let mut ranks = Vec::new();
            for (provider, answer) in providers.iter().zip(self.ask_each(providers, artifact).await) {
                if provider.address == leaving {
                    // That it is dead is the usual reason to remove it.
                    answers.push(Ok(answer.unwrap_or(Found::Nothing)));
                } else {
                    let found =
                        answer.with_context(|| format!("{}, which would remain, does not answer", provider.address))?;
                    ranks.push(found.clone().held().map(|held| rank(&held.value)));
                    answers.push(Ok(found));
                }
            }
            if let Some(held) = newest(&answers)?.filter(|held| ranks.iter().any(|&it| it != Some(rank(&held.value)))) {
                self.publish_artifact(artifact, held.renewed(), Audience::Each(remaining.clone())).await?;
            }
        }
        Ok(())
    }

    /// Providers drop what is older soon after. So the artifacts are renewed first, if the new limit is a shorter one.
    pub async fn set_days(&self, days: u32, payer: &dyn Payer) -> anyhow::Result<()> {
        self.ensure_owner()?;
        check_days(days)?;
        let (network, streams) = (&self.client.network, self.stored_streams().await?);
        let mut changes = Vec::new();
        for Stored { stream, .. } in streams.iter().filter(|it| it.stream.metadata.storage_days() != Some(days.into()))
        {
            let mut metadata = stream.metadata.clone();
            metadata.outer.insert("storageDays".into(), days.into());
            changes.push(Change::SetMetadata { stream: stream.id.clone(), metadata: metadata.encode() });
        }
        let approved = network.seek_approval(self.owner, changes, payer).await?;
        if f64::from(days) < self.artifact_days() && !self.is_gated() && !admin_providers(&streams).is_empty() {
            for renewal in self.renew(true).await? {
                renewal.outcome.context("nothing was changed")?;
            }
        }
        network.carry_out(self.client.key(), approved).await?;
        let mut fields = json::object(Some(
            &json!({ "storageDays": days, "adminStorageDays": days, "interactionsStorageDays": days }),
        ));
        fields.extend(self.is_gated().then(|| ("keysStorageDays".into(), days.into())));
        self.client.device().update(|data| data.synced.state.edit(self.id(), fields, now_millis())).await
    }
}
