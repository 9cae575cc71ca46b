//! The chart against a real kube-apiserver, etcd and controller manager. With no kubelet, pods are admitted and
//! stay pending.

use std::fs;

use pombal_tests::{Ca, Folder, eventually, free_port, holds, process::Process, require_loopback_only};
use serde_json::{Value, json};

use crate::{
    chart::{NAMESPACE, chart_with},
    line, run,
};

/// These belong to other projects, and stand here without their schemas.
const CUSTOM_KINDS: [(&str, &str); 4] = [
    ("monitoring.coreos.com", "ServiceMonitor"),
    ("monitoring.coreos.com", "PrometheusRule"),
    ("cert-manager.io", "Certificate"),
    ("gateway.networking.k8s.io", "HTTPRoute"),
];

struct Kubernetes {
    _servers: [Process; 3],
    folder: Folder,
}

impl Kubernetes {
    async fn start() -> Kubernetes {
        require_loopback_only();
        let folder = Folder::create();
        let (path, [client, peer, port]) = (folder.path(), [(); 3].map(|()| free_port()));
        let (dir, ca) = (path.display(), Ca::create(path.join("ca.pem")).unwrap());
        ca.issue(path).unwrap();
        fs::write(path.join("tokens.csv"), "token,admin,1,system:masters\n").unwrap();
        let cluster = json!({ "server": format!("https://127.0.0.1:{port}"), "certificate-authority": ca.file });
        let config = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "test",
            "clusters": [{ "name": "test", "cluster": cluster }],
            "users": [{ "name": "test", "user": { "token": "token" } }],
            "contexts": [{ "name": "test", "context": { "cluster": "test", "user": "test", "namespace": NAMESPACE } }],
        });
        fs::write(path.join("kubeconfig"), config.to_string()).unwrap();

        let spawn = |name: &str, flags: String| {
            Process::spawn(line(&format!("{name} {flags}")), &path.join(format!("{name}.log")))
        };
        let etcd = spawn("etcd", format!(
            "--data-dir {dir}/etcd --listen-client-urls http://127.0.0.1:{client} --advertise-client-urls http://127.0.0.1:{client}
             --listen-peer-urls http://127.0.0.1:{peer}"
        ));
        let api = spawn("kube-apiserver", format!(
            "--etcd-servers http://127.0.0.1:{client} --bind-address 127.0.0.1 --advertise-address 127.0.0.1 --secure-port {port}
             --endpoint-reconciler-type none --service-cluster-ip-range 10.96.0.0/24 --token-auth-file {dir}/tokens.csv
             --tls-cert-file {dir}/cert.pem --tls-private-key-file {dir}/key.pem --service-account-issuer https://127.0.0.1
             --service-account-key-file {dir}/cert.pem --service-account-signing-key-file {dir}/key.pem"
        ));
        let is_ready = format!("kubectl --kubeconfig {dir}/kubeconfig --cache-dir {dir}/cache get --raw /readyz");
        eventually("the API server is ready", async || run(line(&is_ready)).await).await;
        let controllers = spawn(
            "kube-controller-manager",
            format!(
                "--kubeconfig {dir}/kubeconfig --leader-elect=false --secure-port 0
             --controllers statefulset,serviceaccount,garbagecollector,job"
            ),
        );

        let kubernetes = Kubernetes { _servers: [etcd, api, controllers], folder };
        let labels = json!({ "pod-security.kubernetes.io/enforce": "restricted", "pod-security.kubernetes.io/warn": "restricted" });
        kubernetes
            .create(
                json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": { "name": NAMESPACE, "labels": labels } }),
            )
            .await
            .unwrap();
        for (group, kind) in CUSTOM_KINDS {
            let plural = format!("{}s", kind.to_lowercase());
            let schema =
                json!({ "openAPIV3Schema": { "type": "object", "x-kubernetes-preserve-unknown-fields": true } });
            let definition = json!({
                "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
                "metadata": { "name": format!("{plural}.{group}"), "annotations": { "api-approved.kubernetes.io": "unapproved" } },
                "spec": {
                    "group": group, "scope": "Namespaced", "names": { "kind": kind, "plural": plural },
                    "versions": [{ "name": "v1", "served": true, "storage": true, "schema": schema }],
                },
            });
            kubernetes.create(definition).await.unwrap();
        }
        eventually("the controllers run", async || kubernetes.run("kubectl get serviceaccount default").await).await;
        kubernetes
    }

    async fn run(&self, text: &str) -> anyhow::Result<String> {
        let mut command = line(text);
        command.env("KUBECONFIG", self.folder.path().join("kubeconfig")).env("HOME", self.folder.path());
        run(command).await
    }

    async fn create(&self, object: Value) -> anyhow::Result<String> {
        let file = self.folder.path().join("object.json");
        fs::write(&file, object.to_string())?;
        self.run(&format!("kubectl create --filename {}", file.display())).await
    }

    /// Installs or upgrades. Every object, the test's pod too, must also pass strict validation without a warning.
    async fn deploy(&self, values: &[&Value]) -> String {
        let (chart, file) = (chart_with(&self.folder, values), self.folder.path().join("rendered.yaml"));
        let notes = self.run(&format!("helm upgrade --install pombal {chart}")).await.unwrap();
        fs::write(&file, self.run(&format!("helm template --kube-version 1.34.0 pombal {chart}")).await.unwrap())
            .unwrap();
        let strictly = "--server-side --force-conflicts --dry-run=server --validate=strict --warnings-as-errors";
        self.run(&format!("kubectl apply {strictly} --filename {}", file.display())).await.unwrap();
        notes
    }

    async fn comes_to_have(&self, kinds: &str, count: usize) {
        eventually(&format!("there are {count} of {kinds}"), async || {
            let names = self.run(&format!("kubectl get {kinds} --output name")).await?;
            holds!(names.lines().count() == count, "there are {names}")
        })
        .await;
    }
}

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
        "expose": { "annotations": { "example.org/note": "1" }, "ingressClassName": "proxy", "gatewayParentRefs": [{ "name": "edge" }] },
        "extraEnv": [{ "name": "POMBAL_CHAIN__RPC_URLS", "valueFrom": { "secretKeyRef": { "name": "rpc", "key": "urls" } } }],
        "image": { "pullSecrets": [{ "name": "registry" }] },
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
