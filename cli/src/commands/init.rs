//! `pombal init`. It touches no network, and writes over nothing.

use std::{
    fs::{self, File},
    io::Write,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, anyhow, ensure};
use clap::Args;
use pombal_client::BaseUrl;
use pombal_client::format::proof::new_key;
use pombal_node::{config::Config, text::read_text};
use pombal_proto::SigningKey;
use serde_json::Value as Json;
use toml::{Table, Value};

use crate::terminal::{ask, is_attended, remark, say};

const WHY_A_SUBGRAPH: &str =
    "If this key has registered before, its streams are found through Streamr's subgraph: most RPCs lack old logs.";

#[derive(Args)]
pub struct Init {
    /// The URL that reaches this member alone
    #[arg(long)]
    url: Option<BaseUrl>,
    #[arg(long, default_value = "polygon", value_parser = ["polygon", "amoy", "custom"])]
    network: String,
    /// Get the certificate from Let's Encrypt, under this contact address. That accepts its terms of service
    #[arg(long, value_name = "ADDRESS", group = "tls")]
    acme_email: Option<String>,
    /// Use this certificate chain
    #[arg(long, value_name = "FILE", group = "tls", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's private key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Speak plain HTTP, to a proxy that holds the certificate
    #[arg(long, group = "tls")]
    behind_proxy: bool,
    /// [default: the URL's port on every address; behind a proxy, 127.0.0.1:8080]
    #[arg(long, value_name = "IP:PORT")]
    listen: Option<String>,
    /// For a cluster: this member's address, as the others dial it
    #[arg(long, value_name = "HOST:PORT", requires = "peers")]
    advertise: Option<String>,
    /// For a cluster: every member's address
    #[arg(long, value_name = "HOST:PORT", value_delimiter = ',', requires = "advertise")]
    peers: Vec<String>,
    /// Take over a provider's key, from a key file or a Streamr node's JSON settings
    #[arg(long, value_name = "FILE")]
    key_from: Option<PathBuf>,
    /// The Streamr subgraph, which lists an existing provider's streams [default: the one in --key-from]
    #[arg(long, value_name = "URL")]
    graph_url: Option<String>,
    /// Keep a continuous backup and cold files in this bucket, like s3://name/prefix
    #[arg(long, value_name = "URL")]
    bucket: Option<String>,
    /// For an S3 service other than Amazon's
    #[arg(long, value_name = "URL", requires = "bucket")]
    bucket_endpoint: Option<String>,
    /// Any other setting
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
}

impl Init {
    pub fn run(mut self, file: &Path) -> anyhow::Result<()> {
        ensure!(!file.exists(), "{file:?} exists already; edit it, or name another with --config FILE");
        let url = match self.url.clone() {
            Some(url) => url,
            None => self.interview()?,
        };
        let (given, old_graph_url) = self.key_from.as_deref().map(read_foreign_key).transpose()?.unzip();
        self.graph_url = self.graph_url.take().or(old_graph_url.flatten());
        let has_graph_url =
            self.graph_url.is_some() || self.set.iter().any(|it| it.trim().starts_with("chain.graph_url"));
        // Only the chain could say whether a key has registered. One that is taken over most likely has.
        if given.is_some() && !has_graph_url && is_attended() {
            remark(WHY_A_SUBGRAPH);
            self.graph_url = Some(ask("The subgraph's URL (or nothing):")?).filter(|answer| !answer.is_empty());
        }
        let text = format!("# docs/settings.md explains every key.\n\n{}", self.settings(&url)?);
        let config = Config::preview(file, &text)?;
        let key_file = &config.key_file;
        let is_taken_over = given.is_some();

        let (key, deed) = if key_file.symlink_metadata().is_ok() {
            let kept = config.read_key()?;
            let is_same = given.is_none_or(|given| given.address() == kept.address());
            ensure!(is_same, "{key_file:?} holds another key, which is never overwritten; move it away first");
            (kept, "Kept")
        } else {
            let key = given.unwrap_or_else(new_key);
            create(key_file, &format!("{}\n", hex::encode(key.secret_bytes())))?;
            (key, "Wrote")
        };
        // As private as the key file, since RPC URLs often hold an API key.
        create(file, &text)?;

        say(format!(
            "{deed} {key_file:?}, the key of provider {}. Keep a copy: it is the provider's identity.",
            key.address()
        ))?;
        say(format!("Wrote {file:?}."))?;
        if is_taken_over && config.chain.as_ref().is_some_and(|chain| chain.settings.graph_url.is_none()) {
            say(format!("{WHY_A_SUBGRAPH} Add its URL to {file:?} as chain.graph_url; see docs/chain.md."))?;
        }
        if config.bucket.is_some() {
            say(
                "Put the bucket's credentials in the environment, and try them with `pombal doctor`; see docs/bucket.md.",
            )?;
        }
        if config.cluster.is_some() {
            say("On each other member, run `pombal init` with --key-from and a copy of this key.")?;
        }
        say(match is_taken_over {
            // Registering replaces the URLs that its clients use now.
            true => {
                "Next: run `pombal serve`. Run `pombal register` only once these members hold the provider's history; see docs/migrating.md."
            }
            false => {
                "Next: send the provider a little of the chain's coin, then run `pombal register` and `pombal serve`."
            }
        })
    }

