//! One `pombal serve` process, seen through its ports and its command line.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    path::PathBuf,
    process::{Command, Output},
};

use anyhow::{Context, ensure};
use bytes::Bytes;
use http::{Request, Response};
use hyper::body::Incoming;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use rustix::process::Signal;
use serde::Deserialize;

use crate::{
    Http, Protocol, Reply, TIMEOUT, eventually,
    process::{Process, command},
};

pub struct Member {
    /// The read API.
    pub url: String,
    pub admin_url: String,
    pub cluster_address: String,
    /// What `pombal serve` is run under, such as a way into a namespace.
    pub entrance: Vec<String>,
    /// What runs in place of `POMBAL_BIN`: for commands at once, and for `pombal serve` from its next start.
    pub binary: Option<PathBuf>,
    variables: BTreeMap<String, String>,
    folder: PathBuf,
    http: Http,
    process: Option<Process>,
}

/// Every row of a partition, in order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct History {
    pub messages: Vec<Bytes>,
    pub stored_at: Vec<u64>,
}

/// What `pombal status --json` prints.
#[derive(Debug, Deserialize)]
pub struct Status {
    pub provider: String,
    pub cluster_id: Option<String>,
    pub member_id: String,
    pub leader: Option<String>,
    pub members: Vec<MemberStatus>,
    pub overlay: OverlayStatus,
}

#[derive(Debug, Deserialize)]
pub struct OverlayStatus {
    pub partitions: usize,
    pub announced: usize,
}

#[derive(Debug, Deserialize)]
pub struct MemberStatus {
    pub id: String,
    pub address: String,
    pub role: String,
    pub spool_bytes: Option<u64>,
}

impl Status {
    pub fn leader_address(&self) -> Option<&str> {
        let leader = self.leader.as_ref()?;
        self.members.iter().find(|member| member.id == *leader).map(|member| member.address.as_str())
    }
}

/// The path of a stream's route, such as `data`, for one partition.
pub fn stream_path(stream: &str, route: &str, partition: u32) -> String {
    format!("/streams/{}/{route}/partitions/{partition}", utf8_percent_encode(stream, NON_ALPHANUMERIC))
}

/// The path of a history read. `query` is like `last?count=3`.
pub fn data_path(stream: &str, partition: u32, query: &str) -> String {
    format!("{}/{query}", stream_path(stream, "data", partition))
}

impl Member {
    pub(crate) fn new(folder: PathBuf, url: String, admin_url: String, cluster_address: String, http: Http) -> Member {
        Member {
            url,
            admin_url,
            cluster_address,
            entrance: Vec::new(),
            binary: None,
            variables: BTreeMap::new(),
            folder,
            http,
            process: None,
        }
    }

    /// The same member without its process, for clients that go on while it is stopped and started.
    pub fn remote(&self) -> Member {
        let Member { url, admin_url, cluster_address, folder, http, .. } = self;
        Member::new(folder.clone(), url.clone(), admin_url.clone(), cluster_address.clone(), http.clone())
    }

    /// An environment variable, from its next start.
    pub fn set(&mut self, variable: &str, value: &str) {
        self.variables.insert(variable.to_owned(), value.to_owned());
    }

    /// Takes back every variable whose name begins so.
    pub fn unset(&mut self, prefix: &str) {
        self.variables.retain(|name, _| !name.starts_with(prefix));
    }

    pub fn settings_file(&self) -> PathBuf {
        self.folder.join("pombal.toml")
    }

    pub fn data_dir(&self) -> PathBuf {
        self.folder.join("data")
    }

    /// With this member's settings and variables.
    pub fn pombal(&self, subcommand: &str) -> Command {
        let binary = self.binary.clone().map(OsString::from).or_else(|| std::env::var_os("POMBAL_BIN"));
        let binary = binary.expect("POMBAL_BIN must name the binary; `make test` sets it");
        let entrance = self.entrance.iter().filter(|_| subcommand == "serve").map(OsString::from);
        let words: Vec<OsString> = entrance.chain([binary]).collect();
        let mut pombal = command(&words[0]);
        pombal.args(&words[1..]);
        pombal.arg(subcommand).arg("--config").arg(self.settings_file()).envs(&self.variables);
        pombal
    }

