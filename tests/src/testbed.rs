//! The world outside Pombal: a chain with Streamr's registries, its index, and a stock entry point.

use std::{
    fmt::Write,
    path::{Path, PathBuf},
};

use pombal_overlay::EntryPoint;
use serde::Deserialize;
use serde_json::json;
use tempfile::TempDir;
use tokio::{
    net::TcpStream,
    sync::{Semaphore, SemaphorePermit},
};

use crate::{
    Ca, Http, Sdk, eventually, free_port,
    process::{Process, command},
    require_loopback_only,
};

pub const SCRIPTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/testbed");

/// On any other chain the SDK batches and caches its calls.
const CHAIN_ID: u64 = 31337;

const LOG_LINES_SHOWN: usize = 80;

/// Stock peers give up on a handshake after a second, so few testbeds run at once. Most of their time is waiting.
static TURNS: Semaphore = Semaphore::const_new(2);
/// For long tests that do little but wait for time-outs, and so can run beside those.
static WAITING_TURNS: Semaphore = Semaphore::const_new(2);

pub struct Testbed {
    pub sdk: Sdk,
    pub ca: Ca,
    /// Trusts [`Testbed::ca`].
    pub http: Http,
    pub rpc_url: String,
    /// The subgraph. Members are not told of it unless a test does that.
    pub graph_url: String,
    pub entry_point_id: String,
    pub entry_point_url: String,
    pub(crate) registries: Registries,
    _anvil: Process,
    folder: Folder,
    _turn: SemaphorePermit<'static>,
}

#[derive(Deserialize)]
pub(crate) struct Registries {
    pub(crate) streams: String,
    pub(crate) storage: String,
    pub(crate) nodes: String,
}

impl Testbed {
    /// Panics unless loopback is the only network.
    pub async fn start() -> Testbed {
        require_loopback_only();
        Testbed::start_on_any_network().await
    }

    /// The same, for a test that leaves the processor idle for most of a long time.
    pub async fn start_to_wait() -> Testbed {
        require_loopback_only();
        Testbed::start_in_turn(&WAITING_TURNS).await
    }

    /// For the sandbox, which applications outside a namespace have to reach. It still uses only loopback.
    pub async fn start_on_any_network() -> Testbed {
        Testbed::start_in_turn(&TURNS).await
    }

    async fn start_in_turn(turns: &'static Semaphore) -> Testbed {
        let turn = turns.acquire().await.expect("it is never closed");
        let folder = Folder::create();
        let path = folder.path();
        let ca = Ca::create(path.join("ca.pem")).expect("cannot create the CA");
        let (rpc_port, graph_port, entry_point_port) = (free_port(), free_port(), free_port());

        let mut anvil = command(anvil_binary());
        anvil.args(["--host", "127.0.0.1", "--silent", "--gas-limit", "1000000000"]).env("HOME", path);
        anvil.args(["--port", &rpc_port.to_string(), "--chain-id", &CHAIN_ID.to_string()]);
        // It would otherwise write each older block's whole state to disk: 19 GB for a thousand channels.
        anvil.args(["--prune-history", "500"]);
        let anvil = Process::spawn(anvil, &path.join("anvil.log"));
        let sdk = Sdk::spawn(path, &ca.file).expect("cannot start Node.js");
        eventually("anvil listens", async || Ok(TcpStream::connect(("127.0.0.1", rpc_port)).await?)).await;

        let rpc_url = format!("http://127.0.0.1:{rpc_port}");
        let ports = json!({
            "chainId": CHAIN_ID, "rpcUrl": rpc_url, "graphPort": graph_port, "entryPointPort": entry_point_port,
        });
        let (registries, entry_point_id) = sdk.call("start", ports).await;
        Testbed {
            sdk,
            http: Http::new(ca.client_config()),
            ca,
            rpc_url,
            graph_url: format!("http://127.0.0.1:{graph_port}/"),
            entry_point_id,
            entry_point_url: format!("ws://127.0.0.1:{entry_point_port}"),
            registries,
            _anvil: anvil,
            folder,
            _turn: turn,
        }
    }

    pub fn entry_point(&self) -> EntryPoint {
        EntryPoint {
            node_id: self.entry_point_id.parse().expect("the entry point's id is valid"),
            endpoint: self.entry_point_url.parse().expect("the entry point's URL is valid"),
        }
    }

    /// Holds every log, and the members' settings and data.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// The `[chain]` and `[overlay]` sections of a member in this world.
    pub fn settings(&self) -> String {
        let Testbed { rpc_url, entry_point_id, entry_point_url, .. } = self;
        let Registries { streams, storage, nodes } = &self.registries;
        let ca_file = &self.ca.file;
        format!(
            r#"
[chain]
network = "custom"
chain_id = {CHAIN_ID}
stream_registry = "{streams}"
storage_registry = "{storage}"
node_registry = "{nodes}"
rpc_urls = ["{rpc_url}"]

[overlay]
entry_points = [{{ node_id = "{entry_point_id}", url = "{entry_point_url}" }}]
ca_file = {ca_file:?}
"#
        )
    }
}

fn anvil_binary() -> PathBuf {
    let platform = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
    let path = Path::new(SCRIPTS).join(format!("node_modules/@foundry-rs/anvil-linux-{platform}/bin/anvil"));
    assert!(path.exists(), "the testbed's packages are not installed. Use `make test`, which installs them");
    path
}

/// Removed on drop, unless a test is failing. Then it prints the end of each log in it.
pub struct Folder(TempDir);

impl Folder {
    pub fn create() -> Folder {
        Folder(TempDir::with_prefix("pombal-testbed-").expect("cannot create a folder"))
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            return;
        }
        self.0.disable_cleanup(true);
        let entries = std::fs::read_dir(self.0.path()).into_iter().flatten().flatten();
        let mut logs: Vec<_> = entries.map(|entry| entry.path()).collect();
        logs.retain(|path| path.extension().is_some_and(|extension| extension == "log"));
        logs.sort();
        let mut report = String::new();
        for path in logs {
            let bytes = std::fs::read(&path).unwrap_or_default();
            let text = String::from_utf8_lossy(&bytes);
            let lines: Vec<_> = text.lines().collect();
            let end = lines[lines.len().saturating_sub(LOG_LINES_SHOWN)..].join("\n");
            let _ = writeln!(report, "──── {} ────\n{end}", path.display());
        }
        eprintln!("{report}Logs, settings and data are kept in {}", self.0.path().display());
    }
}