    /// Fills in what the flags have not.
    fn interview(&mut self) -> anyhow::Result<BaseUrl> {
        ensure!(is_attended(), "there is no terminal to ask on; pass --url, and see `pombal init --help`");
        let url: BaseUrl = loop {
            match ask("The URL of this member, like https://store.example.org:")?.parse() {
                Ok(url) => break url,
                Err(cause) => remark(format!("That will not do: {cause}.")),
            }
        };
        let optional = |question| anyhow::Ok(Some(ask(question)?).filter(|answer| !answer.is_empty()));
        if url.is_https() && !self.has_tls_choice() {
            self.acme_email =
                optional("An e-mail address, to get a certificate from Let's Encrypt on its terms (or nothing):")?;
            if self.acme_email.is_none() {
                self.tls_cert = optional("The certificate's file (or nothing, behind a proxy):")?.map(Into::into);
                self.behind_proxy = self.tls_cert.is_none();
                self.tls_key = self.tls_cert.as_ref().map(|_| ask("Its key's file:").map(Into::into)).transpose()?;
            }
        }
        if self.key_from.is_none() {
            self.key_from =
                optional("A file with an existing provider's key (or nothing, for a new provider):")?.map(Into::into);
        }
        if self.bucket.is_none() {
            self.bucket = optional("A bucket for backups and old files, like s3://name/prefix (or nothing):")?;
            if self.bucket.as_ref().is_some_and(|url| url.starts_with("s3:")) {
                self.bucket_endpoint = optional("Its service's URL (or nothing, for Amazon's):")?;
            }
        }
        Ok(url)
    }

    fn has_tls_choice(&self) -> bool {
        self.acme_email.is_some() || self.tls_cert.is_some() || self.behind_proxy
    }

    fn settings(&self, url: &BaseUrl) -> anyhow::Result<Table> {
        ensure!(
            !url.is_https() || self.has_tls_choice(),
            "an https URL needs a certificate; pass --acme-email, --tls-cert with --tls-key, or --behind-proxy"
        );
        let default_listen = if self.behind_proxy { "127.0.0.1:8080".into() } else { format!("[::]:{}", url.port()) };
        let mut pairs: Vec<(&str, Value)> = vec![
            ("data_dir", "data".into()),
            ("provider.key_file", "provider.key".into()),
            ("api.listen", self.listen.clone().unwrap_or(default_listen).into()),
            ("api.public_url", url.as_str().into()),
            ("chain.network", self.network.as_str().into()),
        ];
        pairs.extend(self.graph_url.as_deref().map(|url| ("chain.graph_url", url.into())));
        pairs.extend(self.bucket.as_deref().map(|url| ("bucket.url", url.into())));
        pairs.extend(self.bucket_endpoint.as_deref().map(|url| ("bucket.endpoint", url.into())));
        pairs.extend(self.acme_email.as_deref().map(|email| ("api.acme_email", email.into())));
        for (key, path) in [("api.tls_cert", &self.tls_cert), ("api.tls_key", &self.tls_key)] {
            // In the file, a relative path would start at the file.
            let path = path.as_ref().map(std::path::absolute).transpose()?;
            pairs.extend(path.map(|path| (key, path.to_string_lossy().as_ref().into())));
        }
        if let Some(advertise) = &self.advertise {
            let listen = format!("[::]:{}", advertise.rsplit_once(':').map_or("7400", |(_, port)| port));
            pairs.extend([("cluster.listen", listen.into()), ("cluster.advertise", advertise.as_str().into())]);
            pairs.push(("cluster.peers", self.peers.clone().into()));
        }
        for setting in &self.set {
            let (key, text) = setting.split_once('=').ok_or_else(|| anyhow!("--set {setting:?} is not KEY=VALUE"))?;
            let structured = text.parse().ok().filter(|value| matches!(value, Value::Array(_) | Value::String(_)));
            pairs.push((key.trim(), structured.unwrap_or_else(|| text.into())));
        }

        let mut table = Table::new();
        for (key, value) in pairs {
            let (section, key) = match key.split_once('.') {
                Some((section, key)) => (table.entry(section).or_insert(Table::new().into()).as_table_mut(), key),
                None => (Some(&mut table), key),
            };
            section.ok_or_else(|| anyhow!("there is no setting {key:?} in that section"))?.insert(key.into(), value);
        }
        Ok(table)
    }
}

/// With the subgraph's URL, if the file is a Streamr node's settings and has one.
fn read_foreign_key(file: &Path) -> anyhow::Result<(SigningKey, Option<String>)> {
    let text = read_text(file).with_context(|| format!("cannot read --key-from {file:?}"))?;
    let settings = serde_json::from_str::<Json>(&text).unwrap_or_default();
    let key = pombal_node::config::parse_key(settings["client"]["auth"]["privateKey"].as_str().unwrap_or(&text))
        .map_err(|_| {
            anyhow!("{file:?} holds no key; it needs 64 hex digits, alone or as client.auth.privateKey in JSON")
        })?;
    let graph_url = settings["client"]["contracts"]["theGraphUrl"].as_str().filter(|url| !url.trim().is_empty());
    Ok((key, graph_url.map(str::to_owned)))
}

fn create(path: &Path, text: &str) -> anyhow::Result<()> {
    let write = || {
        path.parent().map(fs::create_dir_all).transpose()?;
        let mut file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
        file.write_all(text.as_bytes())?;
        file.sync_all()
    };
    write().with_context(|| format!("cannot write {path:?}"))
}
