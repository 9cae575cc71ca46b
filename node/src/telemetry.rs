//! Logs and metrics, set up once for the process.

use std::{io::IsTerminal, time::Duration};

use anyhow::Context;
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use tracing_subscriber::EnvFilter;

/// Logs go to standard error, filtered by `POMBAL_LOG` or else at `level`.
pub fn start(level: &str) -> anyhow::Result<PrometheusHandle> {
    let wanted = std::env::var("POMBAL_LOG").unwrap_or_else(|_| level.to_owned());
    // openraft logs every failed heartbeat as an error. What matters of it reaches us as a fault or a change of leader.
    let filter = EnvFilter::try_new(format!("openraft=off,{wanted}"))
        .context("POMBAL_LOG is not a log filter; try warn, info or debug")?;
    let colour = std::io::stderr().is_terminal();
    tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr).with_ansi(colour).init();

    let metrics = PrometheusBuilder::new().install_recorder()?;
    let upkeep = metrics.clone();
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(Duration::from_secs(5)).await;
            upkeep.run_upkeep();
        }
    });
    Ok(metrics)
}
