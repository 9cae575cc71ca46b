//! `pombal channel`, with the real contracts, and the SDK on the other side.

use std::time::Duration;

use base64::{Engine, prelude::BASE64_STANDARD};
use pombal_tests::{
    Provider, Server, Testbed, Transport,
    bad_source::{BadSource, Misdeed},
    faults::Machine,
    holds,
    publisher::{DAY, Note, Publisher, now},
    signed::throwaway_key,
    user::User,
};
use serde_json::{Value, json};

const PASSWORD: &str = "caf\u{e9} \u{fb01} quince ";

fn text(id: &str, text: &str, timestamp: u64) -> Value {
    json!({ "type": "text", "id": id, "text": text, "senderName": null, "timestamp": timestamp, "replyTo": null })
}

fn beside(id: &str, suffix: &str) -> String {
    format!("{}{suffix}", id.strip_suffix("-1").unwrap())
}

#[tokio::test(flavor = "multi_thread")]
async fn the_sdk_and_the_client_read_each_other_in_open_and_protected_channels() {
    let testbed = Testbed::start().await;
    let provider = Provider::launch(&testbed, 3, Transport::Tls).await;
    let (alice, (bob, sdk)) = (User::new(&testbed).await, testbed.sdk.user(Server::None).await);
    let password_file = alice.file("password", &format!("\u{feff}{PASSWORD}\r\n"));

    for (flags, secret) in
        [(&[][..], json!({})), (&["--password-file", &password_file], json!({ "password": PASSWORD }))]
    {
        let id = &alice.id_of(&[&["channel", "create", "--provider", provider.address()], flags].concat()).await;
        sdk.listen(id, 0).await;
        let following = alice.spawn(&["channel", "follow", id]).until_listening().await;

        let words = "ol\u{e1} \u{1f54a} \u{1b}[2J\u{9b}\u{202e}\nnext";
        let ours = alice.id_of(&["channel", "send", id, words]).await;
        let heard = sdk.next_pombo(secret.clone()).await;
        assert_eq!(heard["author"], alice.account.address);
        assert_eq!(heard["message"], text(&ours, words, heard["message"]["timestamp"].as_u64().unwrap()));

        let edit = |target: &str| json!({ "type": "edit", "targetId": target, "text": "changed", "timestamp": now() });
        let reaction =
            json!({ "type": "reaction", "action": "add", "messageId": ours, "emoji": "+", "timestamp": now() });
        sdk.send_pombo(&bob, id, 0, text("theirs", "hello", now()), secret.clone()).await;
        following.objects(2).await;
        sdk.send_pombo(&bob, id, 1, edit(&ours), secret.clone()).await;
        sdk.send_pombo(&bob, id, 1, edit("theirs"), secret.clone()).await;
        following.objects(3).await;
        sdk.send_pombo(&bob, &beside(id, "-5"), 0, reaction, secret.clone()).await;
        let events = following.objects(4).await;
        let seen = Value::from_iter(events.iter().map(|it| json!([it["event"], it["id"], it["author"]])));
        let (us, them) = (&alice.account.address, &bob.address);
        assert_eq!(
            seen,
            json!([
                ["message", ours, us],
                ["message", "theirs", them],
                ["edit", "theirs", them],
                ["reaction", ours, them]
            ])
        );

        provider.agreed_history(&beside(id, "-5"), 0, 1).await;
        let history = alice.run(&["channel", "history", id]).await;
        let shown = Value::from_iter(history.iter().map(|it| json!([it["author"], it["text"], it["reactions"]])));
        assert_eq!(shown, json!([[us, words, { "+": [them] }], [them, "changed", {}]]));
        for printed in
            [String::from_utf8(alice.output(&["channel", "history", id]).await.stdout).unwrap(), following.printed()]
        {
            assert!(!printed.contains(['\u{1b}', '\u{9b}', '\u{202e}']) && !printed.contains("\nnext"), "{printed:?}");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_owner_creates_moderates_exports_and_moves_a_channel() {
    let testbed = Testbed::start().await;
    let (mut first, second) = tokio::join!(Provider::launch(&testbed, 1, Transport::Plain), async {
        Provider::launch_with(&testbed, 1, Transport::Plain, &[("POMBAL_BACKFILL__ENABLED", "false")]).await
    });
    let (alice, bob) = (User::new(&testbed).await, User::new(&testbed).await);
    let [old, new] = [&first, &second].map(|provider| provider.address().to_owned());
    let sent = async || testbed.sdk.transaction_count(&alice.account.address).await;

    let create = ["channel", "create", "--name", "Loft", "--provider", &old, "--days", "30"];
    alice.assert_refused(&create, "They cost at most").await;
    assert_eq!(sent().await, 0);
    // It is killed after its second transaction or so, and the next run goes on from there.
    let interrupted = alice.spawn(&[&create[..], &["--yes"]].concat());
    while sent().await < 2 {
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    drop(interrupted);
    let id = &alice.id_of(&create).await;
    assert_eq!((sent().await, alice.column(&["channel", "list"], "id").await), (8, vec![id.clone()]));

    let rude = bob.id_of(&["channel", "send", id, "rude"]).await;
    let rules = alice.id_of(&["channel", "send", id, "rules", "--reply-to", &rude]).await;
    bob.run(&["channel", "edit", id, &rude, "ruder"]).await;
    bob.assert_refused(&["channel", "delete", id, &rules], "by this account").await;
    bob.assert_refused(&["channel", "pin", id, &rules], "only the channel's owner").await;
    let publisher = Publisher::start(&testbed).await;
    let backdated = Note { timestamp: now() - DAY, ..Note::json(id, 0, text("old", "said long ago", now() - DAY)) };
    publisher.publish(&backdated, &throwaway_key()).await;
    publisher.publish(&Note::json(id, 0, text("spam", "spam", now())), &bob.account.signing_key()).await;
    for copied in [&rules, &rude] {
        publisher.publish(&Note::json(id, 0, text(copied, "a copy of the id", now())), &throwaway_key()).await;
    }
    first.agreed_history(id, 0, 6).await;
    let replays_end = tokio::time::sleep(Duration::from_secs(11));

    alice.run(&["channel", "pin", id, &rules]).await;
    alice.run(&["channel", "erase", id, &rude]).await;
    assert_eq!(
        (first.members[0].messages(id, 0).await.unwrap().len(), first.members[0].messages(id, 1).await.unwrap().len()),
        (4, 0)
    );
    alice.run(&["channel", "ban", id, &bob.account.address]).await;
    let history = bob.run(&["channel", "history", id]).await;
    let shown = Value::from_iter(
        history.iter().map(|it| json!([it["text"], it["backdated"], it["pinned"], it["reply_to"]["id"]])),
    );
    assert_eq!(shown, json!([["said long ago", true, false, null], ["rules", false, true, rude]]));
    let newest = bob.output(&["channel", "history", id, "--limit", "1"]).await;
    // On a page without its original the copy shows, but not as pinned.
    let shown = String::from_utf8(newest.stdout).unwrap();
    assert!(shown.ends_with(": a copy of the id\n") && !shown.contains("pinned"), "{shown}");
    let before = String::from_utf8(newest.stderr).unwrap().trim().rsplit(' ').next().unwrap().to_owned();
    assert_eq!(bob.run(&["channel", "history", id, "--before", &before]).await, history);
    assert_eq!(bob.run(&["channel", "export", id]).await, history);
    bob.run(&["channel", "export", id, "--archive", "loft.export"]).await;

    // For ten seconds the first provider would offer its new neighbour the messages. After that the newcomer, which
    // fetches nothing, has only the snapshot that the client sends and the rows that are imported.
    replays_end.await;
    let storage = alice.run(&["channel", "storage", id, "--add", &new]).await;
    assert!(
        storage[0]["providers"].as_array().unwrap().iter().all(|it| it["streams"] == json!(["-1", "-3", "-5"])),
        "{storage:?}"
    );
    let snapshots = second.members[0].messages(&beside(id, "-3"), 0).await.unwrap();
    assert!(String::from_utf8_lossy(snapshots.last().unwrap()).contains(r#""rev":4"#));
    assert!(!String::from_utf8_lossy(snapshots.last().unwrap()).contains("a copy"));
    assert_eq!(bob.run(&["channel", "export", id]).await, history);
    second.members[0].run("import", &[bob.folder.join("loft.export").to_str().unwrap()]).await.unwrap();
    first.kill();
    assert_eq!(bob.run(&["channel", "history", id]).await, history);
    bob.assert_refused(&["channel", "export", id], "may have more than was exported").await;
    alice.assert_refused(&["channel", "pin", id, &rules, "--remove"], "the bans and pins are unchanged").await;
    alice
        .assert_refused(&["channel", "storage", id, "--remove", &new, "--yes"], "which would remain, does not answer")
        .await;
    let storage = &alice.run(&["channel", "storage", id, "--remove", &old]).await[0];
    assert_eq!((storage["providers"].as_array().unwrap().len(), &storage["providers"][0]["address"]), (1, &json!(new)));
    assert_eq!(
        alice.run(&["channel", "storage", id, "--days", "7"]).await[0]["days"],
        json!({ "-1": 7.0, "-3": 7.0, "-5": 7.0 })
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_provider_cannot_put_words_into_a_read_only_channel() {
    let testbed = Testbed::start().await;
    let provider = Provider::launch(&testbed, 1, Transport::Plain).await;
    let (alice, bob) = (User::new(&testbed).await, User::new(&testbed).await);
    let id = &alice.id_of(&["channel", "create", "--read-only", "--listed", "--provider", provider.address()]).await;
    bob.assert_refused(&["channel", "send", id, "hello"], "is read-only").await;
    let news = alice.id_of(&["channel", "send", id, "news"]).await;
    bob.run(&["channel", "react", id, &news, "+"]).await;

    let (owner, genuine) = (alice.account.signing_key(), provider.members[0].messages(id, 0).await.unwrap().remove(0));
    let at = genuine.windows(4).position(|bytes| bytes == b"news").unwrap();
    let rows = vec![
        [&genuine[..at], b"lies", &genuine[at + 4..]].concat().into(),
        genuine,
        Note::json(id, 0, text("stranger's", "lies", now())).sign(&throwaway_key()),
        Note::json(&beside(id, "-2"), 0, text("misplaced", "lies", now())).sign(&owner),
    ];
    let liar = BadSource::start(Misdeed::Serves(rows)).await;
    alice.account.assign_one(&testbed, id, &Provider::stand_in(&testbed, &[&liar.url]).await).await;
    alice.account.unassign(&testbed, std::slice::from_ref(id), &provider).await;
    assert_eq!(bob.column(&["channel", "history", id], "text").await, ["news"]);
    assert!(liar.requests() > 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn bans_the_image_and_the_challenge_outlive_three_periods_of_retention() {
    const HOUR: u64 = 3600;
    let testbed = Testbed::start().await;
    let mut provider = Provider::configure(&testbed, 1, Transport::Plain).await;
    provider.register(&provider.urls()).await;
    provider.set("POMBAL_RETENTION__INTERVAL", "1s");
    let machine = Machine::install(&mut provider.members[0], testbed.folder());
    provider.start().await;
    let (mut alice, mut bob) = (User::new(&testbed).await, User::new(&testbed).await);
    for user in [&mut alice, &mut bob] {
        user.variables.extend(machine.variables());
    }

    let password = &alice.file("password", PASSWORD);
    let id = &alice
        .id_of(&["channel", "create", "--password-file", password, "--provider", provider.address(), "--days", "1"])
        .await;
    let (admin, member) = (&beside(id, "-3"), &provider.members[0]);
    alice.run(&["channel", "send", id, "this expires"]).await;
    alice.run(&["channel", "ban", id, &bob.account.address]).await;
    let data = format!("data:image/png;base64,{}", BASE64_STANDARD.encode([7; 3000]));
    let image = json!({ "type": "CHANNEL_IMAGE", "v": 1, "rev": 1, "ts": now(), "createdBy": alice.account.address, "data": data });
    let publisher = Publisher::start(&testbed).await;
    publisher.publish(&Note::json(admin, 1, image), &alice.account.signing_key()).await;
    member.wait_for_rows(admin, 1, 1).await;
    assert_eq!(alice.column(&["channel", "renew"], "outcome").await, ["not_due"; 3]);

    let watching = alice.spawn(&["channel", "renew", "--watch"]);
    for round in 1..=4 {
        // The provider's time first, or it would take the renewals for messages from the future.
        watching.process.signal(rustix::process::Signal::STOP);
        machine.skew_clock((round * 20 * HOUR).cast_signed());
        let is_in_step = async || {
            let timestamp = now() + round * 20 * HOUR * 1000;
            publisher
                .publish(&Note { timestamp, ..Note::json(id, 2, json!("what time is it?")) }, &throwaway_key())
                .await;
            holds!(member.history(id, 2).await?.stored_at.iter().any(|&at| at + HOUR * 1000 > timestamp), "it does not")
        };
        member.eventually("goes by the new time", is_in_step).await;
        watching.process.signal(rustix::process::Signal::CONT);
        watching.objects(3 * round as usize).await;
    }

    testbed.sdk.skip_time(Duration::from_secs(80 * HOUR)).await;
    // After 80 hours, only the last two of the five copies are young enough.
    for (stream, partition, count) in [(id, 0, 0), (admin, 0, 2), (admin, 1, 2), (admin, 2, 2)] {
        let has_expired =
            async || holds!(member.messages(stream, partition).await?.len() == count, "{stream}#{partition}");
        member.eventually("has dropped what is older than a day", has_expired).await;
    }
    let images: Vec<Value> =
        serde_json::from_str(&member.run("read", &[admin, "-p", "1", "--allow-loopback"]).await.unwrap()).unwrap();
    assert_eq!((&images[1]["content"]["rev"], &images[1]["content"]["data"]), (&json!(5), &json!(data)));
    bob.assert_refused(
        &["channel", "join", id, "--password-file", &bob.file("wrong", PASSWORD.trim())],
        "password is wrong",
    )
    .await;
    bob.run(&["channel", "join", &alice.column(&["channel", "invite", id], "link").await[0]]).await;
    bob.run(&["channel", "send", id, "still banned"]).await;
    alice.run(&["channel", "send", id, "still here"]).await;
    assert_eq!(bob.column(&["channel", "history", id], "text").await, ["still here"]);

    // Junk beyond the limit ends the reading, and the command says so.
    for _ in 0..600 {
        let timestamp = now() + 80 * HOUR * 1000;
        publisher
            .publish(
                &Note { timestamp, ..Note::json(id, 0, text("plain", "not encrypted", timestamp)) },
                &throwaway_key(),
            )
            .await;
    }
    member.wait_for_rows(id, 0, 602).await;
    let output = bob.output(&["channel", "history", id, "--limit", "1"]).await;
    assert!(
        output.stdout.is_empty() && String::from_utf8_lossy(&output.stderr).contains("its limit of rows"),
        "{output:?}"
    );
    assert_eq!(bob.column(&["channel", "history", id, "--limit", "200"], "text").await, ["still here"]);
}
