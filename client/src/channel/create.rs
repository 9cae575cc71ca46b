//! Creating a channel: its four streams, its record and, if it has a password, its challenge.

use anyhow::ensure;
use pombal_proto::Address;
use serde_json::json;

use super::{artifacts::Held, handle::Channel};
use crate::{
    Client, Payer,
    clock::now_millis,
    device::UnfinishedChannel,
    format::{
        artifact::{self, Artifact},
        json,
        streams::{self, DEFAULT_DAYS, Layout, Wanted, check_days},
    },
    network::{Audience, Stream},
};

const NAME_CHARACTERS_MAX: usize = 100;

pub struct NewChannel {
    pub name: String,
    pub password: Option<String>,
    /// Only the owner writes. Anyone may react.
    pub is_read_only: bool,
    /// Its name goes on the chain, where the app's Explore finds it.
    pub is_listed: bool,
    /// `None` for the network's default.
    pub provider: Option<Address>,
    pub days: u32,
}

impl Default for NewChannel {
    fn default() -> NewChannel {
        NewChannel {
            name: "Channel".into(),
            password: None,
            is_read_only: false,
            is_listed: false,
            provider: None,
            days: DEFAULT_DAYS,
        }
    }
}

impl Client {
    /// After a failure, the same call goes on with the same channel, and sends only the transactions that are missing.
    pub async fn create_channel(&self, new: NewChannel, payer: &dyn Payer) -> anyhow::Result<Channel> {
        let NewChannel { name, password, is_read_only, is_listed, provider, days } = new;
        ensure!(
            (1..=NAME_CHARACTERS_MAX).contains(&name.trim().chars().count()),
            "a name has 1 to {NAME_CHARACTERS_MAX} characters"
        );
        ensure!(password.as_deref() != Some(""), "the channel's password is empty");
        check_days(days)?;
        let layout =
            Layout { name: name.trim().into(), is_protected: password.is_some(), is_read_only, is_listed, days };
        let (network, device) = (&self.network, self.device());
        let provider = network.choose_provider(provider).await?;
        let earlier = device.read().await?.unfinished.into_iter().find(|channel| channel.layout == layout);
        let unfinished =
            earlier.unwrap_or(UnfinishedChannel { path: rand::random(), created_at: now_millis(), layout });
        let UnfinishedChannel { path, created_at, layout } = unfinished.clone();

        let wanted = streams::of_channel(self.address(), path, &layout, created_at);
        let approved =
            network.seek_approval(self.address(), network.plan(&wanted, Some(provider.address)).await?, payer).await?;
        device
            .update(|data| {
                data.unfinished.retain(|channel| channel.path != path);
                data.unfinished.push(unfinished);
            })
            .await?;
        network.carry_out(self.key(), approved).await?;

        // From what was sent, since the next RPC may not have seen it yet.
        for Wanted { stream, .. } in wanted.iter().filter(|stream| stream.is_stored) {
            network.note_providers(stream, vec![provider.clone()]);
        }
        let [conversation, _, admin, interactions] =
            wanted.map(|Wanted { stream, metadata, public, .. }| Stream { id: stream, metadata, public }.into());
        let (admin, interactions, password) = (Some(admin), Some(interactions), password.map(Into::into));
        let channel =
            Channel { client: self.clone(), owner: self.address(), conversation, admin, interactions, password };
        if channel.is_protected() {
            let challenge = Held { value: artifact::challenge(now_millis()), is_secret: true };
            channel.publish_artifact(Artifact::Challenge, challenge, Audience::AnyProvider).await?;
        }

        let mut record = channel.record(Some(layout.name));
        record.extend(json::object(Some(&json!({
            "exposure": if is_listed { "visible" } else { "hidden" },
            "storageEnabled": true,
            "storageDays": days,
            "adminStorageDays": days,
            "interactionsStorageDays": days,
        }))));
        device
            .update(|data| {
                data.unfinished.retain(|channel| channel.path != path);
                data.synced.state.join(channel.id(), record, now_millis());
            })
            .await?;
        Ok(channel)
    }

    /// The channels that were begun on this device and not finished.
    pub async fn unfinished_channels(&self) -> anyhow::Result<Vec<Layout>> {
        Ok(self.device().read().await?.unfinished.into_iter().map(|channel| channel.layout).collect())
    }
}
