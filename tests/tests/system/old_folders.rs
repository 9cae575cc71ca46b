//! A data folder that has gone back in time, or is left over from an earlier cluster, loses and revives nothing.

use anyhow::ensure;
use pombal_tests::{History, Journal, Member, Provider, Testbed, Transport, publisher::Publisher};

const BLOCKED: &str = "0x1111111111111111111111111111111111111111";

/// Commits 20 rows, a purge and a block. Returns what is served then.
async fn commit_much(provider: &Provider, journal: &mut Journal) -> History {
    journal.add(provider, 20, 1000).await;
    let member = provider.running().next().unwrap();
    let purged = member.purge(&journal.key, &journal.stream, 0, &[journal.rows.remove(0).0.target()]).await;
    assert_eq!(purged.unwrap().results(), ["deleted"]);
    member.run("block", &[BLOCKED, "--owner", "--yes"]).await.unwrap();
    provider.agreed_history(&journal.stream, 0, journal.rows.len()).await
}

/// Publishes through a cluster that lacks those, and waits until it serves the new row.
async fn publish_on_the_other_side(member: &Member, journal: &mut Journal) {
    member.wait_until_ready().await;
    let note = journal.note(100);
    let message = note.sign(&journal.key);
    let is_served = async || {
        journal.publisher.send(&journal.stream, 0, message.clone()).await;
        let served = member.history(&journal.stream, 0).await?.messages;
        ensure!(served.contains(&message), "it is not");
        Ok(served)
    };
    let served = member.eventually("serves the new row", is_served).await;
    assert!(served.len() < journal.rows.len(), "the cluster has forgotten nothing, so this shows nothing");
    journal.rows.push((note, message));
}

/// The first 200 of the member that remembers must have both sides' rows, and so must every member's from then on.
async fn assert_merged(provider: &Provider, holder: usize, journal: &mut Journal, before: &History) {
    let holder = &provider.members[holder];
    let first = holder.eventually("serves", async || holder.history(&journal.stream, 0).await).await;
    assert!(first.messages.iter().eq(journal.rows.iter().map(|(_, message)| message)), "it serves other rows");
    assert!(first.stored_at.starts_with(&before.stored_at), "receipt times have changed");
    provider.wait_for_voters(&[0, 1, 2]).await;
    assert_eq!(provider.agreed_history(&journal.stream, 0, 0).await, first);
    assert_eq!(holder.report("streams", &[]).await["blocked"][0], BLOCKED);
    assert_eq!(holder.audit().await[0]["detail"], format!("the owner {BLOCKED}"));
    holder.wait_for_log(&["merged what this member knew"]).await;
    journal.add(provider, 1, 100).await;
    holder.run("verify", &[]).await.unwrap();
}

#[tokio::test]
async fn the_only_holder_of_rows_and_a_purge_merges_them_into_a_majority_that_forgot_them() {
    let testbed = Testbed::start().await;
    let mut provider = Provider::launch(&testbed, 3, Transport::Plain).await;
    let mut journal = Journal::assign(&testbed, &provider, Publisher::start(&testbed).await).await;
    journal.add(&provider, 2, 100).await;
    let [a, b, c] = [0, 1, 2];
    provider.members[a].copy_folder();
    provider.start().await;
    provider.members[c].kill();
    let before = commit_much(&provider, &mut journal).await;

    provider.kill();
    provider.members[a].put_back_folder();
    [a, c].into_iter().for_each(|member| provider.members[member].spawn());
    publish_on_the_other_side(&provider.members[a], &mut journal).await;
    provider.members[b].spawn();
    assert_merged(&provider, b, &mut journal, &before).await;
}

#[tokio::test]
async fn folders_that_are_left_over_after_a_recovery_are_merged_in_even_if_they_are_a_majority() {
    let testbed = Testbed::start().await;
    let mut provider = Provider::launch(&testbed, 3, Transport::Plain).await;
    let mut journal = Journal::assign(&testbed, &provider, Publisher::start(&testbed).await).await;
    journal.add(&provider, 2, 100).await;
    provider.members[2].kill();
    let before = commit_much(&provider, &mut journal).await;

    provider.kill();
    provider.members[2].run("member", &["recover", "--yes"]).await.unwrap();
    provider.members[2].spawn();
    publish_on_the_other_side(&provider.members[2], &mut journal).await;
    provider.members[..2].iter_mut().for_each(Member::spawn);
    assert_merged(&provider, 0, &mut journal, &before).await;
}

#[tokio::test]
async fn a_follower_whose_folder_has_gone_back_in_time_rejoins_by_itself() {
    let testbed = Testbed::start().await;
    let mut provider = Provider::launch(&testbed, 3, Transport::Plain).await;
    let mut journal = Journal::assign(&testbed, &provider, Publisher::start(&testbed).await).await;
    let follower = (provider.leader().await + 1) % 3;
    provider.members[follower].copy_folder();
    provider.start().await;
    journal.add(&provider, 5, 100).await;

    provider.members[follower].put_back_folder();
    provider.start().await;
    provider.wait_for_voters(&[0, 1, 2]).await;
    journal.add(&provider, 1, 100).await;
    provider.members[follower].run("verify", &[]).await.unwrap();
}

#[tokio::test]
async fn members_that_have_each_been_recovered_end_up_as_one_cluster() {
    let testbed = Testbed::start().await;
    let mut provider = Provider::launch(&testbed, 3, Transport::Plain).await;
    let mut journal = Journal::assign(&testbed, &provider, Publisher::start(&testbed).await).await;
    journal.add(&provider, 2, 100).await;
    provider.members[2].kill();
    commit_much(&provider, &mut journal).await;

    provider.kill();
    for member in &provider.members {
        member.run("member", &["recover", "--yes"]).await.unwrap();
    }
    provider.start().await;
    provider.wait_for_voters(&[0, 1, 2]).await;
    journal.add(&provider, 1, 100).await;
    provider.members[0].run("verify", &[]).await.unwrap();
}
