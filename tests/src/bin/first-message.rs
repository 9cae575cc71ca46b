//! The least that a program does to publish one message with `pombal-client`, for the benchmark. It is the twin of
//! `testbed/first-message.js`, and runs in a user's folder.

use std::{env, fs};

use anyhow::Context;
use pombal_client::{Client, Device, Settings, tls};
use pombal_overlay::EntryPoint;
use rustls::pki_types::{CertificateDer, pem::PemObject};
use toml::Value;

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn settings() -> anyhow::Result<Settings> {
    let file: toml::Table = fs::read_to_string("pombal.toml")?.parse()?;
    let (chain, entry_point) = (&file["chain"], &file["overlay"]["entry_points"][0]);
    let chain = pombal_chain::Settings {
        chain_id: chain["chain_id"].as_integer().context("no chain id")?.try_into()?,
        stream_registry: text(&chain["stream_registry"]).parse()?,
        storage_registry: text(&chain["storage_registry"]).parse()?,
        node_registry: text(&chain["node_registry"]).parse()?,
        rpc_urls: vec![text(&chain["rpc_urls"][0]).parse()?],
        graph_url: None,
        from_block: 0,
        max_head_age: None,
        calls_per_second: None,
    };
    let entry_point =
        EntryPoint { node_id: text(&entry_point["node_id"]).parse()?, endpoint: text(&entry_point["url"]).parse()? };
    let mut roots = tls::system_roots();
    roots.add(CertificateDer::from_pem_file(text(&file["overlay"]["ca_file"]))?)?;
    Ok(Settings { allow_loopback: true, ..Settings::on_chain(chain, vec![entry_point], tls::config(roots)?)? })
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let client = Client::new(Device::open("home".as_ref(), &env::var("POMBAL_PASSWORD")?).await?, settings()?)?;
    client.channel(&env::args().nth(1).context("name a channel")?.parse()?).await?.send("hello").await?;
    client.close().await;
    Ok(())
}
