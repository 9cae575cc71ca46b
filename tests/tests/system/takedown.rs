//! The operator erases, blocks and rechecks.

use pombal_proto::SigningKey;
use pombal_tests::{
    Journal, Provider, Server, Testbed, Transport, files_holding, holds,
    publisher::{Note, Publisher},
    rpc_proxy::{Fault, RpcProxy},
    signed::throwaway_key,
};
use serde_json::{Value, json};

#[tokio::test]
async fn rows_publishers_and_streams_are_erased_for_good_and_a_block_keeps_new_ones_out() {
    let testbed = Testbed::start().await;
    let provider = Provider::launch(&testbed, 3, Transport::Tls).await;
    let (owner, publisher) = (testbed.sdk.new_account().await, Publisher::start(&testbed).await);
    let streams = owner.create_open_streams(&testbed, "open", 1, 1).await;
    owner.assign(&testbed, &streams, &provider).await;
    let (stream, member, [alice, bob]) = (&streams[0], &provider.members[1], [throwaway_key(), throwaway_key()]);
    let notes = [0, 1, 2].map(|number| Note::json(stream, 0, json!(format!("secret {number}"))));
    let mut sent = Vec::new();
    for (note, key) in [(0, &alice), (1, &alice), (1, &bob), (2, &bob)] {
        sent.push(publisher.publish(&notes[note], key).await);
    }
    provider.agreed_history(stream, 0, 4).await;
    let left = async || provider.agreed_history(stream, 0, 0).await.messages;

    let asked = member.refusal("erase", &[stream, "--publisher", &bob.address().to_string()]).await;
    assert!(asked.contains("erases 2 rows") && asked.contains("--yes") && left().await.len() == 4, "{asked}");
    member.run("erase", &[stream, "--publisher", &bob.address().to_string(), "--yes"]).await.unwrap();
    assert_eq!(left().await, sent[..2]);
    assert!(provider.has_logged(&["erased rows for the operator", stream, "rows=2"]));
    member.run("erase", &[stream, "--at", &notes[0].timestamp.to_string(), "--yes"]).await.unwrap();
    assert_eq!(left().await, sent[1..2]);
    member.run("erase", &[stream, "--yes"]).await.unwrap();
    member.run("compact", &[]).await.unwrap();
    for member in &provider.members {
        assert_eq!(files_holding(&member.data_dir(), b"secret "), [] as [std::path::PathBuf; 0]);
    }
    publisher.publish(&notes[2], &bob).await;
    provider.wait_for_outcome("erased", 1).await;
    assert_eq!(left().await.len(), 0);

    let is_listening = async |expected: bool| {
        let has_followed = async || holds!((publisher.neighbours(stream, 0) > 0) == expected);
        member.eventually(&format!("listening is {expected}"), has_followed).await;
    };
    for subject in [stream.clone(), format!("0x{}", owner.address[2..].to_uppercase())] {
        assert!(member.refusal("block", &[&subject]).await.contains("--yes"));
        member.run("block", &[&subject, "--yes"]).await.unwrap();
        assert_eq!(member.report("streams", &[]).await["streams"][0]["state"], "blocked");
        is_listening(false).await;
        member.run("unblock", &[&subject]).await.unwrap();
        is_listening(true).await;
        for words in ["blocked a stream or owner", "lifted a block"] {
            assert!(provider.has_logged(&[words, &subject.to_lowercase()]));
        }
    }
    assert!(member.refusal("unblock", &[stream]).await.contains("is not blocked"));
    let again = publisher.publish(&Note::json(stream, 0, json!("again")), &alice).await;
    assert_eq!(provider.agreed_history(stream, 0, 1).await.messages, [again]);
}

