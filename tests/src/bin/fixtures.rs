//! Writes a data folder, a backup and an export of this release into a new folder, with the answers that they give.
//!
//! `cli/tests/binary/fixtures.rs` opens each such folder under `tests/fixtures`. Add one whenever a format changes.

use std::{collections::BTreeMap, fs, path::PathBuf, process::Command};

use pombal_tests::{Journal, Protocol, Provider, Testbed, Transport, data_path, files_under, publisher::Publisher};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let folder = std::path::absolute(PathBuf::from(std::env::args().nth(1).expect("usage: fixtures FOLDER")))?;
    fs::create_dir(&folder)?;
    let path = |name: &str| folder.join(name).to_string_lossy().into_owned();
    let testbed = Testbed::start().await;
    let mut provider = Provider::launch(&testbed, 1, Transport::Plain).await;
    let mut journal = Journal::assign(&testbed, &provider, Publisher::start(&testbed).await).await;
    journal.add(&provider, 3, 100).await;
    // So that some rows are in table files, and the rest only in the log.
    provider.members[0].stop().await;
    provider.start().await;
    journal.add(&provider, 2, 100).await;
    let member = &provider.members[0];
    member.run("export", &[&path("before-erasure.export")]).await?;
    member.purge(&journal.key, &journal.stream, 0, &[journal.rows[1].0.target()]).await?.results();
    member.run("block", &["blocked.eth", "--yes"]).await?;
    member.run("export", &[&path("all.export")]).await?;

    let read = data_path(&journal.stream, 0, "from?fromTimestamp=0");
    let answer: serde_json::Value = member.get(Protocol::Http1, &read).await?.json()?;
    fs::write(path("answers.json"), serde_json::to_string_pretty(&BTreeMap::from([(read, answer)]))?)?;
    fs::write(path("key.txt"), &provider.account.key)?;
    member.signal(rustix::process::Signal::STOP);
    anyhow::ensure!(Command::new("cp").arg("-r").arg(member.data_dir()).arg(path("data")).status()?.success());
    member.signal(rustix::process::Signal::CONT);
    member.run("backup", &[&path("backups")]).await?;

    // RocksDB's own notes name the machine's paths, and nothing reads them.
    let is_note = |file: &PathBuf| file.file_name().is_some_and(|name| name.to_string_lossy().starts_with("LOG"));
    Ok(files_under(&folder).into_iter().filter(is_note).try_for_each(fs::remove_file)?)
}
