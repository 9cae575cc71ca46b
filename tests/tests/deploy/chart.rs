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

/// The values that are shipped for one kind of proxy.
pub fn example(name: &str) -> Value {
    let text = std::fs::read_to_string(shipped(&format!("helm/pombal/examples/{name}.yaml"))).unwrap();
    serde_norway::from_str(&text).unwrap()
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
        (json!({ "settings": { "retention": { "max_day": 9 } } }), "max_day"),
        (json!({ "expose": { "extraHosts": ["https://old.example.net"] } }), "extraHosts"),
        (json!({ "image": { "digest": "latest" } }), "digest"),
        (json!({ "settings": { "cluster": { "peers": [] } } }), "cluster"),
        (json!({ "expose": { "kind": "gateway" } }), "gatewayParentRefs"),
        (json!({ "expose": { "kind": "loadBalancer" } }), "tls"),
        (json!({ "tls": { "certManager": { "enabled": true } } }), "issuerRef"),
        (json!({ "backup": { "enabled": true } }), "existingClaim"),
        (json!({ "restore": { "enabled": true, "fromBucket": true } }), "bucket"),
        (json!({ "settings": { "bucket": { "cold_after": "1h" } } }), "url"),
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

#[tokio::test]
async fn the_example_values_keep_paths_as_they_are() {
    let envoy = render(&[&example("envoy-gateway")]).await.unwrap();
    let policy = &find(&envoy, "ClientTrafficPolicy", "storage-pombal-0")["spec"];
    assert_eq!(policy["path"], json!({ "escapedSlashesAction": "KeepUnchanged" }));
    let listener =
        json!({ "group": "gateway.networking.k8s.io", "kind": "Gateway", "name": "public", "sectionName": "https" });
    assert_eq!(policy["targetRefs"], json!([listener]));

    let nginx = render(&[&example("ingress-nginx")]).await.unwrap();
    let ingress = find(&nginx, "Ingress", "pombal");
    assert_eq!(ingress["spec"]["ingressClassName"], "nginx");
    assert!(!ingress.to_string().contains("rewrite"));
}

#[tokio::test]
async fn common_values_reach_every_object_and_every_pod() {
    let digest = format!("sha256:{}", "a".repeat(64));
    let values = json!({
        "commonLabels": { "owner": "storage" }, "serviceAccount": { "annotations": { "example.org/role": "store" } },
        "image": { "digest": digest }, "extraVolumes": [{ "name": "roots", "emptyDir": {} }],
        "extraVolumeMounts": [{ "name": "roots", "mountPath": "/etc/roots" }],
        "backup": { "enabled": true, "existingClaim": "backups" }, "recover": { "enabled": true },
        "monitoring": { "serviceMonitor": true, "alerts": true, "dashboard": true },
    });
    let objects = render(&[&values]).await.unwrap();
    assert_eq!(find(&objects, "ServiceAccount", "pombal")["metadata"]["annotations"]["example.org/role"], "store");
    objects.iter().for_each(|object| assert_eq!(object["metadata"]["labels"]["owner"], "storage", "{object}"));
    for pod in [
        &find(&objects, "StatefulSet", "pombal")["spec"]["template"],
        &find(&objects, "CronJob", "pombal-backup")["spec"]["jobTemplate"]["spec"]["template"],
        &find(&objects, "Job", "pombal-recover")["spec"]["template"],
        find(&objects, "Pod", "pombal-test"),
    ] {
        let container = &pod["spec"]["containers"][0];
        assert_eq!(pod["metadata"]["labels"]["owner"], "storage");
        assert_eq!(pod["spec"]["serviceAccountName"], "pombal");
        assert!(container["image"].as_str().unwrap().ends_with(&format!("@{digest}")));
        assert!(pod["spec"]["volumes"].as_array().unwrap().contains(&values["extraVolumes"][0]));
        assert!(container["volumeMounts"].as_array().unwrap().contains(&values["extraVolumeMounts"][0]));
    }
}

#[tokio::test]
async fn a_bucket_reaches_every_pod_and_needs_no_claim_for_backups_or_a_restore() {
    let bucket = json!({
        "settings": { "bucket": { "url": "s3://name/live" } }, "bucket": { "existingSecret": "s3" },
        "backup": { "enabled": true, "url": "s3://name/backups" },
    });
    let running = render(&[&bucket]).await.unwrap();
    assert!(find(&running, "ConfigMap", "pombal")["data"].to_string().contains(r#"bucket.url = \"s3://name/live\""#));
    let restoring = async |from_bucket: bool| {
        let objects =
            render(&[&bucket, &json!({ "restore": { "enabled": true, "fromBucket": from_bucket } })]).await.unwrap();
        find(&objects, "Job", "pombal-restore")["spec"]["template"].clone()
    };
    for (pod, arguments) in [
        (&find(&running, "StatefulSet", "pombal")["spec"]["template"], &["serve"][..]),
        (
            &find(&running, "CronJob", "pombal-backup")["spec"]["jobTemplate"]["spec"]["template"],
            &["backup", "s3://name/backups"],
        ),
        (&restoring(true).await, &["restore", "--from-bucket"]),
        (&restoring(false).await, &["restore", "s3://name/backups"]),
    ] {
        let container = &pod["spec"]["containers"][0];
        assert_eq!(container["args"].as_array().unwrap()[..arguments.len()], *arguments);
        assert_eq!(container["envFrom"], json!([{ "secretRef": { "name": "s3" } }]));
        assert!(!pod["spec"]["volumes"].to_string().contains("backups"), "{pod}");
    }
}

/// `helm upgrade --reuse-values` passes the old chart's values, without the defaults that are new.
#[tokio::test]
async fn values_that_an_earlier_chart_lacked_may_be_absent() {
    let absent = json!({
        "clusterSecret": null, "bucket": null, "backup": { "url": null }, "restore": { "fromBucket": null },
        "serviceAccount": null, "commonLabels": null, "ipFamilyPolicy": null, "extraVolumes": null,
        "extraVolumeMounts": null, "restartWhileUnready": null, "image": { "digest": null },
        "expose": { "extraHosts": null, "envoyGateway": null },
    });
    for kind in ["ingress", "gateway"] {
        let values = json!({
            "expose": { "kind": kind, "gatewayParentRefs": [{ "name": "edge" }] },
            "backup": { "enabled": true, "existingClaim": "backups" },
        });
        assert_eq!(render(&[&values, &absent]).await.unwrap(), render(&[&values]).await.unwrap());
    }
}