#[tokio::test]
async fn a_notice_is_looked_at_and_acted_on_and_every_member_has_the_record() {
    let testbed = Testbed::start().await;
    let provider = Provider::launch(&testbed, 3, Transport::Plain).await;
    let (account, owner) = testbed.sdk.user(Server::None).await;
    let (key, publisher) = (account.signing_key(), Publisher::start(&testbed).await);
    let mut channel = Vec::new();
    for path in ["/room-1", "/room-3"] {
        channel.push(owner.create_stream(path, json!({ "partitions": 2 })).await);
        owner.assign(&channel[channel.len() - 1], provider.address()).await;
    }
    let host = testbed.sdk.new_account().await;
    let open = host.create_open_streams(&testbed, "open", 1, 1).await;
    host.assign(&testbed, &open, &provider).await;
    let post = async |author: &SigningKey| publisher.publish(&Note::json(&open[0], 0, json!("post")), author).await;
    let notes = [0, 0, 0, 0, 1].map(|stream| Note::json(&channel[stream], 1, json!("private \u{1b}[2J")));
    let times = notes.each_ref().map(|note| note.timestamp.to_string());
    let mut sent = Vec::new();
    for note in &notes {
        sent.push(publisher.publish(note, &key).await);
    }
    let (member, room) = (&provider.members[1], channel[0].as_str());
    let wait_for_rows = async |expected: [u64; 3]| {
        let has_them = async || {
            let report = member.report("streams", &[]).await;
            let rows = |id: &String| report["streams"].as_array()?.iter().find(|it| it["id"] == **id)?["rows"].as_u64();
            holds!([&channel[0], &channel[1], &open[0]].map(rows) == expected.map(Some))
        };
        member.eventually(&format!("has {expected:?} rows"), has_them).await;
    };
    wait_for_rows([4, 1, 0]).await;

    let shown = member.run("show", &[room, "--at", &times[1], "--reason", "notice 7"]).await.unwrap();
    let shown: Value = serde_json::from_str(&shown).unwrap();
    assert_eq!(
        [&shown["contentText"], &shown["publisherId"]],
        [r#""private \u001b[2J""#, &account.address.to_lowercase()]
    );
    assert!(member.output("show", &[room, "--at", &times[1], "--raw"]).await.unwrap().stdout[4..] == sent[1]);
    assert!(member.refusal("show", &[room, "--at", &times[1][..10]]).await.contains("looks like seconds"));
    member.signed_get(&key, room, 1, "last?count=9").await.unwrap().ok().unwrap();

    assert!(member.refusal("erase", &[room, "--from", &times[1][..10], "--yes"]).await.contains("looks like seconds"));
    member.run("erase", &[room, "--from", &times[1], "--to", &times[2], "--yes"]).await.unwrap();
    wait_for_rows([2, 1, 0]).await;
    assert!(member.refusal("show", &[room, "--at", &times[1]]).await.contains("has been erased"));

    let spammer = throwaway_key();
    let [spam_address, owner_address] = [&spammer, &key].map(|key| key.address().to_string());
    assert!(member.refusal("block", &[&spam_address, "--yes"]).await.contains("no stream and no message"));
    for author in [&spammer, &spammer, &key] {
        post(author).await;
    }
    wait_for_rows([2, 1, 3]).await;
    assert!(member.refusal("block", &[&owner_address, "--yes"]).await.contains("also writes in"));
    assert!(member.run("block", &[&spam_address, "--yes"]).await.unwrap().contains("Blocked the publisher"));
    // Each member has applied the block once it has answered a read.
    provider.agreed_history(&open[0], 0, 3).await;
    post(&spammer).await;
    provider.wait_for_outcome("blocked", 1).await;
    member.run("erase", &["--everywhere", "--publisher", &spam_address, "--yes"]).await.unwrap();
    wait_for_rows([2, 1, 1]).await;
    member.run("erase", &[room, "--channel", "--yes"]).await.unwrap();
    wait_for_rows([0, 0, 1]).await;
    member.run("unblock", &[&spam_address]).await.unwrap();
    post(&spammer).await;
    wait_for_rows([0, 0, 2]).await;

    let export = testbed.folder().join("history.export");
    member.run("export", &[export.to_str().unwrap()]).await.unwrap();
    let records = provider.members[2].audit().await;
    let commands = Vec::from_iter(records.iter().map(|record| record["command"].as_str().unwrap())).join(" ");
    assert_eq!(commands, "show show show erase show block erase erase unblock export");
    assert_eq!([&records[0]["reason"], &records[0]["detail"]], ["notice 7", &format!("{room} at {}", times[1])]);
    assert_eq!(provider.members[0].audit().await, records);
    member.run("verify", &[]).await.unwrap();
}

#[tokio::test]
async fn recheck_judges_what_the_members_could_not_and_changes_nothing_unasked() {
    let testbed = Testbed::start().await;
    let (mut provider, rpc) =
        (Provider::configure(&testbed, 1, Transport::Plain).await, RpcProxy::start(&testbed).await);
    provider.register(&provider.urls()).await;
    let operator = provider.members[0].remote();
    provider.set("POMBAL_CHAIN__RPC_URLS", &rpc.url);
    provider.start().await;
    let mut journal = Journal::assign(&testbed, &provider, Publisher::start(&testbed).await).await;
    journal.publisher.join(&journal.stream, 0, 1).await;

    // The member's RPC stays away, and the operator's works.
    rpc.fail(Fault::Down).await;
    journal.add(&provider, 1, 100).await;
    journal.publisher.publish(&journal.note(100), &throwaway_key()).await;
    provider.wait_for_outcome("stored_unverified", 2).await;
    let counts = json!([{ "id": journal.stream, "accepted": 1, "refused": 1, "undecided": 0 }]);
    assert_eq!(operator.report("recheck", &[]).await["streams"], counts);
    assert!(operator.refusal("recheck", &["--apply"]).await.contains("removes 1 unverified rows"));
    assert!(provider.members[0].refusal("recheck", &["--apply", "--yes"]).await.contains("no answer on 2 rows"));
    assert_eq!(operator.report("recheck", &["--apply", "--yes"]).await["streams"], counts);
    journal.assert_served(&provider).await;
    assert!(provider.has_logged(&["removed unverified rows", "rows=1"]));
    assert_eq!(operator.report("recheck", &[]).await["streams"], json!([]));
}
