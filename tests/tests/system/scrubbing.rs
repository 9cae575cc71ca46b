//! An erased message leaves every file.

use std::{fs, path::PathBuf, process::Stdio, time::Duration};

use anyhow::ensure;
use pombal_tests::{
    Journal, Member, Protocol, Provider, SmallDisk, TIMEOUT, Testbed, Transport, data_path, eventually, files_holding,
    files_under, holds,
    publisher::{DAY, Note, Publisher, now},
    random_bytes,
};

use crate::common::wait_for_failure;

const CHUNK_BYTES: usize = 240 << 10;

/// RocksDB breaks its log into blocks, so one piece of the content might straddle two.
fn files_with(member: &Member, note: &Note) -> Vec<PathBuf> {
    note.content.chunks(48).take(2).flat_map(|piece| files_holding(&member.data_dir(), piece)).collect()
}

/// Erases a row that is in table files and one that is in memory, while member 2 is down.
async fn erase_behind_a_members_back(testbed: &Testbed, within: &str) -> (Provider, Journal, Vec<Note>) {
    let mut provider = Provider::configure(testbed, 3, Transport::Tls).await;
    provider.set("POMBAL_ERASURE__WITHIN", within);
    provider.register(&provider.urls()).await;
    let mut journal = Journal::assign(testbed, &provider, Publisher::start(testbed).await).await;
    provider.start().await;
    journal.add(&provider, 24, 200 << 10).await;
    for member in 0..3 {
        provider.members[member].stop().await;
        provider.start().await;
    }
    journal.add(&provider, 3, 1000).await;
    let erased = vec![journal.rows.remove(25).0, journal.rows.remove(20).0];
    for (member, note) in provider.members.iter().flat_map(|member| erased.iter().map(move |note| (member, note))) {
        assert!(!files_with(member, note).is_empty(), "the search cannot find even what is there");
    }

    provider.members[2].kill();
    let targets: Vec<_> = erased.iter().map(Note::target).collect();
    let reply = provider.members[0].purge(&journal.key, &journal.stream, 0, &targets).await.unwrap();
    assert_eq!(reply.results(), ["deleted"; 2]);
    (provider, journal, erased)
}

fn leftovers(members: &[Member], erased: &[Note]) -> Vec<PathBuf> {
    members.iter().flat_map(|member| erased.iter().flat_map(|note| files_with(member, note))).collect()
}

#[tokio::test]
async fn compact_leaves_an_erased_message_in_no_file_whatever_holds_it() {
    let testbed = Testbed::start().await;
    let (mut provider, mut journal, mut erased) = erase_behind_a_members_back(&testbed, "24h").await;
    let output = provider.members[0].output("compact", &[]).await.unwrap();
    assert_eq!(output.status.code(), Some(1), "it must not claim success while a member is down: {output:?}");
    assert_eq!(leftovers(&provider.members[..2], &erased), [""; 0].map(PathBuf::from));
    assert!(!leftovers(&provider.members[2..], &erased).is_empty());

    // A message that only member 0's spool holds, and that is erased before it ever becomes a row.
    provider.members[1].kill();
    let spooled = journal.note(1000);
    provider.members[0]
        .eventually("is the only listener", async || {
            ensure!(journal.publisher.neighbours(&journal.stream, 0) == 1, "it is not");
            Ok(())
        })
        .await;
    journal.publisher.publish(&spooled, &journal.key).await;
    provider.wait_for_outcome("spooled", 1).await;
    provider.members[0].kill();
    assert!(files_with(&provider.members[0], &spooled).iter().any(|file| file.extension().unwrap() == "spool"));
    provider.members[1..].iter_mut().for_each(Member::spawn);
    provider.members[1].wait_until_ready().await;
    provider.members[2].wait_until_ready().await;
    provider.members[1].purge(&journal.key, &journal.stream, 0, &[spooled.target()]).await.unwrap().results();
    erased.push(spooled);

    // A reader that has stalled on a view from before a purge.
    provider.start().await;
    journal.add(&provider, 60, 200 << 10).await;
    let path = data_path(&journal.stream, 0, "from?fromTimestamp=0&format=raw");
    let _stalled = provider.members[1].open(Protocol::Http2, &path).await.unwrap();
    erased.push(journal.rows.pop().unwrap().0);
    provider.members[2].purge(&journal.key, &journal.stream, 0, &[erased[3].target()]).await.unwrap().results();

    provider.members[2].run("compact", &[]).await.unwrap();
    assert_eq!(leftovers(&provider.members, &erased), [""; 0].map(PathBuf::from));
    journal.assert_served(&provider).await;
    provider.members[0].run("verify", &[]).await.unwrap();
}

