//! `pombal read` and `pombal purge`.

use std::{
    collections::BTreeSet,
    io::{self, IsTerminal, Read as _, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, anyhow, bail, ensure};
use clap::Args;
use futures::future::join_all;
use pombal_client::{self as client, BaseUrl, Rotation, http_client, providers};
use pombal_node::{
    certificates,
    config::{self, read_key},
};
use pombal_proto::{StreamId, StreamPart, limits::PARTITIONS_MAX};

use super::point::{Point, point};
use crate::terminal;

/// An answer for a terminal is held in memory, and a provider can send one of any size.
const TERMINAL_MIB_MAX: usize = 16;

#[derive(Args)]
struct Destination {
    /// The stream's id
    stream: StreamId,
    #[arg(long, short, default_value_t = 0, value_parser = clap::value_parser!(u32).range(..i64::from(PARTITIONS_MAX)))]
    partition: u32,
    /// Look the providers up on this network, with no settings file
    #[arg(long, value_parser = ["polygon", "amoy"])]
    network: Option<String>,
    /// Use these URLs of one provider instead of asking the chain
    #[arg(long = "url", value_name = "URL", conflicts_with = "network")]
    urls: Vec<String>,
    /// Also accept providers on this machine, and plain http there
    #[arg(long)]
    allow_loopback: bool,
    /// Also trust the certificates in this PEM file
    #[arg(long, value_name = "FILE")]
    ca_file: Option<PathBuf>,
}

#[derive(Args)]
pub struct Read {
    #[command(flatten)]
    destination: Destination,
    /// The newest N messages, or with --to the newest up to that point
    #[arg(long, value_name = "N", default_value_t = 10, conflicts_with = "from", value_parser = clap::value_parser!(u32).range(1..=10_000))]
    last: u32,
    /// Every message from this point on: a timestamp in milliseconds, and optionally a sequence number
    #[arg(long, value_name = "TS[:SEQ]", value_parser = point)]
    from: Option<Point>,
    /// No message after this point
    #[arg(long, value_name = "TS[:SEQ]", value_parser = point)]
    to: Option<Point>,
    #[arg(long, default_value = "object", value_parser = ["object", "raw", "metadata"])]
    format: String,
    /// The account that signs, if the stream is private
    #[arg(long, value_name = "FILE")]
    key_file: Option<PathBuf>,
}

#[derive(Args)]
pub struct Purge {
    #[command(flatten)]
    destination: Destination,
    /// The messages: each a timestamp in milliseconds, and a sequence number unless it is 0
    #[arg(required = true, value_name = "TS[:SEQ]", value_parser = point)]
    targets: Vec<Point>,
    /// The account that signs: the messages' author, or an admin of the stream
    #[arg(long, value_name = "FILE")]
    key_file: PathBuf,
}

fn with_cure(error: client::Error) -> anyhow::Error {
    match error {
        client::Error::NoUsableUrl => anyhow!("{error}; for a local provider, pass --allow-loopback"),
        client::Error::Private(_) => anyhow!("{error}; sign with --key-file"),
        client::Error::TemporaryFile(_) => anyhow!("{error}; check TMPDIR"),
        client::Error::Refused { .. } | client::Error::NoAnswer(_) => error.into(),
    }
}

fn text_for_terminal(body: impl io::Read) -> anyhow::Result<String> {
    let (bytes_max, mut bytes) = (TERMINAL_MIB_MAX << 20, Vec::new());
    body.take(bytes_max as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() <= bytes_max, "the answer is over {TERMINAL_MIB_MAX} MiB; send it to a file, or ask for less");
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

impl Destination {
    fn part(&self) -> StreamPart {
        self.stream.canonical().part(self.partition)
    }

    fn http(&self) -> anyhow::Result<reqwest::Client> {
        Ok(http_client(certificates::client(self.ca_file.as_deref().map(|file| ("--ca-file", file)))?)?)
    }

    /// Each provider's name, and those of its URLs that may be used.
    async fn providers(&self, settings: &Path) -> anyhow::Result<Vec<(String, Vec<BaseUrl>)>> {
        if !self.urls.is_empty() {
            return Ok(vec![("the provider at --url".into(), client::usable(&self.urls, self.allow_loopback))]);
        }
        let chain = config::Chain::load(settings, self.network.clone())
            .context("name a chain, with --network or --config, or give --url")?;
        let contracts = chain.contracts(client::NO_PROVIDER)?;
        let stream = self.part().stream;
        let listings =
            providers::of(&contracts, &stream).await.context("cannot read the chain; check chain.rpc_urls")?;
        let listings = listings.ok_or_else(|| anyhow!("there is no stream {:?} on this chain", stream.as_str()))?;
        ensure!(!listings.is_empty(), "no provider stores {:?}; its owner has to assign one", stream.as_str());
        Ok(listings.iter().map(|it| (it.provider.to_string(), client::usable(&it.urls, self.allow_loopback))).collect())
    }
}

impl Read {
    pub async fn run(self, settings: &Path) -> anyhow::Result<()> {
        let is_for_terminal = io::stdout().is_terminal();
        ensure!(!is_for_terminal || self.format != "raw", "--format raw is binary; send it to a file");
        let key = self.key_file.as_deref().map(|file| read_key(file, "--key-file")).transpose()?;
        let (kind, needs) = match (self.from, self.to) {
            (None, to) => ("last", to.map(|_| "lastBefore")),
            (Some(_), None) => ("from", None),
            (Some(_), Some(_)) => ("range", None),
        };
        let needs = needs.into_iter().chain((self.format == "metadata").then_some("metadata")).collect();
        let mut query = vec![("format".to_owned(), self.format.clone())];
        query.extend(self.from.is_none().then(|| ("count".to_owned(), self.last.to_string())));
        for (end, point) in [("from", self.from), ("to", self.to)] {
            query.extend(point.map(|point| (format!("{end}Timestamp"), point.timestamp.to_string())));
            query.extend(point.and_then(|point| Some((format!("{end}SequenceNumber"), point.sequence?.to_string()))));
        }

        let http = self.destination.http()?;
        let urls = self.destination.providers(settings).await?.into_iter().flat_map(|(_, urls)| urls).collect();
        let read = client::Read { part: self.destination.part(), kind, query, needs };
        let mut body = Rotation::new(urls, &http).read(&read, key.as_ref()).await.map_err(with_cure)?;
        if is_for_terminal {
            // A stranger's provider or message must not steer it.
            return terminal::say(text_for_terminal(body)?);
        }
        let out = &mut io::stdout().lock();
        io::copy(&mut body, out)?;
        if self.format != "raw" {
            writeln!(out)?;
        }
        Ok(out.flush()?)
    }
}

impl Purge {
    pub async fn run(self, settings: &Path) -> anyhow::Result<()> {
        let key = read_key(&self.key_file, "--key-file")?;
        let http = self.destination.http()?;
        let part = self.destination.part();
        let mut targets: Vec<_> =
            self.targets.iter().map(|it| (it.timestamp, it.sequence.unwrap_or(0).into())).collect();
        targets.sort_unstable();
        targets.dedup();
        let providers = self.destination.providers(settings).await?;
        let purge = async |(_, urls): &(String, Vec<BaseUrl>)| {
            Rotation::new(urls.clone(), &http).purge(&part, &targets, &key).await.map_err(with_cure)
        };
        let outcomes = join_all(providers.iter().map(purge)).await;

        // A closed pipe must not hide a failure from the exit code.
        let say = |line: String| drop(terminal::say(line));
        let mut erased = 0;
        let mut unmatched = BTreeSet::from_iter(&targets);
        for ((provider, _), outcome) in providers.iter().zip(outcomes) {
            match outcome {
                Ok(results) => {
                    let [deleted, not_found] =
                        ["deleted", "not_found"].map(|wanted| results.iter().filter(|it| *it == wanted).count());
                    let forbidden = results.len() - deleted - not_found;
                    erased += usize::from(forbidden == 0);
                    for (target, _) in targets.iter().zip(&results).filter(|(_, result)| *result != "not_found") {
                        unmatched.remove(target);
                    }
                    say(format!("{provider}: {deleted} deleted, {not_found} not found, {forbidden} forbidden"));
                }
                Err(cause) => say(format!("{provider}: {cause}")),
            }
        }
        let is_done = erased == providers.len();
        let is_in_vain = is_done && unmatched.len() == targets.len();
        if !is_in_vain {
            say(format!("erased on {erased} of {} providers", providers.len()));
        }
        ensure!(is_done, "the messages may remain at the other providers; it is safe to run this again");
        let Some(&&(timestamp, _)) = unmatched.first() else { return Ok(()) };
        let outcome = match is_in_vain {
            true => "nothing was erased".to_owned(),
            false => format!("{} of {} targets matched nothing", unmatched.len(), targets.len()),
        };
        let cause = Point { timestamp, sequence: None }.wrong_unit().unwrap_or_else(|| {
            "it may be in another --partition, have another sequence number, or be erased already".to_owned()
        });
        bail!("{outcome}: no provider has a message at {timestamp} in partition {}; {cause}", part.partition)
    }
}
