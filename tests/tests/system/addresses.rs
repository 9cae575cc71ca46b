//! A member is its id, and may come back at any address.

use pombal_tests::{
    Journal, Provider, Testbed, Transport,
    faults::{Cut, Site},
    free_address, holds,
    publisher::Publisher,
};

use crate::common::wait_for_failure;

async fn ids(provider: &Provider) -> Vec<String> {
    let members = provider.members[0].status().await.unwrap().members;
    let id_at = |address: &String| members.iter().find(|it| it.address == *address).map(|it| it.id.clone());
    provider.members.iter().map(|member| id_at(&member.cluster_address).expect("an address is not listed")).collect()
}

#[tokio::test]
async fn one_member_or_all_at_once_come_back_at_new_addresses() {
    let testbed = Testbed::start().await;
    let mut provider = Provider::launch(&testbed, 3, Transport::Plain).await;
    let mut journal = Journal::assign(&testbed, &provider, Publisher::start(&testbed).await).await;
    journal.add(&provider, 2, 100).await;
    let before = ids(&provider).await;

    // The others keep running with its old address in their lists. Then it is needed for the majority.
    let leader = provider.leader().await;
    let [moved, other] = [1, 2].map(|step| (leader + step) % 3);
    provider.members[moved].kill();
    provider.members[moved].move_to(free_address());
    provider.list_peers(&[0, 1, 2]);
    provider.start().await;
    provider.wait_for_voters(&[0, 1, 2]).await;
    provider.members[other].kill();
    journal.add(&provider, 2, 100).await;
    provider.start().await;

    let all_new = [(); 3].map(|()| free_address());
    let swapped = [1, 2, 0].map(|place| all_new[place].clone());
    for addresses in [all_new, swapped] {
        provider.kill();
        provider.members.iter_mut().zip(addresses).for_each(|(member, address)| drop(member.move_to(address)));
        provider.list_peers(&[0, 1, 2]);
        provider.start().await;
        provider.wait_for_voters(&[0, 1, 2]).await;
        journal.add(&provider, 2, 100).await;
        assert_eq!(ids(&provider).await, before);
    }
    provider.members[0].run("verify", &[]).await.unwrap();
}

#[tokio::test]
async fn a_voter_that_answers_but_gets_no_entries_is_never_shown_as_healthy() {
    let testbed = Testbed::start().await;
    let (Site { mut provider, network, rpc: _rpc, .. }, _publisher) = Site::build(&testbed, 3).await;
    provider.start().await;
    let leader = provider.leader().await;
    let [victim, other] = [1, 2].map(|step| (leader + step) % 3);
    network.cut(Cut::Bytes { from: leader, to: victim });

    let [victim, other] = [victim, other].map(|member| &provider.members[member]);
    wait_for_failure(other, &[&victim.cluster_address, "does not keep up"]).await;
    victim.wait_for_gauge("pombal_cluster_is_stalled", 1.0).await;
    let status = other.status().await.unwrap();
    assert_eq!(status.members.iter().find(|it| it.address == victim.cluster_address).unwrap().role, "stalled");
    let page = String::from_utf8(other.admin("/").await.unwrap().into()).unwrap();
    assert!(page.contains("Degraded") && page.contains("does not keep up") && !page.contains("Healthy"));

    network.heal();
    provider.wait_for_voters(&[0, 1, 2]).await;
    let is_well = async || holds!(str::from_utf8(&other.admin("/").await?)?.contains("Healthy"));
    other.eventually("is healthy again", is_well).await;
}

#[tokio::test]
async fn members_made_by_init_meet_over_ipv6_and_answer_over_both_families() {
    let testbed = Testbed::start().await;
    let mut provider = Provider::configure(&testbed, 3, Transport::Plain).await;
    let over_ipv6 = |address: &str| address.replace("127.0.0.1", "[::1]");
    let peers: Vec<_> = provider.members.iter().map(|member| over_ipv6(&member.cluster_address)).collect();
    let mut settings = Vec::new();
    for (section, keys) in testbed.settings().parse::<toml::Table>().unwrap() {
        settings.extend(keys.as_table().unwrap().iter().map(|(key, value)| format!("--set={section}.{key}={value}")));
    }
    let over_ipv4 = provider.members[0].remote();
    for (member, peer) in provider.members.iter_mut().zip(&peers) {
        member.url = over_ipv6(&member.url);
        member.cluster_address = peer.clone();
        std::fs::remove_file(member.settings_file()).unwrap();
        let flags = format!(
            "--network custom --url {} --advertise {peer} --peers {} --set admin.listen={}",
            member.url,
            peers.join(","),
            member.admin_url.replace("http://127.0.0.1", "[::]"),
        );
        let more = settings.iter().map(String::as_str).chain(["--set=overlay.allow_plain_public=true"]);
        member.run("init", &flags.split(' ').chain(more).collect::<Vec<_>>()).await.unwrap();
    }
    provider.register(&[&over_ipv4.url]).await;
    provider.start().await;
    provider.wait_for_voters(&[0, 1, 2]).await;
    let mut journal = Journal::assign(&testbed, &provider, Publisher::start(&testbed).await).await;
    journal.add(&provider, 2, 100).await;
    assert_eq!(over_ipv4.history(&journal.stream, 0).await.unwrap().messages.len(), 2);
    provider.members[1].run("verify", &[]).await.unwrap();
    provider.members[1].status().await.unwrap();
}
