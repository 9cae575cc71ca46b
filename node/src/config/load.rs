//! Where the settings come from: a file, overridden by the environment.

use std::path::Path;

use anyhow::anyhow;

use super::{
    sections,
    source::Source,
    types::{Chain, Config, real},
};
use crate::{certificates, text::read_text};

const NETWORK_VARIABLE: &str = "POMBAL_CHAIN__NETWORK";

impl Config {
    /// The file, overridden by the process's environment.
    pub fn load(file: &Path) -> anyhow::Result<Config> {
        Config::load_with(file, environment())
    }

    pub fn load_with(file: &Path, environment: impl Iterator<Item = (String, String)>) -> anyhow::Result<Config> {
        Config::from_source(Source::new(file, &read_settings(file)?, environment)?)
    }

    /// What [`Config::load`] would give if `file` held `text`.
    pub fn preview(file: &Path, text: &str) -> anyhow::Result<Config> {
        Config::from_source(Source::new(file, text, environment())?)
    }
}

impl Chain {
    /// The `[chain]` section alone, for a client.
    pub fn load(file: &Path, network: Option<String>) -> anyhow::Result<Chain> {
        real(sections::chain(&mut client_source(file, network)?)?)
    }
}

/// A client's network, from `[chain]` and `[overlay]`. `None` if it is that of `pombal dev`. It needs a Tokio runtime.
pub fn client_settings(file: &Path, network: Option<String>) -> anyhow::Result<Option<pombal_client::Settings>> {
    let mut source = client_source(file, network)?;
    let Some(chain) = sections::chain(&mut source)? else { return Ok(None) };
    let ca_file = source.path("overlay.ca_file")?;
    let tls = certificates::client(ca_file.as_deref().map(|file| ("overlay.ca_file", file)))?;
    pombal_client::Settings::on_chain(chain.settings, sections::entry_points(&source)?, tls).map(Some)
}

/// With `network`, or one named by the environment, no file is needed.
fn client_source(file: &Path, network: Option<String>) -> anyhow::Result<Source> {
    let is_in_environment = !file.exists() && environment().any(|(name, _)| name == NETWORK_VARIABLE);
    let text = if network.is_some() || is_in_environment { String::new() } else { read_settings(file)? };
    let named = network.map(|network| (NETWORK_VARIABLE.to_owned(), network));
    Source::new(file, &text, environment().chain(named))
}

fn environment() -> impl Iterator<Item = (String, String)> {
    let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
    std::env::vars_os().map(move |(name, value)| (text(name), text(value)))
}

fn read_settings(file: &Path) -> anyhow::Result<String> {
    read_text(file)
        .map_err(|error| anyhow!("cannot read the settings file {file:?}: {error}; name one with --config FILE"))
}
