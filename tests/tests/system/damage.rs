//! A member whose disk is damaged or full stops and says what to do. It never serves or spreads bad data.

use std::{
    fs::{self, File},
    io::Write,
    path::PathBuf,
};

use pombal_proto::keccak256;
use pombal_tests::{
    Bulk, Journal, Member, Protocol, Provider, Testbed, Transport,
    faults::{Site, flip_bit},
    files_under, holds,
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

/// Clients accept a body that ends early as the whole history, so only a broken transfer tells them of a failure.
#[tokio::test]
async fn storage_error_halfway_breaks_the_transfer_and_stops_the_member() {
    let testbed = Testbed::start().await;
    let mut provider = Provider::launch(&testbed, 1, Transport::Tls).await;
    let bulk = Bulk::publish(&testbed, &provider, 30 << 20).await;

    // A clean stop flushes, so that the next start applies nothing, and only a read meets the damage.
    provider.members[0].stop().await;
    flip_bit(&largest(&provider.members[0], "segments", "seg"), 0.5);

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
    // Small enough to lie in the table, so that its middle is rows and not a block that nobody reads.
    journal.add(&provider, 30, 30 << 10).await;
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
async fn a_damaged_or_cut_log_and_a_full_disk_each_stop_that_member_alone() {
    let testbed = Testbed::start().await;
    let (Site { mut provider, machines, network: _network, rpc: _rpc }, publisher) = Site::build(&testbed, 3).await;
    let mut journal = Journal::assign(&testbed, &provider, publisher).await;
    provider.start().await;
    let victim = (provider.leader().await + 1) % 3;
    journal.add(&provider, 10, 1000).await;

    let flip = |member: &Member| flip_bit(&largest(member, "log", "log"), 0.5);
    // To RocksDB alone, this looks like a write that never finished.
    let cut = |member: &Member| {
        let file = File::options().write(true).open(largest(member, "log", "log")).unwrap();
        file.set_len(file.metadata().unwrap().len() / 2).unwrap();
    };
    for damage in [&flip as &dyn Fn(&Member), &cut] {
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

#[tokio::test]
async fn a_damaged_spool_file_loses_only_what_is_damaged_counts_it_and_is_kept_aside() {
    let testbed = Testbed::start().await;
    let mut provider = Provider::launch(&testbed, 3, Transport::Plain).await;
    let mut journal = Journal::assign(&testbed, &provider, Publisher::start(&testbed).await).await;
    journal.add(&provider, 1, 100).await;
    let stream = journal.stream.clone();

    let flip_first_length = |file: &PathBuf| flip_bit(file, 0.0);
    let blank_first_record =
        |file: &PathBuf| File::options().write(true).open(file).unwrap().write_all(&[0; 100]).unwrap();
    let cut_in_half = |file: &PathBuf| {
        let file = File::options().write(true).open(file).unwrap();
        file.set_len(file.metadata().unwrap().len() / 2).unwrap();
    };
    let mut rows = 1;
    for (round, (damage, lost)) in
        [(&flip_first_length as &dyn Fn(&PathBuf), 0), (&blank_first_record, 1), (&cut_in_half, 250)]
            .into_iter()
            .enumerate()
    {
        journal.publisher.join(&stream, 0, 2).await;
        provider.members[1..].iter_mut().for_each(Member::kill);
        let survivor = &provider.members[0];
        let listens_alone = async || {
            holds!(survivor.status().await?.overlay.announced == 2 && journal.publisher.neighbours(&stream, 0) == 1)
        };
        survivor.eventually("listens alone", listens_alone).await;
        // Until then a message could also reach its log.
        let has_noticed = async || holds!(survivor.status().await?.members[0].role == "stalled");
        survivor.eventually("has noticed that the quorum is gone", has_noticed).await;
        for _ in 0..500 {
            journal.publisher.publish(&journal.note(100), &journal.key).await;
        }
        provider.wait_for_outcome("spooled", 500).await;
        // It would send its last messages again.
        std::mem::replace(&mut journal.publisher, Publisher::start(&testbed).await).stop().await;
        provider.kill();
        damage(&largest(&provider.members[0], "spool/0", "spool"));

        provider.start().await;
        provider.wait_for_voters(&[0, 1, 2]).await;
        rows += 500 - lost;
        assert_eq!(provider.agreed_history(&stream, 0, rows).await.messages.len(), rows);
        assert_eq!(provider.counted("pombal_spool_drained_total", "damaged").await.unwrap(), lost as u64);
        assert!(provider.has_logged(&["is damaged, and is kept as", &format!("lost={lost} ")]));
        assert_eq!(files_under(&provider.members[0].data_dir().join("spool/damaged")).len(), round + 1);
    }
}
