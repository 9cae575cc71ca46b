//! The bucket as a backup: after the loss of every disk, beside old folders, and on the way to another bucket or to none.

use pombal_tests::{
    Journal, Member, Provider, Testbed, Transport, disk_bytes,
    faults::figure,
    holds,
    publisher::Publisher,
    s3::{Front, Manners, S3},
};

use crate::common::{CHUNK_BYTES, wait_for_cold};

/// Until a restore would have everything that the member has.
async fn wait_for_backup(member: &Member) {
    // It ends once the bucket has a checkpoint, and every change up to the last erasure.
    member.run("compact", &[]).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn empty_members_wait_for_a_restore_which_keeps_erasures_and_blocks_and_copies_no_payload() {
    let testbed = Testbed::start().await;
    let s3 = S3::start(testbed.folder()).await;
    let (prefix, front) = (s3.prefix("one"), Front::start(&s3, Manners::ROUGH, 2).await);
    let mut provider = Provider::configure(&testbed, 3, Transport::Plain).await;
    provider.register(&provider.urls()).await;
    prefix.give_to(&mut provider, &front.address, "1d");
    provider.start().await;
    let mut journal = Journal::assign(&testbed, &provider, Publisher::start(&testbed).await).await;
    for bytes in [CHUNK_BYTES, 100] {
        journal.add(&provider, 4, bytes).await;
    }
    wait_for_backup(&provider.members[0]).await;

    // These are only in the changes after the checkpoint.
    journal.add(&provider, 2, CHUNK_BYTES).await;
    let member = &provider.members[1];
    let erased = [5, 1].map(|place| journal.rows.remove(place));
    member
        .purge(&journal.key, &journal.stream, 0, &erased.each_ref().map(|it| it.0.target()))
        .await
        .unwrap()
        .ok()
        .unwrap();
    member.run("block", &["spammer.eth", "--yes"]).await.unwrap();
    let before = provider.agreed_history(&journal.stream, 0, journal.rows.len()).await;
    assert!(member.refusal("restore", &["--from-bucket"]).await.contains("the cluster is running"));
    tokio::time::sleep(std::time::Duration::from_secs(10)).await;
    provider.kill();
    provider.members.iter_mut().for_each(Member::wipe);

    provider.members.iter_mut().for_each(Member::spawn);
    for member in &provider.members {
        member.wait_for_log(&["waiting for the cluster", "pombal restore --from-bucket"]).await;
        assert!(member.admin("/readyz").await.is_err());
    }
    provider.members[1].kill();
    front.take_calls();
    provider.members[1].run("restore", &["--from-bucket"]).await.unwrap();
    assert!(!front.take_calls().iter().any(|call| call.path.contains("/objects/")));
    provider.start().await;
    provider.wait_for_voters(&[0, 1, 2]).await;
    assert_eq!(provider.agreed_history(&journal.stream, 0, journal.rows.len()).await, before);
    let member = &provider.members[0];
    assert_eq!(member.report("streams", &[]).await["blocked"], serde_json::json!(["spammer.eth"]));
    journal.publisher.join(&journal.stream, 0, 2).await;
    journal.publisher.send(&journal.stream, 0, erased[1].1.clone()).await;
    journal.add(&provider, 1, CHUNK_BYTES).await;
    wait_for_backup(member).await;
    member.run("verify", &[]).await.unwrap();
    assert!(prefix.list("history").await.iter().all(|(name, _)| name.starts_with("history/2/")));
}

#[tokio::test(flavor = "multi_thread")]
async fn cold_payloads_outlast_an_old_folder_a_move_a_backup_and_the_end_of_the_bucket() {
    let testbed = Testbed::start().await;
    let s3 = S3::start(testbed.folder()).await;
    let mut provider = Provider::configure(&testbed, 1, Transport::Plain).await;
    provider.register(&provider.urls()).await;
    provider.start().await;
    let mut journal = Journal::assign(&testbed, &provider, Publisher::start(&testbed).await).await;
    journal.add(&provider, 4, CHUNK_BYTES).await;
    let restart = async |provider: &mut Provider, prefix: &str, cold_after: &str| {
        if provider.members[0].is_started() {
            provider.members[0].stop().await;
        }
        s3.prefix(prefix).give_to(provider, &s3.address, cold_after);
        provider.start().await;
    };
    restart(&mut provider, "one", "1s").await;
    wait_for_cold(&provider.members[0], &journal).await;

    // The old folder names an object that has been rewritten since, and knows of neither the purge nor the newer rows.
    provider.members[0].copy_folder();
    provider.start().await;
    journal.add(&provider, 2, CHUNK_BYTES).await;
    journal.add(&provider, 2, 100).await;
    let (erased, _) = journal.rows.remove(1);
    provider.members[0].purge(&journal.key, &journal.stream, 0, &[erased.target()]).await.unwrap().ok().unwrap();
    wait_for_backup(&provider.members[0]).await;
    provider.members[0].put_back_folder();
    // It would offer its last messages again.
    std::mem::replace(&mut journal.publisher, Publisher::start(&testbed).await).stop().await;
    provider.start().await;
    provider.members[0].wait_for_log(&["merged the bucket's backup", "added_rows=4", "erased_rows=1"]).await;
    journal.assert_served(&provider).await;
    wait_for_cold(&provider.members[0], &journal).await;

    provider.set("POMBAL_BUCKET__MOVE_FROM", &s3.prefix("one").url);
    restart(&mut provider, "two", "1s").await;
    journal.assert_served(&provider).await;
    provider.members[0].run("verify", &[]).await.unwrap();
    provider.members[0].unset("POMBAL_BUCKET__MOVE_FROM");
    restart(&mut provider, "two", "1s").await;
    journal.assert_served(&provider).await;

    // A backup holds cold payloads and local ones, and a second one copies neither again.
    restart(&mut provider, "two", "1d").await;
    journal.add(&provider, 1, CHUNK_BYTES).await;
    let (member, backups) = (&provider.members[0], s3.prefix("backups").url);
    assert!(member.refusal("backup", &[&s3.prefix("two/backups").url]).await.contains("lie within each other"));
    assert!(member.report("backup", &[&backups]).await["bytes_copied"].as_u64().unwrap() > 6 * CHUNK_BYTES as u64);
    assert!(member.report("backup", &[&backups]).await["bytes_copied"].as_u64().unwrap() < CHUNK_BYTES as u64);
    member.run("backup", &[&backups, "--check"]).await.unwrap();
    provider.members[0].wipe();
    assert!(provider.members[0].refusal("restore", &[&backups]).await.contains("--from-bucket"));
    s3.prefix("three").give_to(&mut provider, &s3.address, "1d");
    provider.members[0].run("restore", &[&backups]).await.unwrap();
    assert!(disk_bytes(&provider.members[0].data_dir().join("segments")) < 2 * CHUNK_BYTES as u64);
    provider.start().await;
    journal.assert_served(&provider).await;
    let folder = testbed.folder().join("backups").to_string_lossy().into_owned();
    provider.members[0].run("backup", &[&folder]).await.unwrap();

    restart(&mut provider, "three", "never").await;
    let member = &provider.members[0];
    member.eventually("has brought everything back", async || holds!(figure(member, "cold_bytes").await? == 0)).await;
    provider.members[0].stop().await;
    provider.members[0].unset("POMBAL_BUCKET__");
    provider.start().await;
    journal.assert_served(&provider).await;

    provider.members[0].wipe();
    provider.members[0].run("restore", &[&folder]).await.unwrap();
    provider.start().await;
    journal.assert_served(&provider).await;
    provider.members[0].run("verify", &[]).await.unwrap();
}
