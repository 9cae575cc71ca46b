//! Real nginx with the manual's configuration, and real Traefik with the chart's Ingress.

use std::{fs, sync::Arc};

use bytes::Bytes;
use futures::{SinkExt, StreamExt};
use http::{Request, StatusCode, header::HOST};
use pombal_tests::{
    Journal, Protocol, Provider, Reply, Testbed, Transport, data_path, eventually, free_address, holds,
    process::Process, publisher::Publisher, signed::Envelope, stream_path,
};
use serde_json::json;
use tokio::net::TcpStream;
use tokio_tungstenite::tungstenite::Message;

use crate::{
    chart::{example, find, render},
    kubernetes::Kubernetes,
    line, run, shipped,
};

struct Proxy<'a> {
    testbed: &'a Testbed,
    address: String,
    _process: Process,
}

impl Proxy<'_> {
    /// The request's URI is a path.
    async fn send(&self, host: &str, mut request: Request<Bytes>) -> anyhow::Result<Reply> {
        *request.uri_mut() = format!("http://{}{}", self.address, request.uri()).parse()?;
        request.headers_mut().insert(HOST, host.parse()?);
        self.testbed.http.send(Protocol::Http1, request).await
    }

    async fn get(&self, host: &str, path: &str) -> anyhow::Result<Reply> {
        self.send(host, Request::get(path).body(Bytes::new())?).await
    }

    /// This erases the journal's last row.
    async fn assert_passes_reads_and_purges(&self, host: &str, journal: &mut Journal) {
        const LAST: &str = "last?count=99&format=raw";
        let path = data_path(&journal.stream, 0, LAST);
        let served = eventually("the proxy passes a read", async || self.get(host, &path).await?.messages()).await;
        assert!(served.iter().eq(journal.rows.iter().map(|(_, message)| message)));

        let target = journal.rows.pop().unwrap().0.target();
        let purge = Envelope::new(&journal.key).post("purge", &journal.stream, 0, &[target]);
        assert_eq!(self.send(host, purge).await.unwrap().results(), ["deleted"]);
        let read = Envelope::new(&journal.key).read(&journal.stream, 0, LAST);
        assert_eq!(self.send(host, read).await.unwrap().messages().unwrap().len(), journal.rows.len());
    }

    async fn assert_passes_websockets(&self, host: &str) {
        let open = async || {
            let tcp = TcpStream::connect(&self.address).await?;
            Ok(tokio_tungstenite::client_async(format!("ws://{host}/"), tcp).await?.0)
        };
        let mut socket = eventually("the proxy passes a WebSocket", open).await;
        socket.send(Message::Ping("through".into())).await.unwrap();
        assert_eq!(socket.next().await.unwrap().unwrap(), Message::Pong("through".into()));
    }
}

#[tokio::test]
async fn nginx_passes_reads_purges_and_websockets_whether_or_not_it_decodes_slashes() {
    let testbed = Testbed::start().await;
    let provider = Provider::launch(&testbed, 1, Transport::Plain).await;
    let member = &provider.members[0];
    let mut journal = Journal::assign(&testbed, &provider, Publisher::start(&testbed).await).await;
    journal.add(&provider, 4, 240 << 10).await;
    let manual = fs::read_to_string(shipped("docs/install.md")).unwrap();
    let location = manual.split("```nginx\n").nth(1).unwrap().split("```").next().unwrap();

    // With the slash, nginx passes the path on decoded.
    for upstream in [member.url.clone(), format!("{}/", member.url)] {
        let (folder, address) = (testbed.folder().display(), free_address());
        let location = location.replace("http://127.0.0.1:8080", &upstream);
        let temporary =
            ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|it| format!("{it}_temp_path {folder};"));
        let settings = format!(
            "daemon off; master_process off; user root root; pid {folder}/nginx.pid; events {{}}
             http {{ {} access_log off; server {{ listen {address}; {location} }} }}",
            temporary.concat()
        );
        fs::write(testbed.folder().join("nginx.conf"), settings).unwrap();
        let nginx = line(&format!("nginx -e stderr -c {folder}/nginx.conf"));
        let _process = Process::spawn(nginx, &testbed.folder().join("nginx.log"));
        let proxy = Proxy { testbed: &testbed, address, _process };
        proxy.assert_passes_reads_and_purges("store.example.org", &mut journal).await;
        proxy.assert_passes_websockets("store.example.org").await;

        let url = format!("http://{}", proxy.address);
        provider.register(&[&member.url, &url]).await;
        assert!(member.run("doctor", &[]).await.unwrap().contains(&format!("{url} serves history")));
    }
}

