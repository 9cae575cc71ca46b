//! `pombal`, a replicated storage provider for the Streamr Network.
//!
//! This crate is the part that talks to a person: arguments, prompts, tables and progress. `serve` runs the server of
//! `pombal-node`. The operator's commands reach a running cluster through `pombal-cluster`, and a user's are a
//! thin layer over `pombal-client`. A command that fails prints one line, with the cause and the cure, and exits with 1.

mod commands;
mod dev;
mod doctor;
mod import;
mod terminal;
mod user;

use std::process::ExitCode;

/// RocksDB uses it too. Under a flood of large messages, glibc's allocator holds on to three times what is in use.
#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

fn main() -> ExitCode {
    let Err(error) = commands::run() else { return ExitCode::SUCCESS };
    if terminal::is_closed_pipe(&error) {
        return ExitCode::SUCCESS;
    }
    terminal::remark(format!("error: {error:#}"));
    ExitCode::FAILURE
}
