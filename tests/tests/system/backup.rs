//! Backups and exports: what goes out comes back the same, and what is damaged is refused.

use std::{cell::Cell, fs, process::Stdio, time::Duration};

use anyhow::ensure;
use pombal_tests::{
    History, Journal, Member, Protocol, Provider, Testbed, Transport, data_path, faults::flip_bit, files_holding,
    files_under, publisher::Publisher,
};

fn prefix(history: &History, count: usize) -> History {
    History { messages: history.messages[..count].to_vec(), stored_at: history.stored_at[..count].to_vec() }
}

async fn backup_names(member: &Member, dir: &str) -> Vec<String> {
    let report = member.report("backup", &[dir, "--check"]).await;
    report["backups"].as_array().unwrap().iter().map(|it| it["name"].as_str().unwrap().to_owned()).collect()
}

#[tokio::test]
async fn a_restore_applies_every_later_erasure_and_block_that_it_can_find() {
    let testbed = Testbed::start().await;
    let mut provider = Provider::launch(&testbed, 1, Transport::Plain).await;
    let mut journal = Journal::assign(&testbed, &provider, Publisher::start(&testbed).await).await;
    journal.add(&provider, 5, 1000).await;
    journal.publisher.stop().await;
    let [dir, export, survivor] =
        ["backups", "erasures", "survivor"].map(|name| format!("{}/{name}", testbed.folder().display()));
    let member = &mut provider.members[0];
    let first = member.report("backup", &[&dir]).await["name"].as_str().unwrap().to_owned();

    // Each of the three sources is the first to know of one purge and one block.
    let owners = ["1", "2", "3"].map(|digit| format!("0x{}", digit.repeat(40)));
    let take_down = async |member: &Member, number: usize| {
        let purged = member.purge(&journal.key, &journal.stream, 0, &[journal.rows[number].0.target()]).await;
        assert_eq!(purged.unwrap().results(), ["deleted"]);
        member.run("block", &[&owners[number], "--owner", "--yes"]).await.unwrap();
    };
    take_down(member, 0).await;
    let second = member.report("backup", &[&dir]).await;
    take_down(member, 1).await;
    member.run("export", &["--tombstones-only", &export]).await.unwrap();
    take_down(member, 2).await;
    member.kill();
    fs::rename(member.data_dir(), &survivor).unwrap();

    let missing = member.refusal("restore", &[&dir, "--erasures", &format!("{export}-typo")]).await;
    assert!(missing.contains("erasures-typo") && !member.data_dir().exists(), "{missing}");
    let restore = member.pombal("restore");
    let words: Vec<_> =
        restore.get_args().skip_while(|word| *word != "--").skip(1).map(|word| word.to_str().unwrap()).collect();
    let on_a_terminal = format!("echo no | script -qec '{} {dir}' /dev/null", words.join(" "));
    let shown = std::process::Command::new("sh").args(["-c", &on_a_terminal]).output().unwrap().stdout;
    let shown = String::from_utf8(shown).unwrap();
    assert!(shown.contains("known until") && shown.contains("to go ahead") && !member.data_dir().exists(), "{shown}");

    let sources = [vec![], vec!["--erasures", &export], vec!["--erasures", &export, "--erasures", &survivor]];
    for (known, extra) in (1..).zip(sources) {
        let output = member.output("restore", &[&[&*dir, "--backup", &first], &extra[..]].concat()).await.unwrap();
        let [printed, said] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert!(
            printed.contains(&format!("Erased {known} of the backup's rows, and applied {known} later")),
            "{printed}{said}"
        );
        if extra.is_empty() {
            let to_the_second = second["name"].as_str().unwrap()[..17].to_owned();
            assert!(said.replace(':', "").contains(&format!("known until {to_the_second}")), "{said}");
        }
        member.spawn();
        let served = member.eventually("serves", async || member.history(&journal.stream, 0).await).await.messages;
        assert!(served.iter().eq(journal.rows[known..].iter().map(|(_, message)| message)));
        assert_eq!(member.report("streams", &[]).await["blocked"], serde_json::json!(owners[..known]));
        // An export carries no audit records.
        let commands: Vec<_> = member.audit().await.iter().map(|record| record["command"].clone()).collect();
        let later = if known == 3 { &["block", "block"][..] } else { &[] };
        assert_eq!(commands, [&["backup", "block", "backup"], later, &["restore"]].concat());
        member.run("compact", &[]).await.unwrap();
        assert_eq!(files_holding(&member.data_dir(), &journal.rows[0].0.content[..48]).len(), 0);
        member.wipe();
    }

    // A cluster that is founded empty gets the blocks from an import, and keeps the earlier backups only for a while.
    provider.start().await;
    let member = &provider.members[0];
    assert!(member.refusal("import", &[&export]).await.contains(&format!("blocks {}, {}", owners[0], owners[1])));
    member.run("import", &[&export, "--yes"]).await.unwrap();
    assert_eq!(member.report("streams", &[]).await["blocked"], serde_json::json!(owners[..2]));
    let said = member.output("backup", &[&dir, "--keep", "1"]).await.unwrap().stderr;
    assert!(String::from_utf8(said).unwrap().contains("backups of another cluster"));
    assert_eq!(backup_names(member, &dir).await.len(), 3);
    provider.kill();
    assert!(provider.members[0].refusal("restore", &[&dir]).await.contains("--backup"));
    provider.start().await;
    let member = &provider.members[0];
    member.run("backup", &[&dir, "--keep", "1", "--keep-other", "1ms"]).await.unwrap();
    assert_eq!(backup_names(member, &dir).await.len(), 1);
    assert_eq!(files_holding(dir.as_ref(), &journal.rows[0].0.content[..48]).len(), 0);
}

