//! The settings file and the environment, merged. Every value remembers where it came from, for error messages.

use std::{
    fmt::Display,
    path::{Path, PathBuf},
    str::FromStr,
};

use anyhow::{anyhow, ensure};
use figment::{
    Figment, Metadata, Profile, Provider,
    providers::Serialized,
    value::{Dict, Map},
};
use toml::{Table, Value};

use crate::text::is_blank;

/// Every key, with an example that error messages show.
pub const KEYS: &[(&str, &str)] = &[
    ("data_dir", r#""data""#),
    ("provider.key_file", r#""provider.key""#),
    ("api.listen", r#""[::]:443""#),
    ("api.public_url", r#""https://a.example.org""#),
    ("api.shared_url", r#""https://store.example.org""#),
    ("api.tls_cert", r#""cert.pem""#),
    ("api.tls_key", r#""key.pem""#),
    ("api.signed_reads", "true"),
    ("api.serve_stale", "false"),
    ("api.acme_email", r#""ops@example.org""#),
    ("api.acme_directory", r#""https://acme-v02.api.letsencrypt.org/directory""#),
    ("cluster.listen", r#""[::]:7400""#),
    ("cluster.advertise", r#""a.internal:7400""#),
    ("cluster.peers", r#"["a.internal:7400", "b.internal:7400", "c.internal:7400"]"#),
    ("cluster.secret_file", r#""cluster.secret""#),
    ("admin.listen", r#""127.0.0.1:7401""#),
    ("chain.network", r#""polygon", "amoy" or "custom""#),
    ("chain.chain_id", "31337"),
    ("chain.stream_registry", r#""0x" and 40 hex digits"#),
    ("chain.storage_registry", r#""0x" and 40 hex digits"#),
    ("chain.node_registry", r#""0x" and 40 hex digits"#),
    ("chain.rpc_urls", r#"["http://127.0.0.1:8545"]"#),
    ("chain.graph_url", r#""https://gateway.thegraph.com/api/<key>/subgraphs/id/<id>""#),
    ("chain.poll_interval", r#""3s""#),
    ("chain.calls_per_second", "15"),
    ("chain.from_block", "0"),
    ("chain.max_head_age", r#""60s""#),
    ("chain.access_ttl", r#""5s""#),
    ("bucket.url", r#""s3://name/prefix""#),
    ("bucket.endpoint", r#""https://s3.example.org""#),
    ("bucket.cold_after", r#""1d" or "never""#),
    ("bucket.move_from", r#""s3://name/prefix""#),
    ("bucket.move_from_endpoint", r#""https://s3.example.org""#),
    ("overlay.entry_points", r#"[{ node_id = "<40 hex digits>", url = "ws://127.0.0.1:40500" }]"#),
    ("overlay.ca_file", r#""ca.pem""#),
    ("overlay.allow_plain_public", "true"),
    ("ingest.max_ahead", r#""1h""#),
    ("backfill.enabled", "true"),
    ("backfill.compare_interval", r#""12h""#),
    ("storage.log_keep", r#""256MiB""#),
    ("storage.log_age", r#""1d""#),
    ("storage.spool_max", r#""4GiB""#),
    ("memory.limit", r#""1GiB""#),
    ("retention.interval", r#""1h""#),
    ("retention.default_days", "180"),
    ("retention.max_days", "365"),
    ("retention.deleted_grace", r#""7d""#),
    ("erasure.within", r#""24h""#),
    ("quota.stream_bytes", r#""50GiB""#),
    ("quota.owner_bytes", r#""200GiB""#),
    ("quota.stream_partitions", "100"),
    ("quota.owner_partitions", "25000"),
    ("disk.reserve", r#""2GiB""#),
    ("log.format", r#""text" or "json""#),
    ("traces.otlp_endpoint", r#""http://collector:4317""#),
    ("traces.sample_ratio", "0.01"),
];

pub struct Source {
    file: PathBuf,
    merged: Figment,
}

struct Setting {
    key: String,
    value: Value,
    /// The file or the environment variable that set it.
    origin: String,
}

impl Setting {
    fn new(key: String, value: Value, origin: String) -> anyhow::Result<Setting> {
        let is_known = KEYS.iter().any(|(known, _)| *known == key);
        ensure!(is_known, "{origin}: unknown setting {key:?}; the nearest known one is {}", nearest(&key));
        Ok(Setting { key, value, origin })
    }
}

impl Provider for Setting {
    fn metadata(&self) -> Metadata {
        Metadata::named(self.origin.clone())
    }

    fn data(&self) -> Result<Map<Profile, Dict>, figment::Error> {
        Serialized::default(&self.key, &self.value).data()
    }
}

impl Source {
    pub fn new(file: &Path, text: &str, environment: impl Iterator<Item = (String, String)>) -> anyhow::Result<Source> {
        let mut merged = read_table(file, text)?;
        // Not figment's own `Env`, which guesses types, and would take an id of 40 digits for a number.
        for (variable, value) in environment {
            // Other POMBAL_ names are not settings: Kubernetes, for one, sets POMBAL_SERVICE_HOST.
            let name = variable.strip_prefix("POMBAL_").filter(|name| name.contains("__") || *name == "DATA_DIR");
            if let Some(key) = name.map(|name| name.to_lowercase().replace("__", ".")) {
                merged = merged.merge(Setting::new(key, value.into(), variable)?);
            }
        }
        Ok(Source { file: file.to_owned(), merged })
    }

    /// Fills in what is not set yet from `defaults`, which is TOML.
    pub fn fall_back_to(&mut self, defaults: &str) -> anyhow::Result<()> {
        self.merged = std::mem::take(&mut self.merged).join(read_table(&self.file, defaults)?);
        Ok(())
    }

    /// A one-line error about `key`, which says where it was set.
    pub fn error(&self, key: &str, problem: impl Display) -> anyhow::Error {
        let origin = self.merged.find_metadata(key).map(|metadata| metadata.name.to_string());
        anyhow!("{}: {key} {problem}", origin.unwrap_or_else(|| format!("{:?}", self.file)))
    }

    fn value(&self, key: &str) -> anyhow::Result<Option<Value>> {
        let value = self
            .merged
            .contains(key)
            .then(|| self.merged.extract_inner(key).map_err(|error| self.invalid(key, error.kind)));
        value.transpose()
    }

    pub fn invalid(&self, key: &str, cause: impl Display) -> anyhow::Error {
        self.error(key, format!("is not valid ({cause}); write it like {}", example(key)))
    }

    pub fn require<T>(&self, key: &str, value: Option<T>) -> anyhow::Result<T> {
        value.ok_or_else(|| self.error(key, format!("is missing; set it, for example to {}", example(key))))
    }

    pub fn has_section(&self, section: &str) -> bool {
        self.merged.contains(section)
    }

    /// A single value. Quotes around a number or a boolean make no difference, and neither do spaces.
    pub fn get<T: FromStr<Err: Display>>(&self, key: &str) -> anyhow::Result<Option<T>> {
        let parsed = self.value(key)?.map(|value| scalar(&value));
        parsed.transpose().map_err(|cause| self.invalid(key, cause))
    }

    pub fn required<T: FromStr<Err: Display>>(&self, key: &str) -> anyhow::Result<T> {
        self.require(key, self.get(key)?)
    }

    /// A relative path starts at the settings file.
    pub fn path(&self, key: &str) -> anyhow::Result<Option<PathBuf>> {
        Ok(self.get::<PathBuf>(key)?.map(|path| self.resolve(path)))
    }

    pub fn resolve(&self, path: impl AsRef<Path>) -> PathBuf {
        self.file.parent().unwrap_or(Path::new("")).join(path)
    }

    /// A list that is not empty. As text, which is all the environment has, it is a TOML array or separated by commas.
    pub fn list<T>(&self, key: &str, item: impl Fn(&Value) -> Result<T, String>) -> anyhow::Result<Option<Vec<T>>> {
        let Some(value) = self.value(key)? else { return Ok(None) };
        let items = match value {
            Value::Array(items) => items,
            Value::String(text) => match text.trim().parse() {
                Ok(Value::Array(items)) => items,
                _ => text.split(',').filter(|item| !item.trim().is_empty()).map(Value::from).collect(),
            },
            _ => return Err(self.invalid(key, "it is not a list")),
        };
        if items.is_empty() {
            return Err(self.invalid(key, "it is empty"));
        }
        let parse = |(at, value)| item(value).map_err(|cause| self.invalid(key, format!("item {}: {cause}", at + 1)));
        items.iter().enumerate().map(parse).collect::<Result<_, _>>().map(Some)
    }
}

pub fn scalar<T: FromStr<Err: Display>>(value: &Value) -> Result<T, String> {
    let text = match value {
        Value::String(text) if text.chars().all(is_blank) => return Err("it is empty".into()),
        Value::String(text) => text.trim_matches(is_blank).to_owned(),
        Value::Integer(number) => number.to_string(),
        Value::Float(number) => number.to_string(),
        Value::Boolean(flag) => flag.to_string(),
        other => return Err(format!("it is of type {}", other.type_str())),
    };
    text.parse().map_err(|cause: T::Err| cause.to_string().replace(char::is_control, " "))
}

fn read_table(file: &Path, text: &str) -> anyhow::Result<Figment> {
    let table: Table = text.parse().map_err(|error| syntax_error(file, text, &error))?;
    let mut settings = table.into_iter().flat_map(|(name, value)| match value {
        Value::Table(section) if !section.is_empty() || is_section(&name) => {
            section.into_iter().map(|(key, value)| (format!("{name}.{key}"), value)).collect()
        }
        value => vec![(name, value)],
    });
    settings.try_fold(Figment::new(), |merged, (key, value)| {
        Ok(merged.merge(Setting::new(key, value, format!("{file:?}"))?))
    })
}

/// The line itself is not quoted: this could be a key file given by mistake.
fn syntax_error(file: &Path, text: &str, error: &toml::de::Error) -> anyhow::Error {
    let before = text.bytes().take(error.span().map_or(0, |span| span.start));
    let number = 1 + before.filter(|&byte| byte == b'\n').count();
    let line = text.lines().nth(number - 1).unwrap_or_default();
    // The parser's own words would not help with a character that cannot be seen.
    match line.chars().find(|&character| is_blank(character) && !matches!(character, ' ' | '\t')) {
        Some(invisible) => anyhow!(
            "{file:?} line {number} has the character U+{:04X}, which TOML does not take for a space or a line end; type that line again",
            u32::from(invisible)
        ),
        None => anyhow!(
            "{file:?} line {number} is not valid TOML: {}; correct that line",
            error.message().replace('\n', ", ")
        ),
    }
}

fn section_of(key: &str) -> Option<&str> {
    Some(key.split_once('.')?.0)
}

fn is_section(name: &str) -> bool {
    KEYS.iter().any(|(key, _)| section_of(key) == Some(name))
}

fn example(key: &str) -> &'static str {
    KEYS.iter().find(|(known, _)| *known == key).map_or("", |(_, example)| example)
}

/// A right name in the wrong section counts as nearer than any misspelling.
fn nearest(key: &str) -> &'static str {
    let leaf = |key: &str| key.rsplit('.').next().map(str::to_owned);
    let distance = |known: &&str| (leaf(known) != leaf(key), strsim::damerau_levenshtein(known, key));
    KEYS.iter().map(|(known, _)| *known).min_by_key(distance).unwrap_or_default()
}
