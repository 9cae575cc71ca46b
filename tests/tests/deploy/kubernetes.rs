//! A real kube-apiserver, etcd and controller manager. With no kubelet, pods are admitted and stay pending, until a test
//! reports them as running.

use std::{fs, path::PathBuf};

use pombal_tests::{Ca, Folder, eventually, free_port, holds, process::Process, require_loopback_only};
use serde_json::{Value, json};
use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
};

use crate::{
    chart::{NAMESPACE, chart_with},
    line, run,
};

/// These belong to other projects, and stand here without their schemas.
const CUSTOM_KINDS: [(&str, &str, &str); 5] = [
    ("monitoring.coreos.com", "v1", "ServiceMonitor"),
    ("monitoring.coreos.com", "v1", "PrometheusRule"),
    ("cert-manager.io", "v1", "Certificate"),
    ("gateway.networking.k8s.io", "v1", "HTTPRoute"),
    ("gateway.envoyproxy.io", "v1alpha1", "ClientTrafficPolicy"),
];

pub struct Kubernetes {
    _servers: [Process; 3],
    folder: Folder,
}

impl Kubernetes {
    pub async fn start() -> Kubernetes {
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
             --controllers statefulset,serviceaccount,garbagecollector,job,endpointslice"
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
        for (group, version, kind) in CUSTOM_KINDS {
            let plural = format!("{}s", kind.to_lowercase().replace("policy", "policie"));
            let schema =
                json!({ "openAPIV3Schema": { "type": "object", "x-kubernetes-preserve-unknown-fields": true } });
            let definition = json!({
                "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
                "metadata": { "name": format!("{plural}.{group}"), "annotations": { "api-approved.kubernetes.io": "unapproved" } },
                "spec": {
                    "group": group, "scope": "Namespaced", "names": { "kind": kind, "plural": plural },
                    "versions": [{ "name": version, "served": true, "storage": true, "schema": schema }],
                },
            });
            kubernetes.create(definition).await.unwrap();
        }
        kubernetes.create(json!({ "apiVersion": "v1", "kind": "Node", "metadata": { "name": "node" } })).await.unwrap();
        eventually("the controllers run", async || kubernetes.run("kubectl get serviceaccount default").await).await;
        kubernetes
    }

    pub fn config_file(&self) -> PathBuf {
        self.folder.path().join("kubeconfig")
    }

    /// Does for a member's pod what the scheduler and the kubelet would.
    pub async fn report_running(&self, member: usize, address: &str, is_ready: bool) {
        let pod = format!("pombal-{member}");
        let node = format!("kubectl get pod {pod} --output jsonpath={{.spec.nodeName}}");
        if eventually(&format!("{pod} exists"), async || self.run(&node).await).await.is_empty() {
            let binding = json!({ "apiVersion": "v1", "kind": "Binding", "metadata": { "name": pod }, "target": { "name": "node" } });
            self.create(binding).await.unwrap();
        }
        let ready = json!({ "type": "Ready", "status": if is_ready { "True" } else { "False" } });
        let status =
            json!({ "phase": "Running", "podIP": address, "podIPs": [{ "ip": address }], "conditions": [ready] });
        self.run(&format!("kubectl patch pod {pod} --subresource status --patch {}", json!({ "status": status })))
            .await
            .unwrap();
    }

    /// Does for one Service what kube-proxy would, until it is dropped.
    pub async fn forward_service(&self, service: &str) {
        let address =
            self.run(&format!("kubectl get service {service} --output jsonpath={{.spec.clusterIP}}")).await.unwrap();
        run(line(&format!("ip address add {address}/32 dev lo"))).await.unwrap();
        let listener = TcpListener::bind((address, 80)).await.unwrap();
        let ready = format!(
            "kubectl get endpointslices --selector kubernetes.io/service-name={service}
             --output jsonpath={{.items[*].endpoints[?(@.conditions.ready==true)].addresses[0]}}"
        );
        loop {
            let (mut caller, _) = listener.accept().await.unwrap();
            for pod in self.run(&ready).await.unwrap().split_whitespace() {
                if let Ok(mut pod) = TcpStream::connect((pod, 8080)).await {
                    tokio::spawn(async move { copy_bidirectional(&mut caller, &mut pod).await });
                    break;
                }
            }
        }
    }

    pub async fn upgrade(&self, values: &[&Value]) -> anyhow::Result<String> {
        self.run(&format!("helm upgrade --install pombal {}", chart_with(&self.folder, values))).await
    }

    pub async fn run(&self, text: &str) -> anyhow::Result<String> {
        let mut command = line(text);
        command.env("KUBECONFIG", self.config_file()).env("HOME", self.folder.path());
        run(command).await
    }

    pub async fn create(&self, object: Value) -> anyhow::Result<String> {
        let file = self.folder.path().join("object.json");
        fs::write(&file, object.to_string())?;
        self.run(&format!("kubectl create --filename {}", file.display())).await
    }

    /// Installs or upgrades. Every object, the test's pod too, must also pass strict validation without a warning.
    pub async fn deploy(&self, values: &[&Value]) -> String {
        let (chart, file) = (chart_with(&self.folder, values), self.folder.path().join("rendered.yaml"));
        let notes = self.upgrade(values).await.unwrap();
        fs::write(&file, self.run(&format!("helm template --kube-version 1.34.0 pombal {chart}")).await.unwrap())
            .unwrap();
        let strictly = "--server-side --force-conflicts --dry-run=server --validate=strict --warnings-as-errors";
        self.run(&format!("kubectl apply {strictly} --filename {}", file.display())).await.unwrap();
        notes
    }

    pub async fn comes_to_have(&self, kinds: &str, count: usize) {
        eventually(&format!("there are {count} of {kinds}"), async || {
            let names = self.run(&format!("kubectl get {kinds} --output name")).await?;
            holds!(names.lines().count() == count, "there are {names}")
        })
        .await;
    }
}
