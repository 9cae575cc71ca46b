//! History from an old node arrives whole, however badly that node behaves.

use pombal_tests::{
    Journal, Protocol, Provider, Server, Testbed, Transport, data_path,
    migration::Migration,
    old_node::{Manners, OldNode, OldRow},
    publisher::{DAY, Note, Publisher},
};
use serde_json::json;

const ROWS: usize = 6000;
const DAYS: &str = "POMBAL_RETENTION__DEFAULT_DAYS";
const FLAKY: Manners =
    Manners { truncates: 0.3, breaks: 0.1, stalls: 0.02, lacks_metadata: false, wants_signatures: false };

#[tokio::test(flavor = "multi_thread")]
async fn an_import_outlasts_a_flaky_source_and_its_own_death() {
    let testbed = Testbed::start().await;
    let mut provider = Provider::launch_with(&testbed, 3, Transport::Tls, &[(DAYS, "50")]).await;
    let mut migration = Migration::prepare(&testbed, &provider, ROWS).await;
    let (stream, url) = (migration.stream.clone(), migration.old.url.clone());
    let state = testbed.folder().join("state.json");
    let from = ["--from", &url, "--state", state.to_str().unwrap()];

    // It goes by the running members' settings, and not by its own.
    provider.set(DAYS, "180");
    assert!(provider.members[1].refusal("import", &from).await.contains("--drop-expired"));
    provider.kill();
    provider.start().await;
    migration.purge_ahead(&provider.members[0], 1500).await;
    migration.old.behave(Manners { wants_signatures: true, ..Manners::default() });
    assert!(provider.members[0].refusal("import", &from).await.contains("signed reads off"));
    migration.old.behave(Manners::default());
    provider.members[0].wait_for_declaration().await;
    let dry_run = provider.members[0].output("import", &[&from[..], &["--dry-run"]].concat()).await.unwrap();
    assert!(String::from_utf8(dry_run.stdout).unwrap().contains(&format!("{} rows to import", ROWS - 1)));
    assert!(String::from_utf8(dry_run.stderr).unwrap().contains(": invalid_signature"));
    assert_eq!(provider.members[0].report("streams", &[]).await["streams"][0]["rows"], 0);

    // An old row that also arrives live gets the old node's earlier stamp, and a new one is stored meanwhile.
    let (member, publisher, key) =
        (&provider.members[2], Publisher::start(&testbed).await, migration.owner.signing_key());
    let own = migration.old.partitions()[0].iter().find(|row| row.publisher == migration.owner.address).unwrap();
    publisher.send(&stream, 0, own.message.clone()).await;
    member.wait_for_rows(&stream, 0, 1).await;
    migration.old.behave(FLAKY);
    let has_saved = || {
        let saved = std::fs::read(member.settings_file().with_file_name("pombal-import.json")).unwrap_or_default();
        serde_json::from_slice::<serde_json::Value>(&saved).is_ok_and(|state| state["bytes"].as_u64() > Some(0))
    };
    assert_eq!(migration.import(member, &["--timeout", "1s"], has_saved).await.0, None);
    let live = Note::json(&stream, 2, json!("live"));
    let ((report, _), live) =
        tokio::join!(migration.import(member, &["--timeout", "1s"], || false), publisher.publish(&live, &key));

    let counts = &report.unwrap()["streams"][&stream];
    assert!(counts["skipped"].as_object().unwrap().keys().eq(["erased", "invalid_signature"]), "{counts}");
    let arrived = migration.assert_arrived(&provider.members[0], true).await;
    let counted = counts["stored"].as_u64().unwrap() + counts["present"].as_u64().unwrap();
    assert!((arrived..arrived + 30).contains(&(counted as usize)), "{counts}");
    assert_eq!(arrived, ROWS - migration.left_out.len());
    assert!(migration.old.faults() > 5 && !has_saved());
    assert_eq!(member.wait_for_rows(&stream, 2, ROWS / 3 + 1).await.messages.last(), Some(&live));
    member.run("verify", &[]).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn rows_from_a_plain_streamr_node_get_no_stamp() {
    let testbed = Testbed::start().await;
    let provider = Provider::launch(&testbed, 1, Transport::Plain).await;
    let migration = Migration::prepare(&testbed, &provider, 900).await;
    migration.old.behave(Manners { lacks_metadata: true, ..FLAKY });
    migration.import(&provider.members[0], &["--timeout", "1s", "--stream", &migration.stream], || false).await;
    assert_eq!(migration.assert_arrived(&provider.members[0], false).await, 899);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_second_import_finds_what_the_node_has_purged_and_erases_it_only_when_told() {
    let testbed = Testbed::start().await;
    let provider = Provider::launch(&testbed, 1, Transport::Plain).await;
    let (member, mut migration) = (&provider.members[0], Migration::prepare(&testbed, &provider, 900).await);
    let stream = migration.stream.clone();
    assert_eq!(migration.import(member, &[], || false).await.0.unwrap()["missing_at_source"], json!({}));

    let mut partitions = migration.old.partitions().to_vec();
    let is_alone = |rows: &[OldRow]| rows.iter().filter(|it| it.timestamp == rows[1].timestamp).count() == 1;
    let purged = 200 + partitions[2][199..].windows(3).position(is_alone).unwrap();
    migration.left_out.push(partitions[2].remove(purged).message);
    let whole = std::mem::replace(&mut migration.old, OldNode::start(partitions).await);
    migration.old.behave(FLAKY);
    let report = migration.import(member, &["--timeout", "1s", "--yes"], || false).await.0.unwrap();
    assert_eq!(report["missing_at_source"], json!({ &stream: 1 }));
    assert_eq!(member.report("streams", &[]).await["streams"][0]["rows"], 899);

    migration.old.behave(Manners::default());
    migration.import(member, &["--erase-missing", "--yes"], || false).await;
    migration.old = whole;
    assert_eq!(migration.assert_arrived(member, true).await, 898);
    assert_eq!(member.audit().await[0]["command"], "import");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_key_opens_private_streams_and_a_second_run_copies_and_counts_only_what_is_new() {
    let testbed = Testbed::start().await;
    let old = Provider::launch(&testbed, 1, Transport::Plain).await;
    let new = Provider::launch(&testbed, 1, Transport::Plain).await;
    let mut open = Journal::assign(&testbed, &old, Publisher::start(&testbed).await).await;
    open.add(&old, 3, 100).await;
    let (account, owner) = testbed.sdk.user(Server::None).await;
    let (key, private) = (account.signing_key(), owner.create_stream("/private", json!({ "partitions": 1 })).await);
    owner.assign(&private, old.address()).await;
    let secret = open.publisher.publish(&Note::json(&private, 0, json!("secret")), &key).await;
    old.wait_for_outcome("stored", 4).await;

    let [state, right, wrong] = ["state.json", "right.key", "wrong.key"].map(|name| testbed.folder().join(name));
    std::fs::write(&right, format!("PRIVATE_KEY=\"0x{}\"\n", hex::encode(key.secret_bytes()))).unwrap();
    std::fs::write(&wrong, "ab".repeat(32)).unwrap();
    let (member, stream) = (&new.members[0], open.stream.clone());
    let from = ["--from", &old.members[0].url, "--state", state.to_str().unwrap(), "--partitions", "1"];
    let args = [&from[..], &["--stream", &stream, "--stream", &private]].concat();
    let with = |file: &'_ std::path::Path| ["--key-file".to_owned(), file.display().to_string()];
    let [right, wrong] = [with(&right), with(&wrong)];
    assert!(member.refusal("import", &args).await.contains("pass a --key-file"));
    assert!(member.refusal("import", &[&args[..], &[&wrong[0], &wrong[1]]].concat()).await.contains("refuses the key"));

    open.add(&old, 2, 100).await;
    let counts = &member.report("import", &[&args[..], &[&right[0], &right[1]]].concat()).await["streams"];
    assert_eq!([&counts[&stream]["stored"], &counts[&stream]["present"], &counts[&private]["stored"]], [2, 3, 1]);

    // Neither is assigned to the new provider.
    assert_eq!(member.history(&stream, 0).await.unwrap().messages.len(), 5);
    let unsigned = member.get(Protocol::Http1, &data_path(&private, 0, "last?count=1")).await.unwrap();
    assert_eq!(unsigned.status, 401);
    let signed = member.signed_get(&key, &private, 0, "last?count=1&format=raw").await.unwrap();
    assert_eq!(signed.messages().unwrap(), [secret]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_place_with_more_rows_than_an_answer_holds_fails_every_run_and_holds_up_no_other_row() {
    let testbed = Testbed::start().await;
    let provider = Provider::launch(&testbed, 1, Transport::Plain).await;
    let migration = Migration::prepare(&testbed, &provider, 30).await;
    let mut partitions = migration.old.partitions().to_vec();
    let timestamp = partitions[0][0].timestamp - DAY;
    let chunk = Note { timestamp, ..Note::binary(&migration.stream, 0, vec![0; 240 << 10].into()) };
    let row = OldRow { timestamp, message: chunk.sign(&migration.owner.signing_key()), ..partitions[0][0].clone() };
    partitions[0].splice(..0, vec![OldRow { publisher: migration.owner.address.clone(), ..row }; 80]);
    let (old, state) = (OldNode::start(partitions).await, testbed.folder().join("state.json"));
    for _ in 0..2 {
        let said =
            provider.members[0].refusal("import", &["--from", &old.url, "--state", state.to_str().unwrap()]).await;
        assert!(said.contains("more than one answer may hold"), "{said}");
    }
    assert_eq!(migration.assert_arrived(&provider.members[0], true).await, 29);
}
