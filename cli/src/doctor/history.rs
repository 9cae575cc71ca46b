//! Whether a client can read history through a URL.

use std::time::Duration;

use anyhow::{Context, ensure};
use http::StatusCode;
use pombal_chain::assignments_stream;
use pombal_client::{BaseUrl, http_client, partition_path};
use pombal_node::config::Config;
use pombal_proto::Address;
use tokio::time::timeout;

use super::finding::{Finding, fail, ok};

/// A member without a quorum takes 4 s to say so.
const TIMEOUT: Duration = Duration::from_secs(6);

/// Reads the provider's own stream of assignments. Every provider has it, and like any stream's id it has a slash, which
/// is what proxies stumble over.
pub async fn read_through(check: &str, url: &str, provider: Address, config: &Config, cure: &str) -> Finding {
    let read = async {
        let path = partition_path(&assignments_stream(provider).part(0), "data");
        let url = format!("{}{path}/last?count=1", url.parse::<BaseUrl>()?.as_str());
        let mut answer = http_client(config.overlay.tls()?)?.get(url).send().await?;
        let status = answer.status();
        ensure!(status != StatusCode::NOT_FOUND, "it answers {status}, which clients take for an empty history");
        ensure!(status == StatusCode::OK, "it answers {status}");
        ensure!(
            answer.chunk().await?.is_some_and(|start| start.starts_with(b"[")),
            "its answer is no list of messages"
        );
        Ok(())
    };
    // The chain may hold any text.
    let shown = url.escape_debug();
    match timeout(TIMEOUT, read).await.context("no answer in time").flatten() {
        Ok(()) => ok(check, format!("{shown} serves history")),
        Err(error) => fail(check, format!("cannot read history at {shown}: {}", error.root_cause()), cure),
    }
}