    /// Runs a subcommand with this member's settings, whether or not it succeeds.
    pub async fn output(&self, subcommand: &str, args: &[&str]) -> anyhow::Result<Output> {
        let mut pombal = tokio::process::Command::from(self.pombal(subcommand));
        Ok(tokio::time::timeout(TIMEOUT, pombal.args(args).kill_on_drop(true).output()).await??)
    }

    /// Runs a subcommand with this member's settings, and returns what it printed.
    pub async fn run(&self, subcommand: &str, args: &[&str]) -> anyhow::Result<String> {
        let output = self.output(subcommand, args).await?;
        let errors = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "pombal {subcommand}: {}: {errors}", output.status);
        Ok(String::from_utf8(output.stdout)?)
    }

    /// Runs a subcommand that must fail, and returns what it said on standard error.
    pub async fn refusal(&self, subcommand: &str, args: &[&str]) -> String {
        let output = self.output(subcommand, args).await.expect("cannot run pombal");
        let said = String::from_utf8_lossy(&output.stderr).into_owned();
        assert_eq!(output.status.code(), Some(1), "pombal {subcommand} {args:?} said {said:?}");
        said
    }

    /// Runs a subcommand with `--json`.
    pub async fn report(&self, subcommand: &str, args: &[&str]) -> serde_json::Value {
        let printed = self.run(subcommand, &[args, &["--json"]].concat()).await.expect("it failed");
        serde_json::from_str(&printed).expect("it did not print JSON")
    }

    /// The records of `pombal audit`, oldest first.
    pub async fn audit(&self) -> Vec<serde_json::Value> {
        let lines = self.run("audit", &["--json"]).await.unwrap();
        lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    pub async fn status(&self) -> anyhow::Result<Status> {
        Ok(serde_json::from_str(&self.run("status", &["--json"]).await?)?)
    }

    pub fn is_started(&self) -> bool {
        self.process.is_some()
    }

    fn process(&self) -> &Process {
        self.process.as_ref().expect("the member is not running")
    }

    /// Starts the process without waiting for it.
    pub fn spawn(&mut self) {
        assert!(!self.is_started(), "the member is already running");
        self.process = Some(Process::spawn(self.pombal("serve"), &self.folder.with_extension("log")));
    }

    pub fn signal(&self, signal: Signal) {
        self.process().signal(signal);
    }

    /// SIGKILL.
    pub fn kill(&mut self) {
        self.process = None;
    }

    /// SIGKILL, and an empty disk.
    pub fn wipe(&mut self) {
        self.kill();
        std::fs::remove_dir_all(self.data_dir()).expect("cannot remove the data folder");
    }

    /// SIGKILL, and a copy of the data folder for [`Member::put_back_folder`].
    pub fn copy_folder(&mut self) {
        self.kill();
        let copied = Command::new("cp").arg("-a").args([self.data_dir(), self.folder.join("copy")]).status();
        assert!(copied.expect("cannot run cp").success(), "cannot copy the data folder");
    }

    /// SIGKILL, and the copy in place of the data folder.
    pub fn put_back_folder(&mut self) {
        self.wipe();
        std::fs::rename(self.folder.join("copy"), self.data_dir()).expect("there is no copy");
    }

    /// Its address among the members, from its next start. Returns the old one.
    pub fn move_to(&mut self, address: String) -> String {
        self.set("POMBAL_CLUSTER__LISTEN", &address);
        self.set("POMBAL_CLUSTER__ADVERTISE", &address);
        std::mem::replace(&mut self.cluster_address, address)
    }

    pub fn has_ended(&self) -> bool {
        self.process().has_ended()
    }

    /// Of all its runs so far.
    pub fn log(&self) -> String {
        std::fs::read_to_string(self.folder.with_extension("log")).expect("cannot read the log")
    }

    pub fn clear_log(&self) {
        std::fs::write(self.folder.with_extension("log"), "").expect("cannot clear the log");
    }

    /// Waits until it stops by itself with exit code 1, and returns the last line that it wrote.
    pub async fn last_words(&mut self) -> String {
        let status = self.process.take().expect("the member is not running").exit_status().await;
        let said = self.log().lines().last().unwrap_or_default().to_owned();
        assert_eq!(status.code(), Some(1), "{} ended with {status} after {said:?}", self.url);
        said
    }

    /// SIGTERM, which must end in a clean exit.
    pub async fn stop(&mut self) {
        let process = self.process.take().expect("the member is not running");
        process.signal(Signal::TERM);
        let status = process.exit_status().await;
        assert!(status.success(), "{} answered SIGTERM with {status}", self.url);
    }

    /// Like [`eventually`], but fails at once if the process has ended.
    pub async fn eventually<T>(&self, what: &str, mut check: impl AsyncFnMut() -> anyhow::Result<T>) -> T {
        eventually(&format!("{} {what}", self.url), async || {
            assert!(!self.has_ended(), "{} has exited after {:?}", self.url, self.log().lines().last());
            check().await
        })
        .await
    }

    pub async fn wait_until_ready(&self) {
        self.eventually("is ready", async || self.admin("/readyz").await).await;
    }

    /// Waits until a line of its log has all of these.
    pub async fn wait_for_log(&self, words: &[&str]) {
        let has_said = async || crate::holds!(self.log().lines().any(|line| words.iter().all(|it| line.contains(it))));
        self.eventually(&format!("logs {words:?}"), has_said).await;
    }

    /// For a member whose shared settings are new to the cluster.
    pub async fn wait_for_declaration(&self) {
        let has_declared = async || {
            let status: serde_json::Value = serde_json::from_slice(&self.admin("/status").await?)?;
            let mut workers = status["workers"].as_array().context("it lists no workers")?.iter();
            crate::holds!(workers.any(|it| it["name"] == "declare settings" && it["last_success_seconds_ago"].is_u64()))
        };
        self.eventually("has declared its settings", has_declared).await;
    }

    /// The stream's line of `pombal streams`, once its history is in this state.
    pub async fn wait_for_history(&self, stream: &str, state: &str) -> serde_json::Value {
        self.eventually(&format!("calls the history of {stream} {state}"), async || {
            let report = self.report("streams", &[]).await;
            let line = report["streams"].as_array().into_iter().flatten().find(|it| it["id"] == stream);
            line.filter(|line| line["history"] == state).cloned().with_context(|| format!("it has {line:?}"))
        })
        .await
    }

    /// Without naming any stream, which would make the member look that one up.
    pub async fn wait_for_streams(&self, count: usize) {
        self.wait_for_gauge("pombal_streams_assigned", count as f64).await;
    }

    pub async fn wait_for_gauge(&self, name: &str, value: f64) {
        self.eventually(&format!("has {name} at {value}"), async || {
            let actual = self.gauge(name).await?;
            ensure!(actual == value, "it is {actual}");
            Ok(())
        })
        .await;
    }

    pub async fn wait_until_assigned(&self, stream: &str, partition: u32) {
        let path = stream_path(stream, "storage", partition);
        let what = format!("knows that {stream}#{partition} is assigned");
        self.eventually(&what, async || self.get(Protocol::Http1, &path).await?.ok()).await;
    }

    /// The whole history, once it has at least `count` rows.
    pub async fn wait_for_rows(&self, stream: &str, partition: u32, count: usize) -> History {
        self.eventually(&format!("serves {count} rows of {stream}#{partition}"), async || {
            let history = self.history(stream, partition).await?;
            ensure!(history.messages.len() >= count, "it serves {}", history.messages.len());
            Ok(history)
        })
        .await
    }

    pub async fn get(&self, protocol: Protocol, path: &str) -> anyhow::Result<Reply> {
        self.http.get(protocol, &format!("{}{path}", self.url)).await
    }

    /// The request's URI is a path, so one request can go to any member.
    pub async fn send(&self, protocol: Protocol, request: &Request<Bytes>) -> anyhow::Result<Reply> {
        let mut request = request.clone();
        *request.uri_mut() = format!("{}{}", self.url, request.uri()).parse()?;
        self.http.send(protocol, request).await
    }

    /// Returns once the headers are in.
    pub async fn open(&self, protocol: Protocol, path: &str) -> anyhow::Result<Response<Incoming>> {
        tokio::time::timeout(TIMEOUT, self.http.open(protocol, &format!("{}{path}", self.url))).await?
    }

    pub async fn admin(&self, path: &str) -> anyhow::Result<Bytes> {
        self.http.get(Protocol::Http1, &format!("{}{path}", self.admin_url)).await?.ok()
    }

    /// Every message of a partition, in order.
    pub async fn messages(&self, stream: &str, partition: u32) -> anyhow::Result<Vec<Bytes>> {
        self.get(Protocol::Http1, &data_path(stream, partition, "from?fromTimestamp=0&format=raw")).await?.messages()
    }

    /// Fails if a row arrives between its two requests.
    pub async fn history(&self, stream: &str, partition: u32) -> anyhow::Result<History> {
        #[derive(Deserialize)]
        struct Row {
            #[serde(rename = "storedAt")]
            stored_at: u64,
        }

        let read = async |format| {
            let path = data_path(stream, partition, &format!("from?fromTimestamp=0&format={format}"));
            self.get(Protocol::Http1, &path).await
        };
        let messages = read("raw").await?.messages()?;
        let rows: Vec<Row> = read("metadata").await?.json()?;
        ensure!(rows.len() == messages.len(), "{} raw rows, then {} as metadata", messages.len(), rows.len());
        Ok(History { messages, stored_at: rows.iter().map(|row| row.stored_at).collect() })
    }

    /// The sum of a counter's series that have `label`, such as `outcome="stored"`.
    pub async fn metric(&self, name: &str, label: &str) -> anyhow::Result<u64> {
        let page = self.admin("/metrics").await?;
        let series = std::str::from_utf8(&page)?.lines().filter_map(|line| line.strip_prefix(name)?.strip_prefix('{'));
        series
            .filter_map(|line| line.rsplit_once("} "))
            .filter(|(labels, _)| labels.split(',').any(|one| one == label))
            .map(|(_, value)| Ok(value.parse::<u64>()?))
            .sum()
    }

    /// The value of one series. `name` includes its labels, if it has any.
    pub async fn gauge(&self, name: &str) -> anyhow::Result<f64> {
        let page = self.admin("/metrics").await?;
        let value = std::str::from_utf8(&page)?.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
        Ok(value.with_context(|| format!("there is no {name}"))?.parse()?)
    }

    pub fn processor_time(&self) -> std::time::Duration {
        self.process().processor_time()
    }

    /// What it has given the kernel to write to disks, whether or not it was deleted before it got there.
    pub fn written_bytes(&self) -> u64 {
        let counters = std::fs::read_to_string(format!("/proc/{}/io", self.process().id())).expect("it has exited");
        counters.lines().find_map(|line| line.strip_prefix("write_bytes: ")?.parse().ok()).expect("there is no count")
    }

    pub fn resident_bytes(&self) -> anyhow::Result<u64> {
        self.memory("VmRSS:")
    }

    /// The most since it started.
    pub fn peak_resident_bytes(&self) -> anyhow::Result<u64> {
        self.memory("VmHWM:")
    }

    fn memory(&self, field: &str) -> anyhow::Result<u64> {
        crate::process::memory(self.process().id(), field)
    }
}
