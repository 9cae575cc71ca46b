//! The commands and their arguments.

pub mod audit;
mod backup;
mod backup_place;
mod cluster;
mod doctor;
mod examples;
mod export;
mod import;
mod init;
mod inspect;
mod output;
pub mod point;
mod raw;
mod register;
mod restore;
mod serve;
mod status;
mod streams;
mod subject;
mod takedown;
mod tenants;

use std::{io::Write, path::PathBuf, time::Duration};

use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand};
use pombal_node::config::Config;

use self::output::Output;
use crate::user::{
    account, channel, dm,
    session::{Flags, Session},
};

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

/// A group of a user's commands.
#[derive(Args)]
struct User<C: Subcommand> {
    #[command(subcommand)]
    command: C,
    #[command(flatten)]
    flags: Flags,
}

#[derive(Subcommand)]
enum Command {
    /// Run a three-member provider with sample traffic on this machine alone
    Dev {
        /// Where it keeps its settings, certificates and data
        #[arg(long, default_value = "pombal-dev")]
        dir: PathBuf,
        /// Also keep a continuous backup and cold files, in a folder there that stands for a bucket
        #[arg(long)]
        bucket: bool,
    },
    /// Write a key and a settings file; without --url, it asks
    Init(init::Init),
    /// Register the provider on-chain, or change its URLs; sends only the transactions that are still needed
    Register(register::Register),
    /// Run one member
    Serve {
        /// If the member has been removed from its cluster, idle instead of exiting, so that no supervisor restarts it
        #[arg(long, env = "POMBAL_IDLE_WHEN_REMOVED")]
        idle_when_removed: bool,
    },
    /// Check the key, disk, bucket, RPC, clock, registration, DNS, certificate, overlay and cluster; exits with 1 on a failure
    Doctor(Output),
    /// Show the members and their lag, as a running member sees them
    Status(Output),
    /// List the streams, with their roles, sizes, retention and quotas
    Streams(streams::Streams),
    /// List, remove or promote members, move the leadership, or recover from a lost majority
    #[command(subcommand)]
    Member(cluster::MemberCommand),
    /// Take erased messages off every member's disk and out of the bucket now, and wait until that is done
    Compact(Output),
    /// Compare every member's rows at one log index, and the bucket's objects with them; exits with 1 if they differ
    Verify(Output),
    /// Add a backup of the running cluster to a folder or a bucket, or check those that are there
    Backup(backup::Backup),
    /// Make a new cluster in an empty data folder, from a backup or from the bucket
    Restore(restore::Restore),
    /// Write rows and tombstones to a file or a pipe
    Export(export::Export),
    /// Copy history in, from another storage node or from an export
    Import(import::Import),
    /// Print one stored message, of a private stream too
    Show(takedown::Show),
    /// Erase a row, a time range, a publisher's rows, a stream or a channel from this provider
    Erase(takedown::Erase),
    /// Stop storing a stream, a channel, an owner's streams or a publisher's messages
    Block(takedown::Block),
    /// Lift a block
    Unblock(takedown::Block),
    /// Give one stream or owner a quota of its own
    Quota(tenants::Quota),
    /// Store only for the owners that you list
    #[command(subcommand)]
    Owners(tenants::OwnersCommand),
    /// List the operators' commands that read private rows, erased or blocked
    Audit(audit::Audit),
    /// Judge the rows that are still unverified by today's chain
    Recheck(takedown::Recheck),
    /// Drop the rows of streams that are kept because so many seem deleted at once
    DropDeleted(takedown::DropDeleted),
    /// A user's key and device store, and the Pombo app's backup file
    Account(User<account::Command>),
    /// Create, join, read, write in and moderate Pombo channels
    Channel(User<channel::Command>),
    /// Create or repair the inbox that takes an account's DMs and syncs its devices
    Inbox(User<dm::InboxCommand>),
    /// Send and read direct messages
    Dm(User<dm::Command>),
    /// Bring this device and the account's others to the same state
    Sync {
        #[command(flatten)]
        sync: dm::SyncCommand,
        #[command(flatten)]
        flags: Flags,
    },
    /// Read a stream's history from its providers
    Read(raw::Read),
    /// Erase messages at every provider of a stream
    Purge(raw::Purge),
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

/// Runs the command that the process's arguments name.
pub fn run() -> anyhow::Result<()> {
    // gRPC and the bucket's client take the process's default. This fails only if there is one already.
    let _ = std::sync::Arc::unwrap_or_clone(pombal_client::tls::provider()).install_default();
    let arguments = examples::add(Cli::command()).get_matches();
    let Cli { config, command } = Cli::from_arg_matches(&arguments).unwrap_or_else(|error| error.exit());
    match command {
        Command::Inspect { file, .. } => inspect::run(file.as_deref()),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "pombal", &mut script);
            Ok(std::io::stdout().write_all(&script)?)
        }
        Command::Init(init) => init.run(&config),
        Command::Register(register) => block_on(register.run(Config::load(&config)?)),
        Command::Doctor(Output { json }) => block_on(doctor::run(Config::load(&config)?, json)),
        Command::Streams(streams) => block_on(streams.run(Config::load(&config)?)),
        Command::Backup(backup) => block_on(backup.run(&config)),
        Command::Restore(restore) => block_on(restore.run(Config::load(&config)?)),
        Command::Export(export) => block_on(export.run(Config::load(&config)?)),
        Command::Import(import) => block_on(import.run(Config::load(&config)?)),
        Command::Erase(erase) => block_on(erase.run(Config::load(&config)?)),
        Command::Block(block) => block_on(block.block(Config::load(&config)?)),
        Command::Unblock(block) => block_on(block.unblock(Config::load(&config)?)),
        Command::Show(show) => block_on(show.run(Config::load(&config)?)),
        Command::Quota(quota) => block_on(quota.run(Config::load(&config)?)),
        Command::Owners(command) => block_on(command.run(Config::load(&config)?)),
        Command::Audit(audit) => block_on(audit.run(Config::load(&config)?)),
        Command::Recheck(recheck) => block_on(recheck.run(Config::load(&config)?)),
        Command::DropDeleted(drop) => block_on(drop.run(Config::load(&config)?)),
        Command::Status(Output { json }) => block_on(status::run(Config::load(&config)?, json)),
        Command::Member(command) => block_on(command.run(Config::load(&config)?)),
        Command::Compact(Output { json }) => block_on(cluster::compact(Config::load(&config)?, json)),
        Command::Verify(Output { json }) => block_on(cluster::verify(Config::load(&config)?, json)),
        Command::Account(User { command, flags }) => {
            block_on(async { command.run(Session::new(flags, &config)).await })
        }
        Command::Channel(User { command, flags }) => {
            block_on(async { command.run(Session::new(flags, &config)).await })
        }
        Command::Inbox(User { command, flags }) => block_on(async { command.run(Session::new(flags, &config)).await }),
        Command::Dm(User { command, flags }) => block_on(async { command.run(Session::new(flags, &config)).await }),
        Command::Sync { sync, flags } => block_on(async { sync.run(Session::new(flags, &config)).await }),
        Command::Read(read) => block_on(read.run(&config)),
        Command::Purge(purge) => block_on(purge.run(&config)),
        Command::Serve { idle_when_removed } => {
            block_on(serve::serve(Config::load(&config)?, idle_when_removed)).or_else(serve::start_again_if_merged)
        }
        Command::Dev { dir, bucket } => block_on(serve::dev(&dir, bucket)),
    }
}

fn block_on(command: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Runtime::new()?;
    let outcome = runtime.block_on(command);
    // A DNS look-up that hangs must not hold up the exit.
    runtime.shutdown_timeout(Duration::from_secs(5));
    outcome
}