#[tokio::test]
async fn traefik_follows_the_charts_ingress_and_never_answers_404_for_lack_of_a_quorum() {
    const SHARED: &str = "store.example.org";
    let (testbed, kubernetes) = tokio::join!(Testbed::start(), Kubernetes::start());
    let kubernetes = Arc::new(kubernetes);
    let mut provider = Provider::configure(&testbed, 3, Transport::Plain).await;
    // Kubernetes takes no loopback address for a pod's.
    let pod_addresses = [1, 2, 3].map(|number| format!("10.98.0.{number}"));
    for (member, address) in provider.members.iter_mut().zip(&pod_addresses) {
        run(line(&format!("ip address add {address}/32 dev lo"))).await.unwrap();
        member.url = format!("http://{address}:8080");
        member.set("POMBAL_API__LISTEN", &format!("{address}:8080"));
        member.set("POMBAL_API__PUBLIC_URL", &member.url.clone());
        member.set("POMBAL_API__SERVE_STALE", "true");
    }
    provider.register(&provider.urls()).await;
    provider.start().await;
    let mut journal = Journal::assign(&testbed, &provider, Publisher::start(&testbed).await).await;
    journal.add(&provider, 6, 240 << 10).await;

    let class = json!({
        "apiVersion": "networking.k8s.io/v1", "kind": "IngressClass", "metadata": { "name": "traefik" },
        "spec": { "controller": "traefik.io/ingress-controller" },
    });
    kubernetes.create(class).await.unwrap();
    kubernetes
        .upgrade(&[&example("traefik"), &json!({ "expose": { "extraHosts": ["old.example.net"] } })])
        .await
        .unwrap();
    let objects = render(&[]).await.unwrap();
    let container = &find(&objects, "StatefulSet", "pombal")["spec"]["template"]["spec"]["containers"][0];
    let charts_probe = container["readinessProbe"]["httpGet"]["path"].as_str().unwrap();
    let report_probes = async |provider: &Provider, probe: &str| {
        for (number, (member, address)) in provider.members.iter().zip(&pod_addresses).enumerate() {
            kubernetes.report_running(number, address, member.admin(probe).await.is_ok()).await;
        }
    };
    report_probes(&provider, charts_probe).await;

    for service in ["pombal-any", "pombal-0", "pombal-1"] {
        let kubernetes = kubernetes.clone();
        tokio::spawn(async move { kubernetes.forward_service(service).await });
    }

    // As its own chart starts it, and with its defaults.
    let proxies = [true, false].map(|allows_empty| {
        let address = free_address();
        let mut traefik = line(&format!(
            "traefik --global.checknewversion=false --entrypoints.websecure.address={address}
             --providers.kubernetesingress.allowemptyservices={allows_empty} --providers.providersthrottleduration=100ms"
        ));
        traefik.env("KUBECONFIG", kubernetes.config_file());
        let _process = Process::spawn(traefik, &testbed.folder().join(format!("traefik-{allows_empty}.log")));
        Proxy { testbed: &testbed, address, _process }
    });
    for proxy in &proxies {
        proxy.assert_passes_reads_and_purges(SHARED, &mut journal).await;
        proxy.assert_passes_reads_and_purges("old.example.net", &mut journal).await;
        proxy.assert_passes_websockets(&format!("pombal-1.{SHARED}")).await;
    }

    // As without api.serve_stale: no pod is ready. This route is one that has no stale answer.
    provider.members[1].kill();
    provider.members[2].kill();
    let survivor = &provider.members[0];
    survivor.eventually("is unready", async || holds!(survivor.admin("/readyz").await.is_err())).await;
    report_probes(&provider, "/readyz").await;
    let storage = stream_path(&journal.stream, "storage", 0);
    let says = async |proxy: &Proxy<'_>, words: &str| {
        let reply = proxy.get(SHARED, &storage).await?;
        assert!(reply.status.is_server_error(), "{reply:?}");
        holds!(reply.status == StatusCode::SERVICE_UNAVAILABLE && String::from_utf8_lossy(&reply.body).contains(words))
    };
    eventually("Traefik knows that no pod is ready", async || says(&proxies[0], "no available server").await).await;
    for _ in 0..2 {
        eventually("the other passes on the member's 503", async || says(&proxies[1], "error").await).await;
    }
    for proxy in &proxies {
        proxy.assert_passes_websockets(&format!("pombal-0.{SHARED}")).await;
    }

    survivor.eventually("passes the chart's probe", async || survivor.admin(charts_probe).await).await;
    report_probes(&provider, charts_probe).await;
    let last = data_path(&journal.stream, 0, "last?count=99&format=raw");
    let is_stale = async || {
        let reply = proxies[0].get(SHARED, &last).await?;
        holds!(reply.headers.contains_key("pombal-stale") && reply.messages()?.len() == journal.rows.len())
    };
    eventually("stale answers reach the shared name", is_stale).await;
}
