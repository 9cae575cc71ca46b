//! An erased message leaves every file.

use std::path::PathBuf;

use anyhow::ensure;
use pombal_tests::{
    Journal, Member, Protocol, Provider, Testbed, Transport, data_path, eventually, files_holding,
    publisher::{Note, Publisher},
};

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
