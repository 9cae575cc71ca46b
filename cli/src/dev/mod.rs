//! `pombal dev`: a whole provider on loopback, with nothing else installed.
//!
//! Its three members are what `serve` runs, from ordinary settings files; only their registry is a file. A fourth
//! overlay peer is the network's entry point, and publishes the sample traffic.

mod folder;
mod samples;

use std::{
    io::Write,
    net::Ipv4Addr,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, ensure};
use futures::future::join_all;
use metrics_exporter_prometheus::PrometheusHandle;
use pombal_client::dev::{CA_FILE, FileRegistry};
use pombal_cluster::Cluster;
use pombal_node::{Server, bind, clock, config::Config, json_draft, policy::model::Role};
use pombal_overlay::{Inbox, Overlay};
use pombal_proto::{Address, StreamPart};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use self::samples::{GATE, MEMBER, OWNER, Sample, sample_key};

const MESSAGE_INTERVAL: Duration = Duration::from_secs(2);
const SAMPLES: [(&str, &str); 4] = [
    ("rock dove", "Anyone home?"),
    ("wood pigeon", "Just landed."),
    ("turtle dove", "Each of these is signed, and kept by three members."),
    ("rock dove", "Stop and start again: we will still be here."),
];

pub async fn run(
    dir: &Path,
    with_bucket: bool,
    metrics: PrometheusHandle,
    stop: CancellationToken,
) -> anyhow::Result<()> {
    let files = folder::prepare(dir)?;
    if with_bucket {
        folder::add_bucket(dir, &files).with_context(|| format!("cannot add a bucket to the settings in {dir:?}"))?;
    }
    // Without the environment, where a setting would apply to all three members at once.
    let configs =
        files.iter().map(|file| Config::load_with(file, std::iter::empty())).collect::<Result<Vec<_>, _>>()?;
    ensure!(configs.iter().all(|config| config.chain.is_none()), "chain.network must stay \"dev\" in {dir:?}");
    let key = configs[0].read_key()?;

    let entry_point = configs[0].overlay.entry_points[0].clone();
    let setting = format!("overlay.entry_points in {dir:?}, or use another --dir");
    let listener = bind(&setting, (Ipv4Addr::LOCALHOST, entry_point.endpoint.port).into())?;
    let registry = FileRegistry::new(dir, key.address());
    registry.update(|contents| {
        contents.provider = key.address().to_string();
        contents.urls = configs.iter().map(|config| config.api.public_url.as_str().to_owned()).collect();
        contents.entry_point_id = entry_point.node_id.to_string();
        contents.entry_point_url = entry_point.endpoint.to_string();
        if contents.streams.is_empty() {
            samples::add_to(contents);
        }
        Ok(())
    })?;
    if let Err(cause) = folder::link_program(dir) {
        tracing::warn!("cannot link to this program in {dir:?}: {cause}");
    }
    let (publisher, inbox) = Overlay::start(pombal_overlay::Config {
        node_id: entry_point.node_id,
        endpoint: Some(entry_point.endpoint.clone()),
        entry_points: vec![entry_point],
        serve_as_entry_point: true,
        sockets_max: usize::MAX,
        memory: configs[0].memory,
        tls: Arc::new(configs[0].overlay.tls()?),
    });
    let server = publisher.clone();
    tokio::spawn(async move { server.listen(listener).await });

    let mut members = Vec::new();
    for (config, file) in configs.iter().zip(&files) {
        let started = Server::start(config, key.clone(), Arc::new(registry.clone()), metrics.clone());
        members.push(started.await.with_context(|| format!("{file:?}"))?);
    }
    let cluster = members[0].cluster.clone();
    let started_at = clock::now_millis();
    let announce = async {
        for sample in Sample::ALL {
            until_stored_since(&cluster, &conversation(sample), started_at).await;
        }
        let _ = write!(std::io::stdout(), "{}", greeting(dir, &files[0], &configs, key.address()));
    };
    let show = stop.run_until_cancelled(async {
        tokio::join!(announce, drain(inbox), join_all(Sample::ALL.map(|sample| publish(&publisher, sample))))
    });
    let serve = join_all(members.into_iter().map(async |member| {
        // One member's failure stops the others.
        let _stop_all = stop.drop_guard_ref();
        member.run_until(stop.cancelled()).await
    }));
    let (_, outcomes) = tokio::join!(show, serve);
    publisher.shutdown().await;
    outcomes.into_iter().collect()
}

