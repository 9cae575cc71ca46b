//! What is shipped in `helm/`, `deploy/` and the install guide, run against the real programs that it is written for.

mod api_server;
mod chart;
mod compose;
mod install_guide;
mod kubernetes;
mod monitoring;
mod pods;
mod proxies;

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::ensure;

/// A path in the repository.
fn shipped(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(path)
}

/// Returns what it printed.
async fn run(command: Command) -> anyhow::Result<String> {
    let line = format!("{:?}", command.get_args().collect::<Vec<_>>());
    let output = tokio::process::Command::from(command).kill_on_drop(true).output().await?;
    let (printed, said) = (String::from_utf8(output.stdout)?, String::from_utf8_lossy(&output.stderr));
    ensure!(output.status.success(), "{line}: {}: {printed}{said}", output.status);
    Ok(printed)
}

/// The first word is the program.
fn words<S: AsRef<str>>(words: impl IntoIterator<Item = S>) -> Command {
    let mut words = words.into_iter();
    let mut command = pombal_tests::process::command(words.next().unwrap().as_ref());
    words.for_each(|word| _ = command.arg(word.as_ref()));
    command
}

/// None of the words may hold a space.
fn line(text: &str) -> Command {
    words(text.split_whitespace())
}

fn binary() -> String {
    std::env::var("POMBAL_BIN").expect("POMBAL_BIN must name the binary; `make test-deploy` sets it")
}
