//! The chart as `helm template` renders it.

use pombal_tests::Folder;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{line, run, shipped};

pub const NAMESPACE: &str = "storage";

/// The least that the chart takes.
pub fn required() -> Value {
    json!({ "domain": "store.example.org", "key": { "existingSecret": "provider" } })
}

/// Writes values files into `folder`, and returns the chart with their flags.
pub fn chart_with(folder: &Folder, values: &[&Value]) -> String {
    let flag = |(number, values): (usize, &&Value)| {
        let file = folder.path().join(format!("values-{number}.json"));
        std::fs::write(&file, values.to_string()).unwrap();
        format!(" --values {}", file.display())
    };
    let flags: String = [&required()].iter().chain(values).enumerate().map(flag).collect();
    format!("{} --namespace {NAMESPACE}{flags}", shipped("helm/pombal").display())
}

pub async fn render(values: &[&Value]) -> anyhow::Result<Vec<Value>> {
    let folder = Folder::create();
    let text =
        run(line(&format!("helm template --kube-version 1.34.0 pombal {}", chart_with(&folder, values)))).await?;
    Ok(serde_norway::Deserializer::from_str(&text).map(Value::deserialize).collect::<Result<_, _>>()?)
}

pub fn find<'a>(objects: &'a [Value], kind: &str, name: &str) -> &'a Value {
    let found = objects.iter().find(|it| it["kind"] == kind && it["metadata"]["name"] == name);
    found.unwrap_or_else(|| panic!("there is no {kind} {name}"))
}

#[tokio::test]
async fn the_schema_refuses_bad_values() {
    render(&[]).await.unwrap();
    for (values, named) in [
        (json!({ "replicas": 2 }), "replicas"),
        (json!({ "replica": 3 }), "replica"),
        (json!({ "domain": "https://store.example.org" }), "domain"),
        (json!({ "key": { "existingSecret": "" } }), "existingSecret"),
        (json!({ "persistence": { "size": "large" } }), "size"),
        (json!({ "settings": { "chain": { "network": "mainnet" } } }), "network"),
        (json!({ "settings": { "api": { "listen": "0.0.0.0:1" } } }), "listen"),
        (json!({ "settings": { "cluster": { "peers": [] } } }), "cluster"),
        (json!({ "expose": { "kind": "gateway" } }), "gatewayParentRefs"),
        (json!({ "expose": { "kind": "loadBalancer" } }), "tls"),
        (json!({ "tls": { "certManager": { "enabled": true } } }), "issuerRef"),
        (json!({ "backup": { "enabled": true } }), "existingClaim"),
        (json!({ "podSecurityContext": { "runAsUser": 0 } }), "runAsUser"),
    ] {
        let refusal = render(&[&values]).await.unwrap_err().to_string();
        assert!(refusal.contains("schema") && refusal.contains(named), "{values}: {refusal}");
    }
}

#[tokio::test]
async fn only_a_change_of_settings_restarts_the_members_and_only_the_shared_address_waits_for_readiness() {
    let template =
        async |values| find(&render(&[&values]).await.unwrap(), "StatefulSet", "pombal")["spec"]["template"].clone();
    assert_eq!(template(json!({ "replicas": 3 })).await, template(json!({ "replicas": 5 })).await);
    assert_ne!(template(json!({})).await, template(json!({ "settings": { "retention": { "max_days": 9 } } })).await);

    let objects = render(&[]).await.unwrap();
    let routes_unready = |name| find(&objects, "Service", name)["spec"]["publishNotReadyAddresses"] == true;
    assert_eq!(["pombal", "pombal-peers", "pombal-0", "pombal-2"].map(routes_unready), [false, true, true, true]);
}
