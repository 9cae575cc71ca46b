//! `pombal doctor` names what is wrong, and a certificate can be mended without a restart.

use pombal_tests::{
    Ca, Member, Protocol, Provider, Server, Testbed, Transport,
    faults::Machine,
    free_port, holds,
    rpc_proxy::{Manners, OldLogs, RpcProxy, WideRange},
};
use serde_json::json;

use crate::common::{complaints, wait_for_failure};

async fn assert_names(member: &Member, check: &str, words: &str) {
    let found = complaints(member).await;
    assert!(
        found.iter().any(|(name, text)| name == check && text.contains(words)),
        "no {check} with {words:?} in {found:?}"
    );
}

#[tokio::test]
async fn doctor_names_each_fault_and_nothing_when_all_is_well() {
    let testbed = Testbed::start().await;
    let mut provider = Provider::configure(&testbed, 1, Transport::Tls).await;
    let member = provider.members[0].remote();
    assert_names(&member, "registration", "is not registered").await;
    assert_names(&member, "assignments", "is missing").await;
    assert_names(&member, "overlay", "is unreachable").await;

    assert!(member.refusal("register", &["http://store.example.org"]).await.contains("browsers cannot use"));
    let plan = member.report("register", &["--dry-run"]).await;
    assert_eq!((plan["transactions"].as_array().unwrap().len(), &plan["urls"]), (3, &json!([member.url])));
    assert_eq!(testbed.sdk.transaction_count(provider.address()).await, 0);
    let printed = member.run("register", &[]).await.unwrap();
    assert!(printed.find("They cost at most 0.0").unwrap() < printed.find("done:").unwrap(), "{printed}");
    provider.start().await;
    assert_eq!(complaints(&member).await, []);
    assert!(member.run("doctor", &[]).await.unwrap().lines().all(|line| line.starts_with("ok ")));

    let closed = format!("127.0.0.1:{}", free_port());
    for (variable, value, check, words) in [
        ("CHAIN__CHAIN_ID", "137", "chain id", "serves chain 31337"),
        ("CHAIN__RPC_URLS", &format!("http://{closed}"), "rpc", "no answer"),
        ("CHAIN__RPC_URLS", &format!("{},http://{closed}", testbed.rpc_url), "rpc", &closed),
        ("API__PUBLIC_URL", &format!("https://{closed}"), "overlay", "is unreachable"),
        ("API__PUBLIC_URL", "https://127.0.0.2", "certificate", "not valid for name"),
        ("DISK__RESERVE", "1000TiB", "disk", "low"),
    ] {
        let mut member = member.remote();
        member.set(&format!("POMBAL_{variable}"), value);
        assert_names(&member, check, words).await;
    }
    // A registered URL at which nothing answers, and one at which something else does.
    for (url, words) in
        [(format!("http://{closed}"), "refused"), (member.admin_url.clone(), "take for an empty history")]
    {
        provider.register(&[&member.url, &url]).await;
        wait_for_failure(&provider.members[0], &["history", &url, words]).await;
    }
    provider.register(&[&member.url]).await;

    let mut skewed = member.remote();
    let machine = Machine::install(&mut skewed, testbed.folder());
    for (seconds, words) in [(120, "ahead of"), (-120, "behind")] {
        machine.skew_clock(seconds);
        assert_names(&skewed, "clock", words).await;
    }

    let (_, owner) = testbed.sdk.user(Server::None).await;
    let stream = owner.create_stream("/archive", json!({ "partitions": 1, "storageDays": 3650 })).await;
    owner.assign(&stream, provider.address()).await;
    let is_named =
        async || holds!(format!("{:?}", complaints(&member).await).contains("asks for 3650 days and gets 365"));
    provider.members[0].eventually("knows of the long period", is_named).await;
    provider.account.delete_stream(&testbed, &format!("{}/assignments", provider.address())).await;
    assert_names(&member, "assignments", "is missing").await;

    // A certificate from a stranger is served without a restart, and so is the good one after it. Half a pair is not.
    let (folder, running) = (member.settings_file().with_file_name(""), &provider.members[0]);
    let is_trusted = async |expected: bool| {
        let has_changed = async || holds!(member.get(Protocol::Http2, "/capabilities").await.is_ok() == expected);
        running.eventually("serves the new certificate", has_changed).await;
    };
    Ca::create(folder.join("stranger.pem")).unwrap().issue(&folder).unwrap();
    is_trusted(false).await;
    assert_names(&member, "certificate", "is bad").await;
    testbed.ca.issue(&folder).unwrap();
    is_trusted(true).await;
    std::fs::write(folder.join("cert.pem"), "").unwrap();
    running.eventually("says so", async || holds!(running.log().contains("keeping the old certificate"))).await;
    is_trusted(true).await;
}

#[tokio::test]
async fn doctor_measures_each_rpcs_limits() {
    let testbed = Testbed::start().await;
    let provider = Provider::configure(&testbed, 1, Transport::Plain).await;
    // Only a block with logs can show that they are gone, and on Polygon every block has some.
    let owner = testbed.sdk.new_account().await;
    let streams = owner.create_open_streams(&testbed, "busy", 1, 1).await;
    for _ in 0..300 {
        owner.set_public(&testbed, &streams[0], true, true).await;
    }
    let plain = Manners::default;
    for (manners, expected) in [
        (plain(), "keeps logs for all blocks and state for all blocks, and has Multicall3"),
        (Manners { log_range: Some((10, WideRange::Error)), ..plain() }, "searches logs 10 blocks at a time,"),
        (Manners { log_range: Some((100, WideRange::Http400)), ..plain() }, "searches logs 100 blocks at a time,"),
        (Manners { log_range: Some((100, WideRange::CutShort)), ..plain() }, "cuts such a range short"),
        (Manners { log_depth: Some((150, OldLogs::Error)), ..plain() }, "keeps logs for about 14"),
        (Manners { log_depth: Some((150, OldLogs::Empty)), ..plain() }, "keeps logs for about 14"),
        (Manners { state_depth: Some(128), lacks_multicall: true, ..plain() }, "state for about 12"),
        (Manners { lacks_multicall: true, ..plain() }, "lacks Multicall3"),
    ] {
        let (rpc, mut member) = (RpcProxy::start_with(&testbed, manners, 0).await, provider.members[0].remote());
        member.set("POMBAL_CHAIN__RPC_URLS", &rpc.url);
        let report = String::from_utf8(member.output("doctor", &[]).await.unwrap().stdout).unwrap();
        assert!(report.contains(expected), "no {expected:?} in {report}");
    }
}