#[tokio::test]
async fn a_backup_taken_under_load_outlives_every_disk() {
    let testbed = Testbed::start().await;
    let mut provider = Provider::launch(&testbed, 3, Transport::Tls).await;
    let mut journal = Journal::assign(&testbed, &provider, Publisher::start(&testbed).await).await;
    let (folder, tombstones) = (testbed.folder().join("backups"), testbed.folder().join("erasures"));
    let (dir, stream) = (folder.to_str().unwrap(), journal.stream.clone());
    journal.add(&provider, 20, 200 << 10).await;
    assert!(provider.members[0].report("backup", &[dir]).await["bytes_copied"].as_u64().unwrap() > 4_000_000);

    let (sent, is_over) = (Cell::new(20), Cell::new(false));
    let load = async {
        while !is_over.get() {
            journal.publisher.publish(&journal.note(100), &journal.key).await;
            sent.set(sent.get() + 1);
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    let backing_up = async {
        let before = provider.members[0]
            .eventually("has rows of the load", async || {
                let messages = provider.members[0]
                    .get(Protocol::Http1, &data_path(&stream, 0, "last?count=9999&format=raw"))
                    .await?
                    .messages()?;
                ensure!(messages.len() >= 30);
                Ok(messages)
            })
            .await;
        let report = provider.members[0].report("backup", &[dir]).await;
        is_over.set(true);
        (before, report)
    };
    let ((), (before, second)) = tokio::join!(load, backing_up);
    assert!(second["bytes_copied"].as_u64().unwrap() < 1_000_000, "it is not incremental: {second}");
    let after = provider.agreed_history(&stream, 0, sent.get()).await;
    assert!(provider.members[1].refusal("restore", &[dir]).await.contains("the cluster is running"));
    provider.members[0].purge(&journal.key, &stream, 0, &[journal.rows[0].0.target()]).await.unwrap().results();
    provider.members[0].run("export", &["--tombstones-only", tombstones.to_str().unwrap()]).await.unwrap();

    journal.publisher.stop().await;
    provider.kill();
    assert!(provider.members[1].refusal("restore", &[dir]).await.contains("is not empty"));
    provider.members.iter_mut().for_each(|member| member.wipe());
    let largest = files_under(&folder).into_iter().max_by_key(|file| file.metadata().unwrap().len()).unwrap();
    let (sound, member) = (fs::read(&largest).unwrap(), &provider.members[1]);
    flip_bit(&largest, 0.9);
    let damage = format!("is damaged in the MiB that starts at byte {}", (sound.len() * 9 / 10) >> 20 << 20);
    assert!(member.refusal("backup", &[dir, "--check"]).await.contains(&damage));
    assert!(member.refusal("restore", &[dir]).await.contains(&damage));
    fs::write(&largest, &sound[..1000]).unwrap();
    assert!(member.refusal("restore", &[dir]).await.contains("ends at byte 1000"));
    assert!(!member.data_dir().exists());
    fs::write(&largest, sound).unwrap();
    assert_eq!(member.report("backup", &[dir, "--check"]).await["backups"].as_array().unwrap().len(), 2);

    member.run("restore", &[dir]).await.unwrap();
    provider.start().await;
    provider.wait_for_voters(&[0, 1, 2]).await;
    let restored = provider.agreed_history(&stream, 0, before.len()).await;
    assert_eq!(prefix(&restored, 20), prefix(&after, 20));
    let rows = |history: &History| history.messages.iter().cloned().zip(history.stored_at.clone()).collect::<Vec<_>>();
    assert!(
        before.iter().all(|message| restored.messages.contains(message)),
        "a row from before the backup is missing"
    );
    assert!(rows(&restored).iter().all(|row| rows(&after).contains(row)), "a row has changed");

    assert!(provider.members[2].refusal("import", &[tombstones.to_str().unwrap()]).await.contains("erase 1 rows"));
    provider.members[2].run("import", &[tombstones.to_str().unwrap(), "--yes"]).await.unwrap();
    assert_eq!(provider.members[0].history(&stream, 0).await.unwrap().messages[0], journal.rows[1].1);
    provider.members[0].run("verify", &[]).await.unwrap();

    // The restored cluster goes on with its predecessor's series of backups.
    provider.members[0].run("backup", &[dir, "--keep", "2"]).await.unwrap();
    let names = backup_names(&provider.members[0], dir).await;
    assert!(names.len() == 2 && names[0] == second["name"], "{names:?}");
    // Nothing is removed while a backup's list of files cannot be read, and the run says so.
    fs::write(folder.join("torn.backup"), "").unwrap();
    let held = files_under(&folder);
    let said = provider.members[0].refusal("backup", &[dir, "--keep", "1"]).await;
    assert!(said.contains("no old one was removed") && said.contains("torn.backup"), "{said}");
    assert!(held.iter().all(|file| file.exists()));
    fs::write(folder.join("notes.txt"), "").unwrap();
    assert!(provider.members[0].refusal("backup", &[dir]).await.contains("holds other files"));
}

#[tokio::test]
async fn an_export_moves_rows_and_tombstones_through_a_pipe_and_a_damaged_one_changes_nothing() {
    let testbed = Testbed::start().await;
    let mut provider = Provider::launch(&testbed, 1, Transport::Plain).await;
    let mut journal = Journal::assign(&testbed, &provider, Publisher::start(&testbed).await).await;
    let mut other = Journal::assign(&testbed, &provider, Publisher::start(&testbed).await).await;
    journal.add(&provider, 12, 200 << 10).await;
    other.add(&provider, 1, 100).await;
    let (erased, erased_bytes) = journal.rows.remove(3);
    provider.members[0].purge(&journal.key, &journal.stream, 0, &[erased.target()]).await.unwrap().results();
    let before = provider.members[0].history(&journal.stream, 0).await.unwrap();
    let file = testbed.folder().join("history");
    let path = file.to_str().unwrap();
    provider.members[0].run("export", &[path, "--stream", &journal.stream]).await.unwrap();
    assert!(provider.members[0].refusal("export", &[path]).await.contains("exists already"));
    let everything = provider.members[0].output("export", &[]).await.unwrap().stdout;

    // They would send their last messages again.
    journal.publisher.stop().await;
    other.publisher.stop().await;
    provider.members[0].wipe();
    provider.start().await;
    let (member, sound) = (&provider.members[0], fs::read(&file).unwrap());
    member.wait_until_assigned(&journal.stream, 0).await;
    flip_bit(&file, 0.99);
    assert!(member.refusal("import", &[path]).await.contains("is damaged in record 12, which starts at byte 20"));
    fs::write(&file, &sound[..sound.len() - 1]).unwrap();
    assert!(member.refusal("import", &[path]).await.contains("is cut short in record 13"));
    assert_eq!(member.history(&journal.stream, 0).await.unwrap().messages.len(), 0);

    fs::write(&file, sound).unwrap();
    let mut cat = std::process::Command::new("cat").arg(&file).stdout(Stdio::piped()).spawn().unwrap();
    let mut import = tokio::process::Command::from(member.pombal("import"));
    assert!(import.arg("-").stdin(cat.stdout.take().unwrap()).output().await.unwrap().status.success());
    cat.wait().unwrap();
    assert_eq!(member.history(&journal.stream, 0).await.unwrap(), before);
    assert_eq!(member.history(&other.stream, 0).await.unwrap().messages.len(), 0);
    fs::write(&file, everything).unwrap();
    assert_eq!(member.report("import", &[path]).await["streams"][&journal.stream]["present"], 11);
    other.assert_served(&provider).await;

    Publisher::start(&testbed).await.send(&journal.stream, 0, erased_bytes).await;
    provider.wait_for_outcome("erased", 1).await;
}
