//! An account on a network.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use pombal_proto::{Address, SigningKey, StreamId};

use crate::{Device, Settings, format::proof::new_key, network::Network};

/// One account's channels, DMs and sync. Clones share it.
#[derive(Clone)]
pub struct Client {
    device: Device,
    pub(crate) network: Arc<Network>,
    /// One for each channel, never saved.
    pseudonyms: Arc<Mutex<HashMap<StreamId, SigningKey>>>,
}

impl Client {
    /// It dials nothing yet.
    pub fn new(device: Device, settings: Settings) -> anyhow::Result<Client> {
        Ok(Client { device, network: Arc::new(Network::new(settings)?), pseudonyms: Arc::default() })
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    pub fn address(&self) -> Address {
        self.device.address()
    }

    pub(crate) fn key(&self) -> &SigningKey {
        self.device.key()
    }

    pub(crate) fn pseudonym(&self, channel: &StreamId) -> SigningKey {
        self.pseudonyms.lock().entry(channel.clone()).or_insert_with(new_key).clone()
    }

    /// What the account calls itself in its messages.
    pub(crate) async fn name(&self) -> anyhow::Result<Option<String>> {
        Ok(self.device.read().await?.synced.state.username().map(str::to_owned))
    }

    /// Sends what is queued, and leaves the overlay. Call it before the program ends.
    pub async fn close(&self) {
        self.network.close().await;
    }
}
