//! The Compose files, and real HAProxy with the configuration that they mount.

use std::{cell::Cell, fs, time::Duration};

use bytes::Bytes;
use http::{Method, Request, StatusCode, header};
use pombal_tests::{
    Journal, Protocol, Provider, Testbed, Transport, data_path, eventually, free_port, holds, process::Process,
    publisher::Publisher,
};

use crate::{line, run, shipped};

const ORIGIN: &str = "https://app.example.org";
/// It begins like a member's own name.
const DOMAIN: &str = "a.example.org";

#[tokio::test]
async fn the_compose_files_are_valid() {
    for name in ["one", "three"] {
        for ipv6 in ["", "true"] {
            let mut compose = line("docker-compose config");
            compose.current_dir(shipped("deploy/compose").join(name)).env("DOMAIN", DOMAIN).env("IPV6", ipv6);
            let config = run(compose).await.unwrap();
            assert_eq!(config.contains("enable_ipv6: true"), ipv6 == "true", "{config}");
            assert_eq!(config.contains(":::8443"), ipv6 == "true" && name == "three", "{config}");
        }
    }
}

#[tokio::test]
async fn behind_haproxy_a_rolling_restart_fails_no_read_and_an_outage_is_a_503_that_browsers_can_see() {
    let testbed = Testbed::start().await;
    let mut provider =
        Provider::launch_with(&testbed, 3, Transport::Plain, &[("POMBAL_API__SERVE_STALE", "true")]).await;
    let mut journal = Journal::assign(&testbed, &provider, Publisher::start(&testbed).await).await;
    journal.add(&provider, 3, 100).await;

    let (folder, port) = (testbed.folder(), free_port());
    testbed.ca.issue_for(folder, &["127.0.0.1", DOMAIN, &format!("*.{DOMAIN}")]).unwrap();
    fs::write(
        folder.join("site.pem"),
        ["cert.pem", "key.pem"].map(|name| fs::read(folder.join(name)).unwrap()).concat(),
    )
    .unwrap();
    let mut haproxy = line(&format!("haproxy -db -f {}", shipped("deploy/compose/three/haproxy.cfg").display()));
    haproxy.env("LISTEN", format!("127.0.0.1:{port}")).env("CERTIFICATE", folder.join("site.pem"));
    haproxy.env("DOMAIN", DOMAIN);
    for (name, member) in ["A", "B", "C"].iter().zip(&provider.members) {
        haproxy.env(format!("{name}_API"), member.url.trim_start_matches("http://"));
        haproxy.env(format!("{name}_ADMIN_PORT"), member.admin_url.rsplit(':').next().unwrap());
    }
    let _haproxy = Process::spawn(haproxy, &folder.join("haproxy.log"));
    let ask = async |protocol, method: Method, path: &str| {
        let request = Request::builder().method(method).uri(format!("https://127.0.0.1:{port}{path}"));
        let request = request
            .header(header::ORIGIN, ORIGIN)
            .header(header::ACCESS_CONTROL_REQUEST_HEADERS, "x-pombo-user, x-pombo-nonce");
        let reply = testbed.http.send(protocol, request.body(Bytes::new())?).await?;
        let allowed: Vec<_> = reply.headers.get_all(header::ACCESS_CONTROL_ALLOW_ORIGIN).iter().collect();
        assert_eq!(allowed, [ORIGIN], "{reply:?}");
        anyhow::Ok(reply)
    };
    let last = data_path(&journal.stream, 0, "last?count=5&format=raw");
    eventually("HAProxy serves", async || ask(Protocol::Http1, Method::GET, &last).await?.ok()).await;

    let (reads, is_over) = (Cell::new(0), Cell::new(false));
    let read = async |protocol| {
        while !is_over.get() {
            assert_eq!(ask(protocol, Method::GET, &last).await.unwrap().messages().unwrap().len(), 3);
            reads.set(reads.get() + 1);
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    let restart = async {
        for member in [0, 1, 2, 0, 1, 2] {
            provider.members[member].stop().await;
            provider.start().await;
            // As the runbook says, so that the balancer has seen it come back.
            tokio::time::sleep(Duration::from_secs(2)).await;
        }
        is_over.set(true);
    };
    tokio::join!(read(Protocol::Http1), read(Protocol::Http2), restart);
    assert!(reads.get() > 100, "only {} reads were made", reads.get());

    let upgrade = async |prefix: &str| {
        let headers = "-H Connection:Upgrade -H Upgrade:websocket -H Sec-WebSocket-Version:13 -H Sec-WebSocket-Key:AAAAAAAAAAAAAAAAAAAAAA==";
        let (host, ca) = (format!("{prefix}{DOMAIN}:{port}"), testbed.ca.file.display());
        let curl = format!(
            "curl --silent --include --http1.1 --max-time 5 --cacert {ca} --resolve {host}:127.0.0.1 {headers} https://{host}/"
        );
        String::from_utf8(tokio::process::Command::from(line(&curl)).output().await.unwrap().stdout).unwrap()
    };
    provider.members[0].kill();
    eventually("the shared name reaches another member", async || {
        holds!(upgrade("").await.starts_with("HTTP/1.1 101"))
    })
    .await;
    // Without a quorum, a member's own name still takes a publisher's WebSocket.
    provider.members[2].kill();
    let (dead, alive) = tokio::join!(upgrade("a."), upgrade("b."));
    assert!(dead.starts_with("HTTP/1.1 503") && alive.starts_with("HTTP/1.1 101"), "{dead}{alive}");

    let is_stale =
        async || holds!(ask(Protocol::Http1, Method::GET, &last).await?.headers.contains_key("pombal-stale"));
    // By then HAProxy has seen that no member is ready, since a stale answer takes longer than its checks.
    for _ in 0..3 {
        eventually("stale answers reach the shared name", is_stale).await;
    }

    provider.kill();
    for protocol in Protocol::BOTH {
        for (method, path) in
            [(Method::GET, last.as_str()), (Method::GET, "/capabilities"), (Method::POST, "/anything")]
        {
            let reply = ask(protocol, method, path).await.unwrap();
            assert!(
                reply.status == StatusCode::SERVICE_UNAVAILABLE && reply.body.starts_with(br#"{"error":"#),
                "{reply:?}"
            );
        }
        let preflight = ask(protocol, Method::OPTIONS, &last).await.unwrap();
        assert_eq!(preflight.status, StatusCode::NO_CONTENT);
        assert_eq!(preflight.headers[header::ACCESS_CONTROL_ALLOW_HEADERS], "x-pombo-user, x-pombo-nonce");
    }
}
