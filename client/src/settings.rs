//! Which network a client is on.

use std::{num::NonZeroU32, path::Path, sync::Arc, time::Duration};

use anyhow::Context;
use pombal_chain::{Contracts, WritableRegistry};
use pombal_overlay::EntryPoint;
use pombal_proto::Address;
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, pem::PemObject},
};

use crate::{
    clock::now_millis,
    dev::{self, FileRegistry},
    networks::{self, CALLS_PER_SECOND, MAX_HEAD_AGE_SECONDS},
    tls,
};

/// The registries are always read as some provider sees them. A client is none.
pub const NO_PROVIDER: Address = Address([0; 20]);

#[derive(Clone)]
pub struct Settings {
    pub registry: Arc<dyn WritableRegistry>,
    pub entry_points: Vec<EntryPoint>,
    /// For providers and for peers.
    pub tls: ClientConfig,
    /// Whether providers on this machine are used too, and over plain HTTP.
    pub allow_loopback: bool,
    /// It stores new channels and inboxes unless another is named.
    pub default_provider: Option<Address>,
}

fn entry_point(node_id: &str, url: &str) -> anyhow::Result<EntryPoint> {
    Ok(EntryPoint { node_id: node_id.parse()?, endpoint: url.parse()? })
}

impl Settings {
    /// `polygon`, `amoy`, or `dev` for a `pombal dev` that was started in the working folder. It needs a Tokio runtime.
    pub fn named(name: &str) -> anyhow::Result<Settings> {
        if name == "dev" {
            return Settings::dev(dev::FOLDER.as_ref());
        }
        let network =
            networks::named(name).with_context(|| format!("there is no network {name:?}; use polygon, amoy or dev"))?;
        let chain = pombal_chain::Settings {
            chain_id: network.chain_id,
            stream_registry: network.stream_registry.parse()?,
            storage_registry: network.storage_registry.parse()?,
            node_registry: network.node_registry.parse()?,
            rpc_urls: network.rpc_urls.iter().map(|url| url.parse()).collect::<Result<_, _>>()?,
            graph_url: None,
            from_block: network.from_block,
            max_head_age: Some(Duration::from_secs(MAX_HEAD_AGE_SECONDS)),
            calls_per_second: NonZeroU32::new(CALLS_PER_SECOND),
        };
        let entry_points =
            network.entry_points.iter().map(|(id, url)| entry_point(id, url)).collect::<Result<_, _>>()?;
        Settings::on_chain(chain, entry_points, tls::config(tls::system_roots())?)
    }

    /// Any deployment of Streamr's contracts. It needs a Tokio runtime.
    pub fn on_chain(
        chain: pombal_chain::Settings,
        entry_points: Vec<EntryPoint>,
        tls: ClientConfig,
    ) -> anyhow::Result<Settings> {
        let public = networks::PUBLIC.iter().find(|network| network.chain_id == chain.chain_id);
        Ok(Settings {
            default_provider: public.and_then(|network| network.default_provider).map(str::parse).transpose()?,
            registry: Arc::new(Contracts::new(chain, NO_PROVIDER, tls.clone(), now_millis)?),
            entry_points,
            tls,
            allow_loopback: false,
        })
    }

    /// The network of the `pombal dev` that keeps its files in this folder.
    pub fn dev(folder: &Path) -> anyhow::Result<Settings> {
        let registry = FileRegistry::new(folder, NO_PROVIDER);
        let missing = || format!("there is no development network in {folder:?}; start one with `pombal dev`");
        let contents = registry.load().with_context(missing)?;
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_file(folder.join(dev::CA_FILE)).with_context(missing)?)?;
        Ok(Settings {
            registry: Arc::new(registry),
            entry_points: vec![entry_point(&contents.entry_point_id, &contents.entry_point_url)?],
            tls: tls::config(roots)?,
            allow_loopback: true,
            default_provider: Some(contents.provider.parse()?),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Nothing is dialled until a question is asked.
    #[tokio::test]
    async fn every_public_network_is_well_formed() {
        let has_default = |name| Settings::named(name).unwrap().default_provider.is_some();
        assert_eq!(networks::PUBLIC.map(|network| has_default(network.name)), [true, false]);
    }
}
