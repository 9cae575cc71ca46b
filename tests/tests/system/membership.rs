//! Growing, shrinking, and coming back from lost disks.

use anyhow::ensure;
use pombal_tests::{Journal, Member, Provider, Status, TIMEOUT, Testbed, Transport, publisher::Publisher};
use serde_json::Value;

async fn refusal(member: &Member, args: &[&str]) -> String {
    member.refusal("member", args).await
}

#[tokio::test]
async fn a_provider_grows_from_one_member_to_five_and_shrinks_back() {
    let testbed = Testbed::start().await;
    let mut provider = Provider::configure(&testbed, 5, Transport::Tls).await;
    let addresses: Vec<String> = provider.members.iter().map(|member| member.cluster_address.clone()).collect();
    provider.register(&provider.urls()).await;
    let mut journal = Journal::assign(&testbed, &provider, Publisher::start(&testbed).await).await;
    let file = provider.members[2].settings_file();
    let clustered = std::fs::read_to_string(&file).unwrap();
    let alone =
        clustered.split("\n\n").filter(|section| !section.starts_with("[cluster]")).collect::<Vec<_>>().join("\n\n");

    std::fs::write(&file, &alone).unwrap();
    provider.members[2].spawn();
    provider.members[2].wait_until_ready().await;
    journal.add(&provider, 2, 100).await;
    provider.members[2].run("compact", &[]).await.unwrap();
    provider.members[2].run("verify", &[]).await.unwrap();
    provider.members[2].stop().await;

    std::fs::write(&file, &clustered).unwrap();
    provider.list_peers(&[0, 1, 2]);
    provider.members[..3].iter_mut().for_each(Member::spawn);
    provider.wait_for_voters(&[0, 1, 2]).await;
    journal.add(&provider, 2, 100).await;

    // Member 3 is not in its own list, so it stays a learner until it is promoted. Member 4 is, and votes unasked.
    provider.members[3].spawn();
    provider.members[3].wait_until_ready().await;
    journal.assert_served(&provider).await;
    let list: Value =
        serde_json::from_str(&provider.members[0].run("member", &["list", "--json"]).await.unwrap()).unwrap();
    assert_eq!(list["members"][3]["role"], "learner", "{list}");
    assert!(refusal(&provider.members[0], &["transfer-leader", &addresses[3]]).await.contains("promote it first"));
    provider.members[0].run("member", &["promote", list["members"][3]["id"].as_str().unwrap()]).await.unwrap();
    provider.list_peers(&[0, 1, 2, 3, 4]);
    provider.members[4].spawn();
    provider.wait_for_voters(&[0, 1, 2, 3, 4]).await;
    provider.members[0].run("member", &["transfer-leader", &addresses[4]]).await.unwrap();
    assert_eq!(provider.leader().await, 4);
    journal.add(&provider, 2, 100).await;
    provider.members[0].run("verify", &[]).await.unwrap();

    // With two of five down, the loss of a third would be the loss of the majority.
    provider.members[2].stop().await;
    provider.members[3].stop().await;
    let too_few = async || {
        let said = provider.members[0].output("verify", &[]).await?;
        ensure!(said.status.code() == Some(1) && String::from_utf8(said.stderr)?.contains("2 of 5"), "verify passed");
        Ok(())
    };
    provider.members[0].eventually("misses two members", too_few).await;
    assert!(refusal(&provider.members[0], &["remove", &addresses[1]]).await.contains("no majority"));
    assert!(refusal(&provider.members[0], &["remove", "nobody:1"]).await.contains("no member has"));

    // Two that are down, then the leader, then a follower.
    for gone in [3, 2, 4, 1] {
        provider.members[0].run("member", &["remove", &addresses[gone]]).await.unwrap();
        if !provider.members[gone].is_started() {
            provider.members[gone].spawn();
        }
        assert!(provider.members[gone].last_words().await.contains("has been removed"));
    }
    // Under a supervisor, which would start it again and again if it exited.
    let removed = &mut provider.members[1];
    removed.set("POMBAL_IDLE_WHEN_REMOVED", "true");
    removed.spawn();
    removed.wait_for_log(&["idle until stopped", "has been removed"]).await;
    removed.eventually("is alive", async || removed.admin("/healthz").await).await;
    assert!(removed.admin("/readyz").await.unwrap_err().to_string().contains("has been removed"));
    removed.stop().await;

    provider.wait_for_voters(&[0]).await;
    assert!(refusal(&provider.members[0], &["remove", &addresses[0]]).await.contains("last voter"));
    journal.add(&provider, 2, 100).await;
}

#[tokio::test]
async fn wiped_members_never_found_a_second_cluster_and_recover_brings_the_history_back() {
    let testbed = Testbed::start().await;
    let mut provider = Provider::launch(&testbed, 3, Transport::Tls).await;
    let mut journal = Journal::assign(&testbed, &provider, Publisher::start(&testbed).await).await;
    journal.add(&provider, 3, 100).await;
    let before = provider.agreed_history(&journal.stream, 0, 3).await;
    let cluster_id = provider.members[0].status().await.unwrap().cluster_id;
    assert!(refusal(&provider.members[2], &["recover", "--yes"]).await.contains("still has a majority"));

    // Member 0's address sorts first. It waits while the only member with data is silent, and then for the operator.
    provider.kill();
    for wiped in &mut provider.members[..2] {
        wiped.wipe();
        wiped.clear_log();
        wiped.spawn();
    }
    provider.members[0].wait_for_log(&[&format!("{} does not answer", provider.members[2].cluster_address)]).await;
    assert_eq!(provider.members[0].status().await.unwrap().cluster_id, None);
    provider.members[2].spawn();
    for wiped in &provider.members[..2] {
        wiped.wait_for_log(&["pombal member recover"]).await;
        assert_eq!(wiped.status().await.unwrap().cluster_id, cluster_id);
        assert!(wiped.admin("/readyz").await.is_err());
    }

    assert!(refusal(&provider.members[2], &["recover", "--yes"]).await.contains("in use by another process"));
    provider.members[2].kill();
    assert!(refusal(&provider.members[2], &["recover"]).await.contains("pass --yes"));
    provider.members[2].run("member", &["recover", "--yes"]).await.unwrap();
    provider.start().await;
    provider.wait_for_voters(&[0, 1, 2]).await;
    assert_ne!(provider.members[0].status().await.unwrap().cluster_id, cluster_id);
    assert_eq!(provider.agreed_history(&journal.stream, 0, 3).await, before);
    journal.add(&provider, 3, 100).await;
    provider.members[0].run("verify", &[]).await.unwrap();
}

#[tokio::test]
async fn a_wiped_member_is_ready_only_once_it_has_replaced_its_former_self() {
    let testbed = Testbed::start().await;
    let mut provider = Provider::launch(&testbed, 3, Transport::Plain).await;
    // As a rolling restart does, it goes on the moment that a member is ready.
    for member in &mut provider.members {
        member.wipe();
        member.spawn();
        let is_ready = async { while member.admin("/readyz").await.is_err() {} };
        tokio::time::timeout(TIMEOUT, is_ready).await.unwrap();
        let status: Status = serde_json::from_slice(&member.admin("/status").await.unwrap()).unwrap();
        assert!(status.members.len() == 3 && status.members.iter().all(|it| it.role != "learner"), "{status:?}");
        assert!(status.members.iter().any(|it| it.id == status.member_id), "{status:?}");
        member.run("verify", &[]).await.unwrap();
    }
}
