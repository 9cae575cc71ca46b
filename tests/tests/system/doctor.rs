//! `pombal doctor` names what is wrong, and a certificate can be mended without a restart.

use pombal_tests::{Ca, Member, Protocol, Provider, Server, Testbed, Transport, faults::Machine, free_port, holds};
use serde_json::{Value, json};

/// The checks that do not pass, each as its name and its text.
async fn complaints(member: &Member) -> Vec<(String, String)> {
    let output = member.output("doctor", &["--json"]).await.unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let checks = report["checks"].as_array().unwrap();
    assert_eq!(output.status.success(), checks.iter().all(|it| it["level"] != "fail"));
    let text = |it: &Value| {
        (it["check"].as_str().unwrap().to_owned(), format!("{} {}", it["detail"], it["cure"].as_str().unwrap()))
    };
    checks.iter().filter(|it| it["level"] != "ok").map(text).collect()
}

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
