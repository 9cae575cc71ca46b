//! A member whose disk is damaged or full stops and says what to do. It never serves or spreads bad data.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
};

use pombal_proto::keccak256;
use pombal_tests::{
    Bulk, Journal, Member, Protocol, Provider, Testbed, Transport,
    faults::{Site, flip_bit},
    files_under,
    publisher::Publisher,
};

/// The largest file with this extension, in the data folder's subfolder whose name starts so.
fn largest(member: &Member, subfolder: &str, extension: &str) -> PathBuf {
    let is_wanted = |file: &PathBuf| {
        file.strip_prefix(member.data_dir()).unwrap().to_string_lossy().starts_with(subfolder)
            && file.extension().is_some_and(|it| it == extension)
    };
    let files = files_under(&member.data_dir()).into_iter().filter(is_wanted);
    files.max_by_key(|file| file.metadata().unwrap().len()).expect("there is no such file")
}

async fn assert_stops_as_damaged(member: &mut Member) {
    let said = member.last_words().await;
    assert!(said.contains("is damaged") && said.contains("delete everything in it but spool/"), "{said}");
}

/// What that message says to do.
fn empty_but_for_the_spool(member: &Member) {
    for entry in fs::read_dir(member.data_dir()).unwrap().map(|entry| entry.unwrap().path()) {
        if !entry.ends_with("spool") {
            fs::remove_dir_all(&entry).or_else(|_| fs::remove_file(&entry)).unwrap();
        }
    }
}

fn copy(from: &Path, to: &Path) {
    assert!(std::process::Command::new("cp").arg("-a").args([from, to]).status().unwrap().success());
}

/// Clients accept a body that ends early as the whole history, so only a broken transfer tells them of a failure.
#[tokio::test]
async fn storage_error_halfway_breaks_the_transfer_and_stops_the_member() {
    let testbed = Testbed::start().await;
    let mut provider = Provider::launch(&testbed, 1, Transport::Tls).await;
    let bulk = Bulk::publish(&testbed, &provider, 30 << 20).await;

    // A clean stop flushes, so that the rows are in table files and the log does not restore them.
    provider.members[0].stop().await;
    flip_bit(&largest(&provider.members[0], "rows", "sst"), 0.5);

    for protocol in Protocol::BOTH {
        provider.start().await;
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
        assert_stops_as_damaged(&mut provider.members[0]).await;
    }
}

#[tokio::test]
async fn a_leader_with_a_damaged_table_stops_rather_than_send_it_in_a_snapshot() {
    let testbed = Testbed::start().await;
    let mut provider = Provider::configure(&testbed, 4, Transport::Tls).await;
    provider.register(&provider.urls()).await;
    let mut journal = Journal::assign(&testbed, &provider, Publisher::start(&testbed).await).await;
    provider.list_peers(&[0, 1, 2]);
    provider.members[..3].iter_mut().for_each(Member::spawn);
    provider.wait_for_voters(&[0, 1, 2]).await;
    journal.add(&provider, 10, 100 << 10).await;
    // This purges the log, so a newcomer needs a snapshot.
    let target = journal.rows.pop().unwrap().0.target();
    provider.members[0].purge(&journal.key, &journal.stream, 0, &[target]).await.unwrap().results();
    provider.members[0].run("compact", &[]).await.unwrap();

    let leader = provider.leader().await;
    flip_bit(&largest(&provider.members[leader], "rows", "sst"), 0.5);
    provider.members[3].spawn();
    assert_stops_as_damaged(&mut provider.members[leader]).await;
    provider.members[3].wait_until_ready().await;
    // It is counted a moment after the rows can be read.
    provider.members[3].wait_for_gauge("pombal_cluster_snapshots_received_total", 1.0).await;

    empty_but_for_the_spool(&provider.members[leader]);
    provider.start().await;
    journal.assert_served(&provider).await;
}

#[tokio::test]
async fn a_damaged_cut_or_outdated_log_and_a_full_disk_each_stop_that_member_alone() {
    let testbed = Testbed::start().await;
    let (Site { mut provider, machines, network: _network, rpc: _rpc }, publisher) = Site::build(&testbed, 3).await;
    let mut journal = Journal::assign(&testbed, &provider, publisher).await;
    provider.start().await;
    let victim = (provider.leader().await + 1) % 3;
    let (folder, spare) = (provider.members[victim].data_dir(), testbed.folder().join("copy"));
    provider.members[victim].kill();
    copy(&folder, &spare);
    provider.start().await;
    journal.add(&provider, 10, 1000).await;

    let outdate = |member: &Member| {
        fs::remove_dir_all(member.data_dir()).unwrap();
        fs::rename(&spare, member.data_dir()).unwrap();
    };
    let flip = |member: &Member| flip_bit(&largest(member, "log", "log"), 0.5);
    // To RocksDB alone, this looks like a write that never finished.
    let cut = |member: &Member| {
        let file = File::options().write(true).open(largest(member, "log", "log")).unwrap();
        file.set_len(file.metadata().unwrap().len() / 2).unwrap();
    };
    for damage in [&outdate as &dyn Fn(&Member), &flip, &cut] {
        let member = &mut provider.members[victim];
        member.kill();
        damage(member);
        member.spawn();
        assert_stops_as_damaged(member).await;
        journal.add(&provider, 1, 1000).await;

        empty_but_for_the_spool(&provider.members[victim]);
        provider.start().await;
        provider.wait_for_voters(&[0, 1, 2]).await;
        journal.add(&provider, 5, 1000).await;
    }

    machines[victim].fill_disk(true);
    let note = journal.note(1000);
    journal.rows.push((note.clone(), journal.publisher.publish(&note, &journal.key).await));
    assert!(provider.members[victim].last_words().await.contains("is full; free some space"));
    journal.assert_served(&provider).await;
    machines[victim].fill_disk(false);
    provider.start().await;
    journal.add(&provider, 1, 1000).await;
    provider.members[0].run("verify", &[]).await.unwrap();
}
