//! `pombal dm` and `pombal sync`, with the real contracts, and the SDK on the other side.

use pombal_tests::{
    Provider, Server, Testbed, Transport, files_holding,
    publisher::{Note, Publisher, now},
    signed::throwaway_key,
    user::User,
};
use serde_json::{Value, json};

fn sealed_to(user: &User) -> Value {
    json!({ "to": format!("0x{}", hex::encode(user.account.signing_key().public_key())) })
}

#[tokio::test(flavor = "multi_thread")]
async fn dms_and_snapshots_pass_between_the_client_and_the_sdk() {
    let testbed = Testbed::start().await;
    let provider = Provider::launch(&testbed, 3, Transport::Tls).await;
    let (bob_account, sdk) = testbed.sdk.user(Server::None).await;
    let (alice, bob) = (User::new(&testbed).await, User::with_account(&testbed, bob_account.clone()).await);
    let (us, them) = (&alice.account.address, &bob.account.address);
    alice.assert_refused(&["dm", "send", them, "hello"], "has no inbox").await;
    let create = ["inbox", "create", "--provider", provider.address()];
    let (alices, bobs) = (&alice.id_of(&create).await, &bob.id_of(&create).await);

    // A repair sends only what is missing.
    alice.account.set_public(&testbed, alices, false, false).await;
    let before = testbed.sdk.transaction_count(us).await;
    alice.run(&["inbox", "create"]).await;
    assert_eq!(testbed.sdk.transaction_count(us).await, before + 1);

    sdk.listen(bobs, 0).await;
    assert_eq!(alice.run(&["dm", "send", them, "secret words"]).await[0]["delivery"], "stored");
    let heard = sdk.next_pombo(json!({ "key": bob_account.key })).await;
    assert_eq!(json!([heard["author"], heard["message"]["text"]]), json!([us, "secret words"]));
    let following = alice.spawn(&["dm", "follow"]).until_listening().await;
    let answer = json!({ "type": "text", "id": "answer", "text": "heard you", "timestamp": now() });
    sdk.send_pombo(&bob_account, alices, 0, answer, sealed_to(&alice)).await;
    assert_eq!(following.objects(1).await[0]["author"], *them);
    assert_eq!(alice.column(&["dm", "history", them], "text").await, ["secret words", "heard you"]);
    assert!(files_holding(&alice.folder.join("home"), b"secret words").is_empty());

    // An app's snapshot, with a gated channel and a slice that we do not know, and then a stranger's, and then junk.
    let gated = format!("{us}/gated-1");
    let state = json!({
        "channels": [{ "messageStreamId": gated, "type": "gated", "joinedAt": 5, "novel": [1] }],
        "epochKeys": { &gated: { "epochs": { "k": { "key": "0x01" } } } },
        "future": { "large": "\u{9ce9}".repeat(70_000) },
    });
    let snapshot = |data: &Value| json!({ "type": "sync", "v": 1, "ts": now(), "data": data });
    sdk.send_pombo(&bob_account, bobs, 1, snapshot(&state), sealed_to(&bob)).await;
    sdk.send_pombo(&alice.account, bobs, 1, snapshot(&json!({ "username": "forged" })), sealed_to(&bob)).await;
    let publisher = Publisher::start(&testbed).await;
    for _ in 0..150 {
        publisher
            .publish(&Note::json(bobs, 1, json!({ "v": 2, "epk": "0x00", "ct": "", "iv": "" })), &throwaway_key())
            .await;
    }
    provider.wait_for_outcome("stored", 155).await;
    assert_eq!(bob.column(&["channel", "list"], "kind").await, ["gated"]);

    // What this device pushes takes several chunks, and a second device has nothing else to go by.
    let id = &alice.id_of(&["channel", "create", "--provider", provider.address()]).await;
    bob.run(&["channel", "join", id]).await;
    bob.run(&["account", "backup", "backup.json"]).await;
    bob.run(&["dm", "block", us]).await;
    bob.run(&["channel", "leave", id]).await;
    let second = User::without_store(&testbed, bob_account.clone());
    second.run(&["account", "restore", bob.folder.join("backup.json").to_str().unwrap()]).await;
    assert_eq!(second.column(&["channel", "list"], "id").await, [gated.as_str()]);
    let account = &second.run(&["account", "show"]).await[0];
    assert_eq!(json!([account["blocked"], account["name"]]), json!([[us], null]));
    assert!(second.run(&["dm", "history"]).await.is_empty());

    second.run(&["sync", "--mode", "manual_only"]).await;
    sdk.listen(bobs, 1).await;
    second.run(&["channel", "join", id]).await;
    assert_eq!(bob.column(&["channel", "list"], "id").await.len(), 1);
    assert_eq!(second.run(&["sync"]).await[0]["pushed"], true);
    assert_eq!(bob.column(&["channel", "list"], "id").await.len(), 2);
    let mut pieces = std::collections::BTreeMap::new();
    let pushed: Value = loop {
        let row = sdk.next_pombo(json!({ "key": bob_account.key })).await["message"].take();
        let run: &mut std::collections::BTreeMap<_, _> = pieces.entry(row["syncId"].to_string()).or_default();
        run.extend(row["chunkIndex"].as_u64().zip(row["data"].as_str().map(str::to_owned)));
        if row["chunkCount"] == run.len() {
            break serde_json::from_str(&run.values().cloned().collect::<String>()).unwrap();
        }
    };
    let data = &pushed["data"];
    assert!(
        data["future"] == state["future"]
            && data["epochKeys"][&gated]["epochs"] == state["epochKeys"][&gated]["epochs"]
    );
    assert_eq!(data["channels"][0], state["channels"][0]);
}
