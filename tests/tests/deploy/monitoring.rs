//! The alerts and the dashboard, against real Prometheus.

use std::fs;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use pombal_tests::{
    Journal, Protocol, Provider, Testbed, Transport, eventually, free_port, holds, process::Process,
    publisher::Publisher,
};
use serde_json::Value;

use crate::{line, run, shipped};

fn read(name: &str) -> String {
    fs::read_to_string(shipped("deploy/monitoring").join(name)).unwrap()
}

#[tokio::test]
async fn every_alert_is_tested_and_links_to_a_runbook() {
    run(line(&format!("promtool test rules {}", shipped("deploy/monitoring/alerts.test.yaml").display())))
        .await
        .unwrap();
    let runbooks = fs::read_to_string(shipped("docs/runbooks.md")).unwrap();
    let anchor = |title: &str| format!("docs/runbooks.md#{}", title.to_lowercase().replace('\'', "").replace(' ', "-"));
    let anchors: Vec<_> = runbooks.lines().filter_map(|line| line.strip_prefix("## ")).map(anchor).collect();
    let alerts: Value = serde_norway::from_str(&read("alerts.yaml")).unwrap();
    for rule in alerts["groups"][0]["rules"].as_array().unwrap() {
        assert!(anchors.iter().any(|anchor| rule["annotations"]["runbook_url"] == **anchor), "{rule}");
        assert!(
            read("alerts.test.yaml").contains(&format!("alertname: {}\n", rule["alert"].as_str().unwrap())),
            "{rule}"
        );
    }
}

#[tokio::test]
async fn prometheus_finds_every_metric_that_the_dashboard_and_the_alerts_name() {
    let testbed = Testbed::start().await;
    let provider = Provider::launch(&testbed, 1, Transport::Tls).await;
    let mut journal = Journal::assign(&testbed, &provider, Publisher::start(&testbed).await).await;
    journal.add(&provider, 1, 100).await;

    let (folder, address) = (testbed.folder(), format!("127.0.0.1:{}", free_port()));
    let target = provider.members[0].admin_url.trim_start_matches("http://");
    fs::write(
        folder.join("prometheus.yaml"),
        read("prometheus.yaml").replace("127.0.0.1:7401", target).replace("15s", "1s"),
    )
    .unwrap();
    fs::write(folder.join("alerts.yaml"), read("alerts.yaml")).unwrap();
    let mut prometheus = line(&format!("prometheus --config.file prometheus.yaml --web.listen-address {address}"));
    prometheus.current_dir(folder);
    let _prometheus = Process::spawn(prometheus, &folder.join("prometheus.log"));
    let query = async |expression: &str| {
        let url = format!("http://{address}/api/v1/query?query={}", utf8_percent_encode(expression, NON_ALPHANUMERIC));
        anyhow::Ok(testbed.http.get(Protocol::Http1, &url).await?.json::<Value>()?["data"]["result"].take())
    };

    let named = read("alerts.yaml") + &read("dashboard.json");
    let words =
        named.split(|it: char| !it.is_ascii_alphanumeric() && it != '_').filter(|word| word.starts_with("pombal_"));
    let outcomes =
        named.split("outcome=\"").skip(1).map(|rest| format!("{{outcome=\"{}\"}}", rest.split('"').next().unwrap()));
    for series in words.map(str::to_owned).chain(outcomes).chain(["up{job=\"pombal\"} == 1".to_owned()]) {
        eventually(&format!("{series} is there"), async || holds!(query(&series).await?[0].is_object())).await;
    }
    let dashboard: Value = read("dashboard.json").parse().unwrap();
    for target in dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap())
    {
        query(&target["expr"].as_str().unwrap().replace("$member", ".*")).await.unwrap();
    }

    fs::write(folder.join("metrics"), provider.members[0].admin("/metrics").await.unwrap()).unwrap();
    let mut lint = line("promtool check metrics");
    lint.stdin(fs::File::open(folder.join("metrics")).unwrap());
    run(lint).await.unwrap();
}
