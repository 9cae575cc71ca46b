//! A damaged disk never passes for a short history.

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use pombal_proto::keccak256;
use pombal_tests::{Bulk, Protocol, Provider, Testbed, Transport};

/// Clients accept a body that ends early as the whole history, so only a broken transfer tells them of a failure.
#[tokio::test]
async fn storage_error_halfway_breaks_the_transfer() {
    let testbed = Testbed::start().await;
    let mut provider = Provider::launch(&testbed, 1, Transport::Tls).await;
    let bulk = Bulk::publish(&testbed, &provider, 30 << 20).await;

    // A clean stop flushes, so that the rows are in table files and the log does not restore them.
    provider.members[0].stop().await;
    let (size, table) = largest_table(&provider.members[0].data_dir());
    assert!(size > 4 << 20, "{} is too small to hold the messages", table.display());
    File::options().write(true).open(table).unwrap().write_all_at(&[0x55; 4096], size / 2).unwrap();
    provider.start().await;

    for protocol in Protocol::BOTH {
        let mut download = bulk.download(&provider.members[0], protocol).await;
        let mut received = Vec::new();
        let end = loop {
            match download.next_message().await {
                Ok(Some(message)) => received.push(keccak256(&message)),
                end => break end,
            }
        };
        let progress = format!("{} of {} messages over {protocol:?}", received.len(), bulk.hashes.len());
        assert!(end.is_err(), "the transfer ended cleanly after {progress}");
        assert!((1..bulk.hashes.len()).contains(&received.len()), "it broke, but after {progress}");
        assert!(bulk.hashes.starts_with(&received), "damaged bytes were among the {progress}");
    }
}

/// The size and path of the rows database's largest table file.
fn largest_table(data_dir: &Path) -> (u64, PathBuf) {
    let entries = |folder: &Path| fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path());
    let is_rows = |path: &PathBuf| path.file_name().unwrap().to_string_lossy().starts_with("rows");
    let mut unvisited: Vec<_> = entries(data_dir).filter(is_rows).collect();
    let mut tables = Vec::new();
    while let Some(path) = unvisited.pop() {
        unvisited.extend(entries(&path));
        if path.extension().is_some_and(|extension| extension == "sst") {
            tables.push((path.metadata().unwrap().len(), path));
        }
    }
    tables.into_iter().max().expect("the rows database has no table file")
}