#[tokio::test]
async fn erasure_within_alone_clears_every_member_including_one_that_was_down() {
    let testbed = Testbed::start().await;
    let (mut provider, mut journal, erased) = erase_behind_a_members_back(&testbed, "2s").await;
    for members in [0..2, 0..3] {
        eventually("the bytes are in no file", async || {
            let files = leftovers(&provider.members[members.clone()], &erased);
            ensure!(files.is_empty(), "they are in {files:?}");
            Ok(())
        })
        .await;
        provider.start().await;
    }

    // Publishing it again does not put it back into the log.
    journal.publisher.join(&journal.stream, 0, 2).await;
    journal.publisher.publish(&erased[0], &journal.key).await;
    provider.wait_for_outcome("erased", 2).await;
    assert_eq!(leftovers(&provider.members, &erased), [""; 0].map(PathBuf::from));
    journal.add(&provider, 1, 1000).await;
}

#[tokio::test]
async fn a_leader_that_steps_down_while_a_follower_holds_up_its_scrub_still_finishes_it() {
    let testbed = Testbed::start().await;
    let provider = Provider::launch_with(&testbed, 3, Transport::Plain, &[("POMBAL_ERASURE__WITHIN", "2s")]).await;
    let mut journal = Journal::assign(&testbed, &provider, Publisher::start(&testbed).await).await;
    journal.add(&provider, 3, 1000).await;
    let erased = journal.rows.remove(0).0;
    let first = provider.leader().await;
    let [leader, frozen, successor] = [0, 1, 2].map(|offset| &provider.members[(first + offset) % 3]);
    assert!(!files_with(leader, &erased).is_empty(), "the search cannot find even what is there");

    // The entry stays in flight to this member, so the leader has to keep it in the log.
    frozen.signal(rustix::process::Signal::STOP);
    leader.purge(&journal.key, &journal.stream, 0, &[erased.target()]).await.unwrap().results();
    // The scrub begins after one second.
    tokio::time::sleep(Duration::from_secs(2)).await;
    let transfer = ["transfer-leader", &successor.cluster_address];
    successor.eventually("takes the lead", async || successor.run("member", &transfer).await).await;
    frozen.signal(rustix::process::Signal::CONT);

    leader.eventually("has the bytes in no file", async || holds!(files_with(leader, &erased).is_empty())).await;
    leader.run("compact", &[]).await.unwrap();
    journal.assert_served(&provider).await;
}

/// Leaves this much free, with a file in the data folder.
fn fill_disk(member: &Member, free_bytes: u64) {
    let filler = member.data_dir().join("filler");
    let _ = fs::remove_file(&filler);
    let space = rustix::fs::statvfs(member.data_dir()).unwrap();
    fs::write(filler, vec![1; (space.f_bavail * space.f_frsize).saturating_sub(free_bytes) as usize]).unwrap();
}

