//! The chart against a real Kubernetes control plane.

use serde_json::json;

use crate::kubernetes::Kubernetes;

#[tokio::test]
async fn the_chart_installs_upgrades_scales_and_uninstalls_under_the_restricted_profile() {
    let kubernetes = Kubernetes::start().await;
    let lax = json!({ "containers": [{ "name": "lax", "image": "lax" }] });
    let refusal = kubernetes
        .create(json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "name": "lax" }, "spec": lax }))
        .await;
    assert!(refusal.unwrap_err().to_string().contains("violates PodSecurity"));

    let everything = json!({
        "tls": { "certManager": { "enabled": true, "issuerRef": { "name": "acme" } } },
        "monitoring": { "serviceMonitor": true, "alerts": true, "dashboard": true, "labels": { "release": "prometheus" } },
        "backup": { "enabled": true, "existingClaim": "backups" },
        "expose": {
            "annotations": { "example.org/note": "1" }, "ingressClassName": "proxy", "gatewayParentRefs": [{ "name": "edge" }],
            "envoyGateway": true, "extraHosts": ["old.example.net"],
        },
        "commonLabels": { "owner": "storage" }, "serviceAccount": { "annotations": { "example.org/role": "store" } },
        "extraVolumes": [{ "name": "roots", "configMap": { "name": "roots" } }],
        "extraVolumeMounts": [{ "name": "roots", "mountPath": "/etc/roots" }], "clusterSecret": { "existingSecret": "peers" },
        "extraEnv": [{ "name": "POMBAL_CHAIN__RPC_URLS", "valueFrom": { "secretKeyRef": { "name": "rpc", "key": "urls" } } }],
        "image": { "pullSecrets": [{ "name": "registry" }], "digest": format!("sha256:{}", "0".repeat(64)) },
        "nodeSelector": { "disk": "fast" }, "tolerations": [{ "operator": "Exists" }],
        "podLabels": { "team": "storage" }, "podAnnotations": { "example.org/note": "1" },
    });
    for (first, second) in [(1, 3), (3, 5), (5, 1)] {
        assert!(kubernetes.deploy(&[&json!({ "replicas": first })]).await.contains("pombal register"));
        kubernetes.comes_to_have("pods", first).await;
        kubernetes.comes_to_have("poddisruptionbudgets", usize::from(first > 1)).await;
        for (kind, ingresses, routes) in
            [("ingress", 1, 0), ("gateway", 0, second + 1), ("loadBalancer", 0, 0), ("none", 0, 0)]
        {
            kubernetes.deploy(&[&everything, &json!({ "replicas": second, "expose": { "kind": kind } })]).await;
            kubernetes.comes_to_have("ingresses", ingresses).await;
            kubernetes.comes_to_have("httproutes", routes).await;
            kubernetes.comes_to_have("clienttrafficpolicies", routes.min(1)).await;
        }
        kubernetes.comes_to_have("pods", second).await;
        kubernetes.comes_to_have("services", second + 2).await;
        kubernetes.comes_to_have("servicemonitors,prometheusrules,certificates,cronjobs,networkpolicies", 5).await;

        kubernetes.run("helm uninstall pombal").await.unwrap();
        kubernetes.comes_to_have("pods,statefulsets,services,configmaps,cronjobs,networkpolicies", 0).await;
    }
    kubernetes.comes_to_have("persistentvolumeclaims", 5).await;

    kubernetes
        .run(
            "kubectl patch persistentvolumeclaim data-pombal-0 --type merge --patch {\"metadata\":{\"finalizers\":[]}}",
        )
        .await
        .unwrap();
    kubernetes.run("kubectl delete persistentvolumeclaim data-pombal-0").await.unwrap();
    kubernetes.deploy(&[&everything, &json!({ "restore": { "enabled": true } })]).await;
    kubernetes.comes_to_have("pods --selector app.kubernetes.io/component=restore", 1).await;
    kubernetes.comes_to_have("pods", 1).await;
    kubernetes.deploy(&[&everything, &json!({ "recover": { "enabled": true } })]).await;
    kubernetes.comes_to_have("pods --selector app.kubernetes.io/component=recover", 1).await;
    kubernetes.deploy(&[&everything]).await;
    kubernetes.comes_to_have("pods --selector app.kubernetes.io/component=member", 3).await;
    kubernetes.comes_to_have("persistentvolumeclaims", 5).await;
}

#[tokio::test]
async fn an_upgrade_takes_no_second_member_down() {
    let kubernetes = Kubernetes::start().await;
    kubernetes.upgrade(&[]).await.unwrap();
    let report = async |are_ready: [bool; 3]| {
        for (member, is_ready) in are_ready.into_iter().enumerate() {
            kubernetes.report_running(member, &format!("10.97.0.{}", member + 1), is_ready).await;
        }
    };
    let image = |tag| json!({ "image": { "tag": tag } });

    report([false, true, true]).await;
    let refusal = kubernetes.upgrade(&[&image("2")]).await.unwrap_err().to_string();
    assert!(refusal.contains("pombal-0 is not ready, and this upgrade would also take pombal-1 down"), "{refusal}");
    // Nothing restarts for these.
    kubernetes.upgrade(&[&json!({ "expose": { "extraHosts": ["old.example.net"] } })]).await.unwrap();
    assert!(!kubernetes.run("kubectl get pods --output json").await.unwrap().contains("deletionTimestamp"));

    // The unready one is the first to be replaced, as after a bad upgrade.
    report([true, true, false]).await;
    kubernetes.upgrade(&[&image("2")]).await.unwrap();

    report([false, true, false]).await;
    kubernetes.upgrade(&[&image("3")]).await.unwrap_err();
    kubernetes.upgrade(&[&image("3"), &json!({ "restartWhileUnready": true })]).await.unwrap();
}
