//! Keeps some nodes' addresses in the data folder, so that a member which restarts while the entry points are down still
//! finds the network.
//!
//! The file has a node id and a URL on each line. It holds only hints, so a line that cannot be read is skipped.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use pombal_cluster::{
    KNOWN_NODES,
    worker::{WorkError, Worked, Worker, ticks},
};
use pombal_overlay::{EntryPoint, Overlay};
use tokio::{fs, time::Interval};

const SAVE_INTERVAL: Duration = Duration::from_secs(5);

pub struct SaveKnownNodes {
    overlay: Overlay,
    file: PathBuf,
    saved: Vec<EntryPoint>,
    ticks: Interval,
}

impl SaveKnownNodes {
    /// Gives the overlay the nodes that were saved before.
    pub async fn load(overlay: Overlay, data_dir: &Path) -> SaveKnownNodes {
        let file = data_dir.join(KNOWN_NODES);
        let saved = parse(&fs::read(&file).await.unwrap_or_default());
        overlay.add_known_nodes(saved.clone());
        SaveKnownNodes { overlay, file, saved, ticks: ticks(SAVE_INTERVAL) }
    }
}

fn parse(bytes: &[u8]) -> Vec<EntryPoint> {
    let node = |line: &str| {
        let (node_id, endpoint) = line.split_once(' ')?;
        Some(EntryPoint { node_id: node_id.parse().ok()?, endpoint: endpoint.parse().ok()? })
    };
    String::from_utf8_lossy(bytes).lines().filter_map(node).collect()
}

impl Worker for SaveKnownNodes {
    const NAME: &'static str = "save known nodes";

    async fn wait(&mut self) {
        self.ticks.tick().await;
    }

    async fn work(&mut self) -> Result<Worked, WorkError> {
        let nodes = self.overlay.known_nodes();
        if nodes.iter().all(|node| self.saved.contains(node)) {
            return Ok(Worked::Nothing);
        }
        let lines: String = nodes.iter().map(|node| format!("{} {}\n", node.node_id, node.endpoint)).collect();
        let file = self.file.clone();
        tokio::task::spawn_blocking(move || pombal_client::files::replace(&file, lines.as_bytes())).await??;
        self.saved = nodes;
        Ok(Worked::Done)
    }
}

#[test]
fn a_damaged_line_costs_only_itself() {
    let line = format!("{} wss://node.example.org:443\n", "ab".repeat(20));
    let file = [line.as_bytes(), b"\xff\0 wss://\n\n", line.as_bytes(), b"abab"].concat();
    let endpoints: Vec<String> = parse(&file).iter().map(|node| node.endpoint.to_string()).collect();
    assert_eq!(endpoints, ["wss://node.example.org:443"; 2]);
}