/// `make test-long` makes the disk a GiB.
#[tokio::test]
async fn a_scrub_fits_the_reserve_of_a_full_disk_and_one_that_cannot_is_reported() {
    let disk_bytes = std::env::var("DISK_MIB").map_or(256, |size| size.parse::<u64>().unwrap()) << 20;
    let testbed = Testbed::start_to_wait().await;
    let mut provider = Provider::configure(&testbed, 1, Transport::Plain).await;
    // Otherwise the log and its write buffers would take much of the disk, and a scrub would make room by purging it.
    provider.set("POMBAL_STORAGE__LOG_KEEP", "2MiB");
    provider.set("POMBAL_MEMORY__LIMIT", "256MiB");
    let _disk = SmallDisk::create(&provider.members[0].data_dir(), disk_bytes).await;
    provider.register(&provider.urls()).await;
    provider.start().await;
    let journal = Journal::assign(&testbed, &provider, Publisher::start(&testbed).await).await;
    let (stream, member, marker) = (&journal.stream, &provider.members[0], random_bytes(48));
    // Odd, so that both sizes get marks.
    let marked_step = (disk_bytes / CHUNK_BYTES as u64 / 28) | 1;
    let (mut marked, mut plain, mut sent, mut refused, mut full_steps) = (Vec::new(), Vec::new(), 0, 0, 0);
    // A refusal may come from files that are about to go, so the disk is full once there have been many.
    for number in 0.. {
        // In turn a chunk, which goes to a segment, and as much in rows that go to table files.
        let count = if number % 2 == 0 { 1 } else { 8 };
        let mut targets = Vec::new();
        for place in 0..count {
            let mark = if number % marked_step == 0 && place == 0 { &marker[..] } else { &[] };
            let content = [mark, &random_bytes(CHUNK_BYTES / count)].concat();
            // Out of order, so that the files overlap.
            let note =
                Note { timestamp: now() - rand::random_range(0..100 * DAY), ..Note::binary(stream, 0, content.into()) };
            journal.publisher.publish(&note, &journal.key).await;
            if mark.is_empty() { &mut targets } else { &mut marked }.push(note.target());
        }
        sent += count as u64;
        let counts =
            async || [provider.outcomes("stored").await.unwrap(), provider.outcomes("disk_reserve").await.unwrap()];
        let is_settled = async { while counts().await.iter().sum::<u64>() < sent {} };
        tokio::time::timeout(TIMEOUT, is_settled).await.unwrap();
        match counts().await[1] {
            same if same == refused => plain.extend(targets.first()),
            _ if full_steps == 100 => break,
            more => {
                (refused, full_steps) = (more, full_steps + 1);
                tokio::time::sleep(Duration::from_millis(30)).await;
            }
        }
    }
    assert!((plain.len() * CHUNK_BYTES) as u64 > disk_bytes / 2, "only {} steps fit", plain.len());

    // Smaller streams may go on until only half of the reserve is left.
    let half_the_reserve = member.gauge("pombal_disk_reserve_bytes").await.unwrap() as u64 / 2;
    fill_disk(member, half_the_reserve);
    let holders = files_holding(&member.data_dir(), &marker);
    let count = |kind: &str| holders.iter().filter(|file| file.extension().is_some_and(|it| it == kind)).count();
    assert!(count("sst") > 4 && count("seg") > 0, "the rows are not scattered: {holders:?}");
    member.purge(&journal.key, stream, 0, &marked).await.unwrap().results();
    member.run("compact", &[]).await.unwrap();
    assert!(files_holding(&member.data_dir(), &marker).is_empty() && !member.has_ended());

    // Someone else fills the disk. The member stays up, says so, and scrubs as soon as there is room.
    provider.members[0].stop().await;
    provider.set("POMBAL_ERASURE__WITHIN", "4s");
    // Its steps grow with the reserve, so there can be too little room for one and still enough for the log.
    provider.set("POMBAL_DISK__RESERVE", &(disk_bytes / 2).to_string());
    provider.start().await;
    let member = &provider.members[0];
    fill_disk(member, half_the_reserve / 2);
    member.purge(&journal.key, stream, 0, &plain[..1]).await.unwrap().results();
    let output = member.output("compact", &[]).await.unwrap();
    let said = String::from_utf8(output.stdout).unwrap();
    assert!(!output.status.success() && said.contains("of free disk space"), "{said}");
    wait_for_failure(member, &["erased messages have been on the disk", "erasure.within is 4s"]).await;
    let age = async || member.gauge("pombal_erasure_unscrubbed_seconds").await;
    member.eventually("exports the age", async || holds!(age().await? > 4.0)).await;
    fill_disk(member, u64::MAX);
    member.wait_for_gauge("pombal_erasure_unscrubbed_seconds", 0.0).await;
}

#[tokio::test]
async fn a_backup_that_has_stalled_does_not_keep_erased_messages_on_the_disk() {
    let testbed = Testbed::start().await;
    let provider = Provider::launch_with(&testbed, 1, Transport::Plain, &[("POMBAL_ERASURE__WITHIN", "4s")]).await;
    let mut journal = Journal::assign(&testbed, &provider, Publisher::start(&testbed).await).await;
    for _ in 0..4 {
        journal.add(&provider, 50, CHUNK_BYTES).await;
    }
    let (member, erased) = (&provider.members[0], &journal.rows[0].0);
    let backup = member.pombal("backup").arg(testbed.folder().join("backups")).stderr(Stdio::piped()).spawn().unwrap();
    let signal = |signal| rustix::process::kill_process(rustix::process::Pid::from_child(&backup), signal).unwrap();
    let scratch = member.data_dir().join("scratch");
    while files_under(&scratch).is_empty() {
        tokio::task::yield_now().await;
    }
    signal(rustix::process::Signal::STOP);

    member.purge(&journal.key, &journal.stream, 0, &[erased.target()]).await.unwrap().results();
    assert!(!files_with(member, erased).is_empty() && !files_under(&scratch).is_empty());
    member.wait_for_log(&["took erased messages off the disk"]).await;
    assert_eq!(files_with(member, erased), [""; 0].map(PathBuf::from));
    signal(rustix::process::Signal::CONT);
    let ended = tokio::task::spawn_blocking(move || backup.wait_with_output()).await.unwrap().unwrap();
    assert!(!ended.status.success());
}
