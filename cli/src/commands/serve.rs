//! `pombal serve` and `pombal dev`: the commands that run until they are stopped.

use std::{env, os::unix::process::CommandExt, path::Path, process::Command, sync::Arc};

use pombal_cluster::Fault;
use pombal_node::{Server, admin, bind, config::Config, telemetry};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

pub async fn dev(dir: &Path, with_bucket: bool) -> anyhow::Result<()> {
    crate::dev::run(dir, with_bucket, telemetry::start("warn", &Default::default(), "")?, prepare_daemon()?).await
}

pub async fn serve(config: Config, idle_when_removed: bool) -> anyhow::Result<()> {
    let stop = prepare_daemon()?;
    let metrics = telemetry::start("info", &config.telemetry, config.api.public_url.as_str())?;
    let key = config.read_key()?;
    let contracts = config.real_chain()?.contracts(key.address())?;
    contracts.check_settings().await?;
    let server = Server::start(&config, key, Arc::new(contracts), metrics).await?;
    if config.api.serve_stale {
        tracing::warn!("api.serve_stale is on: without a quorum, public streams may be short or show erased messages");
    }
    if !config.api.signed_reads {
        tracing::warn!("api.signed_reads is off: private streams are served to anyone");
    }
    match server.run_until(stop.cancelled()).await {
        // It must not start again after it has been told to stop.
        Err(error) if stop.is_cancelled() && has_merged(&error) => Ok(()),
        Err(error) if idle_when_removed && matches!(error.downcast_ref(), Some(Fault::Removed(_))) => {
            tracing::error!("idle until stopped: {error:#}");
            stop.run_until_cancelled(admin::serve_as_removed(bind("admin.listen", config.admin_listen)?)).await;
            Ok(())
        }
        outcome => outcome,
    }
}

fn has_merged(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(Fault::Merged(_)))
}

/// A member that has merged its history joins afresh at its next start. Nothing need be supervising this process, so it
/// makes that start itself, under the same process id.
pub fn start_again_if_merged(error: anyhow::Error) -> anyhow::Result<()> {
    if has_merged(&error) {
        tracing::info!("starting again, to join the cluster afresh");
        let failure = Command::new(env::current_exe()?).args(env::args_os().skip(1)).exec();
        tracing::error!("cannot start again: {failure}");
    }
    Err(error)
}

/// Allows as many open files as the system does, and returns a token that SIGINT or SIGTERM cancels.
fn prepare_daemon() -> anyhow::Result<CancellationToken> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });

    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let stop = CancellationToken::new();
    let guard = stop.clone().drop_guard();
    tokio::spawn(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
        tracing::info!("stopping");
        drop(guard);
    });
    Ok(stop)
}