fn conversation(sample: Sample) -> StreamPart {
    sample.stream(Role::Conversation).part(0)
}

async fn publish(publisher: &Overlay, sample: Sample) {
    let part = conversation(sample);
    publisher.join(part.clone());
    for (name, text) in SAMPLES.into_iter().cycle() {
        while publisher.neighbor_count(&part) == 0 {
            sleep(Duration::from_millis(50)).await;
        }
        let (id, timestamp) = (pombal_client::format::payload::new_id(), clock::now_millis());
        let content =
            serde_json::json!({ "type": "text", "id": id, "senderName": name, "text": text, "timestamp": timestamp });
        let draft = json_draft(part.clone(), content.to_string());
        let message = match sample {
            Sample::Gated => draft.sign_for(GATE, &sample_key(MEMBER)),
            Sample::Open | Sample::Inbox => draft.sign(&sample_key(name)),
        };
        if let Err(cause) = publisher.publish(&part, message) {
            tracing::warn!("cannot publish a sample message: {cause}");
        }
        sleep(MESSAGE_INTERVAL).await;
    }
}

/// Others may publish here too, and an inbox that fills up would stall their connections.
async fn drain(mut inbox: Inbox) {
    while inbox.recv().await.is_some() {}
}

/// So that the `curl` line works from the moment it is printed.
async fn until_stored_since(cluster: &Cluster, part: &StreamPart, since: u64) {
    loop {
        if let Ok(reader) = cluster.reader(part.stream.as_str(), Duration::from_secs(1)).await
            && reader.entry().is_some_and(|entry| entry.facts.is_some())
            && reader.summary(part.partition).await.is_ok_and(|summary| summary.last_timestamp >= since)
        {
            return;
        }
        sleep(Duration::from_millis(100)).await;
    }
}

fn greeting(dir: &Path, settings: &Path, configs: &[Config], provider: Address) -> String {
    let urls: Vec<&str> = configs.iter().map(|config| config.api.public_url.as_str()).collect();
    let [stream, gated, inbox] = Sample::ALL.map(|sample| sample.stream(Role::Conversation).to_string());
    let [member_key, owner_key] = [MEMBER, OWNER].map(|name| shell_word(&folder::key_file(dir, name)));
    let read = format!("{}/streams/{}/data/partitions/0/last?count=3", urls[0], stream.replace('/', "%2F"));
    let program = std::env::current_exe().unwrap_or_else(|_| PathBuf::from("pombal"));
    let [program, ca, settings, dir] = [&program, &dir.join(CA_FILE), settings, dir].map(shell_word);
    let admin = configs[0].admin_address();
    let client = format!("{program} read --url {} --allow-loopback --ca-file {ca} --last 3", urls[0]);
    format!(
        "Pombal is running: three members of provider {provider}

  {}

A signed message arrives in {stream} every two seconds. Read the newest:

  curl --cacert {ca} '{read}'

A gated channel is served only to its members, and an inbox only to its owner:

  {client} --key-file {member_key} {gated}
  {client} --key-file {owner_key} {inbox}

Make a channel of your own, write in it, and read it:

  id=$({program} channel create --config {settings} --name Loft)
  {program} channel send --config {settings} $id 'Anyone home?'
  {program} channel history --config {settings} $id

See the cluster at http://{admin}, or with:

  {program} status --config {settings}

Ctrl-C stops it. Its data stays in {dir}
",
        urls.join("\n  ")
    )
}

/// An absolute path, quoted if a shell needs that.
fn shell_word(path: &Path) -> String {
    let path = std::path::absolute(path).unwrap_or_else(|_| path.to_owned()).to_string_lossy().into_owned();
    let is_plain = path.chars().all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c));
    if is_plain { path } else { format!("'{}'", path.replace('\'', r"'\''")) }
}
