//! The command line. A command that fails prints one line and exits with 1.

mod backup;
mod client;
mod cluster;
mod doctor;
mod examples;
mod init;
mod inspect;
mod register;
mod status;
mod streams;
mod takedown;
mod terminal;
mod transfer;

use std::{io::Write, path::PathBuf, process::ExitCode, sync::Arc, time::Duration};

use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::{config::Config, dev, member::Member, telemetry};

/// A replicated storage provider for the Streamr Network.
#[derive(Parser)]
#[command(name = "pombal", version)]
struct Cli {
    /// The settings file
    #[arg(long, short, global = true, value_name = "FILE", env = "POMBAL_CONFIG", default_value = "pombal.toml")]
    config: PathBuf,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a three-member provider with sample traffic on this machine alone
    Dev {
        /// Where it keeps its settings, certificates and data
        #[arg(long, default_value = "pombal-dev")]
        dir: PathBuf,
    },
    /// Write a key and a settings file; without --url, it asks
    Init(init::Init),
    /// Register the provider on-chain, or change its URLs; sends only the transactions that are still needed
    Register(register::Register),
    /// Run one member
    Serve,
    /// Check the key, disk, RPC, clock, registration, DNS, certificate, overlay and cluster; exits with 1 on a failure
    Doctor(Report),
    /// Show the members and their lag, as a running member sees them
    Status(Report),
    /// List the streams, with their roles, sizes, retention and quotas
    Streams(streams::Streams),
    /// List, remove or promote members, move the leadership, or recover from a lost majority
    #[command(subcommand)]
    Member(cluster::MemberCommand),
    /// Take erased messages off every member's disk now, and wait until that is done
    Compact(Report),
    /// Compare every member's rows at one log index; exits with 1 if they differ
    Verify(Report),
    /// Add a backup of the running cluster to a folder, or check those that are there
    Backup(backup::Backup),
    /// Make a new cluster in an empty data folder, from a backup
    Restore(backup::Restore),
    /// Write rows and tombstones to a file or a pipe
    Export(transfer::Export),
    /// Copy history in, from another storage node or from an export
    Import(transfer::Import),
    /// Erase a row, a publisher's rows, or a whole stream from this provider
    Erase(takedown::Erase),
    /// Stop storing a stream, or all of an owner's
    Block(streams::Block),
    /// Store a blocked stream or owner again
    Unblock(streams::Block),
    /// Judge the rows that are still unverified by today's chain
    Recheck(takedown::Recheck),
    /// Read a stream's history from its providers
    Read(client::Read),
    /// Erase messages at every provider of a stream
    Purge(client::Purge),
    /// Judge messages in the raw format offline, and print one JSON line for each
    Inspect {
        /// A response saved with format=raw [default: standard input]
        file: Option<PathBuf>,
        /// Accepted for uniformity: the output is JSON either way
        #[arg(long, hide = true)]
        json: bool,
    },
    /// Print a script that completes these commands in a shell
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
pub struct Report {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn main() -> ExitCode {
    let cli = Cli::from_arg_matches(&examples::add(Cli::command()).get_matches()).unwrap_or_else(|error| error.exit());
    match run(cli) {
        Ok(()) => ExitCode::SUCCESS,
        // Our reader, such as `head`, has seen enough.
        Err(error)
            if error.downcast_ref::<std::io::Error>().is_some_and(|it| it.kind() == std::io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            let _ = writeln!(std::io::stderr(), "error: {}", format!("{error:#}").replace(char::is_control, " "));
            ExitCode::FAILURE
        }
    }
}

fn run(Cli { config, command }: Cli) -> anyhow::Result<()> {
    match command {
        Command::Inspect { file, .. } => inspect::run(file.as_deref()),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "pombal", &mut script);
            Ok(std::io::stdout().write_all(&script)?)
        }
        Command::Init(init) => init.run(&config),
        Command::Register(register) => block_on(register.run(Config::load(&config)?)),
        Command::Doctor(Report { json }) => block_on(doctor::run(Config::load(&config)?, json)),
        Command::Streams(streams) => block_on(streams.run(Config::load(&config)?)),
        Command::Backup(backup) => block_on(backup.run(&config)),
        Command::Restore(restore) => block_on(restore.run(Config::load(&config)?)),
        Command::Export(export) => block_on(export.run(Config::load(&config)?)),
        Command::Import(import) => block_on(import.run(Config::load(&config)?)),
        Command::Erase(erase) => block_on(erase.run(Config::load(&config)?)),
        Command::Block(block) => block_on(block.block(Config::load(&config)?)),
        Command::Unblock(block) => block_on(block.unblock(Config::load(&config)?)),
        Command::Recheck(recheck) => block_on(recheck.run(Config::load(&config)?)),
        Command::Status(Report { json }) => block_on(status::run(Config::load(&config)?, json)),
        Command::Member(command) => block_on(command.run(Config::load(&config)?)),
        Command::Compact(Report { json }) => block_on(cluster::compact(Config::load(&config)?, json)),
        Command::Verify(Report { json }) => block_on(cluster::verify(Config::load(&config)?, json)),
        Command::Read(read) => block_on(read.run(&config)),
        Command::Purge(purge) => block_on(purge.run(&config)),
        Command::Serve => block_on(serve(Config::load(&config)?)),
        Command::Dev { dir } => block_on(async {
            dev::run(&dir, telemetry::start("warn", &Default::default(), "")?, prepare_daemon()?).await
        }),
    }
}

fn block_on(command: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Runtime::new()?;
    let outcome = runtime.block_on(command);
    // A DNS look-up that hangs must not hold up the exit.
    runtime.shutdown_timeout(Duration::from_secs(5));
    outcome
}

async fn serve(config: Config) -> anyhow::Result<()> {
    let (stop, metrics) =
        (prepare_daemon()?, telemetry::start("info", &config.telemetry, config.api.public_url.as_str())?);
    let key = config.read_key()?;
    let contracts = config.real_chain()?.contracts(key.address())?;
    contracts.check_settings().await?;
    let member = Member::start(&config, key, Arc::new(contracts), metrics).await?;
    if config.api.serve_stale {
        tracing::warn!("api.serve_stale is on: without a quorum, public streams may be short or show erased messages");
    }
    if !config.api.signed_reads {
        tracing::warn!("api.signed_reads is off: private streams are served to anyone");
    }
    member.run_until(stop.cancelled()).await
}

/// Allows as many open files as the system does, and returns a token that SIGINT or SIGTERM cancels.
fn prepare_daemon() -> anyhow::Result<CancellationToken> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });

    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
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
