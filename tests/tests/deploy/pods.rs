//! Real members, started as a kubelet would start them from the rendered chart.
//!
//! Each pod has a network namespace with an address on a closed bridge, and a read-only root with only the binary, the
//! system's libraries and its volumes. Its name comes from the rendered Services.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::ensure;
use pombal_tests::{
    Journal, Provider, Testbed, Transport, data_path, eventually, faults::Network, holds, process::Process,
    publisher::Publisher,
};
use serde_json::{Value, json};

use crate::{
    binary,
    chart::{NAMESPACE, find, render},
    run, shipped, words,
};

const MEMBERS: usize = 3;
/// The host of the bridge, the probes, and the pods that are no members.
const NODE: usize = MEMBERS;

struct Kubelet {
    objects: Vec<Value>,
    network: Network,
    folder: PathBuf,
}

fn address(host: usize) -> String {
    format!("10.99.0.{}", host + 1)
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not text"))
}

impl Kubelet {
    fn on(&self, host: usize, line: &str) -> Command {
        words(self.network.entrance(host).iter().map(String::as_str).chain(line.split_whitespace()))
    }

    async fn wire(&self) {
        let ip = async |host, line: String| run(self.on(host, &format!("ip {line}"))).await.unwrap();
        ip(NODE, "link add name bridge0 up type bridge".into()).await;
        ip(NODE, format!("address add {}/24 dev bridge0", address(NODE))).await;
        for host in 0..MEMBERS {
            let namespace = self.network.entrance(host)[1].replace("--net=", "");
            ip(NODE, format!("link add name pod{host} master bridge0 up type veth peer name eth0 netns {namespace}"))
                .await;
            ip(host, format!("address add {}/24 dev eth0", address(host))).await;
            ip(host, "link set dev eth0 up".into()).await;
        }

        let set = &find(&self.objects, "StatefulSet", "pombal")["spec"];
        let service = find(&self.objects, "Service", text(&set["serviceName"]));
        assert_eq!(
            (&service["spec"]["clusterIP"], &service["spec"]["selector"]),
            (&json!("None"), &set["template"]["metadata"]["labels"])
        );
        let record = |host| {
            format!("{} pombal-{host}.{}.{NAMESPACE}.svc.cluster.local\n", address(host), text(&set["serviceName"]))
        };
        fs::write(self.folder.join("hosts"), (0..MEMBERS).map(record).collect::<String>()).unwrap();
        fs::write(self.folder.join("nsswitch.conf"), "hosts: files\n").unwrap();
    }

    fn members_spec(&self) -> &Value {
        &find(&self.objects, "StatefulSet", "pombal")["spec"]["template"]["spec"]
    }

    /// The folder behind a volume. A Secret is a folder of its name, which the test has filled.
    fn volume(&self, spec: &Value, pod: &str, name: &str) -> PathBuf {
        let own = self.folder.join(format!("{name}-{pod}"));
        let Some(volume) = items(&spec["volumes"]).find(|it| it["name"] == name) else {
            assert_eq!(
                find(&self.objects, "StatefulSet", "pombal")["spec"]["volumeClaimTemplates"][0]["metadata"]["name"],
                name
            );
            return own;
        };
        fs::create_dir_all(&own).unwrap();
        if let Some(map) = volume["configMap"]["name"].as_str() {
            let data = find(&self.objects, "ConfigMap", map)["data"].as_object().unwrap();
            data.iter().for_each(|(file, content)| fs::write(own.join(file), text(content)).unwrap());
        } else if let Some(secret) = volume["secret"]["secretName"].as_str().map(|name| self.folder.join(name)) {
            if volume["secret"]["items"].is_null() {
                return secret;
            }
            for item in items(&volume["secret"]["items"]) {
                fs::copy(secret.join(text(&item["key"])), own.join(text(&item["path"]))).unwrap();
            }
        } else if let Some(claim) = volume["persistentVolumeClaim"]["claimName"].as_str() {
            return self.folder.join(claim);
        }
        own
    }

    /// With `exec`, those arguments take the place of the container's own.
    fn container(&self, spec: &Value, pod: &str, host: usize, exec: Option<&str>) -> Command {
        let dockerfile = fs::read_to_string(shipped("deploy/Dockerfile")).unwrap();
        let entry: Value =
            dockerfile.lines().find_map(|line| line.strip_prefix("ENTRYPOINT ")).unwrap().parse().unwrap();
        let (container, user, dir) =
            (&spec["containers"][0], &spec["securityContext"]["runAsUser"], self.folder.display());
        let mut command = self.on(
            host,
            &format!(
                "bwrap --die-with-parent --unshare-user --uid {user} --gid {user} --cap-drop ALL --clearenv --dev /dev
             --ro-bind /proc /proc --ro-bind /lib /lib --ro-bind-try /lib64 /lib64 --ro-bind {} {}
             --ro-bind {dir}/hosts /etc/hosts --ro-bind {dir}/nsswitch.conf /etc/nsswitch.conf",
                binary(),
                text(&entry[0]),
            ),
        );
        for mount in items(&container["volumeMounts"]) {
            let source = self.volume(spec, pod, text(&mount["name"]));
            fs::create_dir_all(source.join(if mount["name"] == "data" { "lost+found" } else { "" })).unwrap();
            command
                .arg(if mount["readOnly"] == true { "--ro-bind" } else { "--bind" })
                .arg(source)
                .arg(text(&mount["mountPath"]));
        }
        let mut defined: Vec<(String, String)> = Vec::new();
        for variable in items(&container["env"]) {
            let value = match variable["valueFrom"]["fieldRef"]["fieldPath"] == "metadata.name" {
                true => pod.to_owned(),
                false => defined
                    .iter()
                    .fold(text(&variable["value"]).to_owned(), |it, (name, value)| it.replace(name, value)),
            };
            command.args(["--setenv", text(&variable["name"]), &value]);
            defined.push((format!("$({})", text(&variable["name"])), value));
        }
        command.args(["--remount-ro", "/", text(&entry[0])]);
        match exec {
            Some(line) => command.args(line.split(' ')),
            None => command.args(items(&container["args"]).map(text)),
        };
        command
    }

    fn start_members(&self) -> Vec<Process> {
        let start = |host| {
            let command = self.container(self.members_spec(), &format!("pombal-{host}"), host, None);
            Process::spawn(command, &self.folder.with_file_name(format!("pombal-{host}.log")))
        };
        (0..MEMBERS).map(start).collect()
    }

    fn port(&self, name: &Value) -> &Value {
        &items(&self.members_spec()["containers"][0]["ports"]).find(|port| port["name"] == *name).unwrap()["containerPort"]
    }

    async fn probe(&self, host: usize, probe: &str) -> anyhow::Result<String> {
        let get = &self.members_spec()["containers"][0][probe]["httpGet"];
        run(self.on(
            NODE,
            &format!("curl --fail --silent http://{}:{}{}", address(host), self.port(&get["port"]), text(&get["path"])),
        ))
        .await
    }

    async fn wait_for_probes(&self) {
        for host in 0..MEMBERS {
            for probe in ["startupProbe", "readinessProbe", "livenessProbe"] {
                eventually(&format!("pod {host} passes its {probe}"), async || self.probe(host, probe).await).await;
            }
        }
    }

    /// Through the member's own Service, under its public name.
    async fn read(&self, host: usize, path: &str, ca_file: &Path) -> anyhow::Result<Value> {
        let service = find(&self.objects, "Service", &format!("pombal-{host}"));
        let name = text(&service["metadata"]["annotations"]["external-dns.alpha.kubernetes.io/hostname"]);
        let port = &service["spec"]["ports"][0];
        let route = format!("{name}:{}:{}:{}", port["port"], address(host), self.port(&port["targetPort"]));
        let curl =
            format!("curl --fail --silent --cacert {} --connect-to {route} https://{name}{path}", ca_file.display());
        Ok(run(self.on(NODE, &curl)).await?.parse()?)
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_rendered_pods_form_a_cluster_pass_their_probes_and_come_back_from_a_backup() {
    let testbed = Testbed::start().await;
    let provider = Provider::configure(&testbed, 1, Transport::Plain).await;
    let (folder, publisher) = (testbed.folder().join("kubelet"), Publisher::start_as_entry_point(&testbed).await);
    ["provider", "site", "peers"].iter().for_each(|secret| fs::create_dir_all(folder.join(secret)).unwrap());
    fs::write(folder.join("provider/provider.key"), &provider.account.key).unwrap();
    fs::write(folder.join("peers/cluster.secret"), "s".repeat(32)).unwrap();
    testbed.ca.issue_for(&folder, &["*.store.example.org"]).unwrap();
    for (from, to) in [("cert.pem", "site/tls.crt"), ("key.pem", "site/tls.key")] {
        fs::rename(folder.join(from), folder.join(to)).unwrap();
    }

    let (mut settings, (node_id, url)) = (toml::from_str::<Value>(&testbed.settings()).unwrap(), publisher.address());
    settings["overlay"] = json!({ "entry_points": [{ "node_id": node_id.to_string(), "url": url }] });
    settings["traces"] = json!({ "sample_ratio": 0.5 });
    settings["storage"] = json!({ "spool_max": 1_000_000_000 });
    let values = json!({
        "settings": settings, "expose": { "kind": "loadBalancer" }, "tls": { "existingSecret": "site" },
        "backup": { "enabled": true, "existingClaim": "backups" }, "clusterSecret": { "existingSecret": "peers" },
    });
    let mut network = Network::create(MEMBERS + 1, testbed.folder()).await;
    network.route(&testbed.rpc_url, None).await;
    network.route(&url, None).await;
    let kubelet = Kubelet { objects: render(&[&values]).await.unwrap(), network, folder };
    kubelet.wire().await;
    let mut members = kubelet.start_members();
    kubelet.wait_for_probes().await;

    let registered = run(kubelet.container(kubelet.members_spec(), "pombal-0", 0, Some("register"))).await.unwrap();
    assert!(registered.ends_with("is now registered at https://store.example.org\n"), "{registered}");
    let journal = Journal::assign(&testbed, &provider, publisher).await;
    journal.publisher.publish(&journal.note(100), &journal.key).await;
    let read_everywhere = async || {
        let mut answers = Vec::new();
        for host in 0..MEMBERS {
            answers.push(kubelet.read(host, &data_path(&journal.stream, 0, "last"), &testbed.ca.file).await?);
        }
        ensure!(answers.iter().all(|answer| *answer == answers[0] && answer[0].is_object()), "{answers:?}");
        Ok(answers)
    };
    let before = eventually("every member serves the message", read_everywhere).await;
    let helm_test =
        || run(kubelet.container(&find(&kubelet.objects, "Pod", "pombal-test")["spec"], "test", NODE, None));
    helm_test().await.unwrap();
    let backup = &find(&kubelet.objects, "CronJob", "pombal-backup")["spec"]["jobTemplate"]["spec"]["template"]["spec"];
    run(kubelet.container(backup, "backup", NODE, None)).await.unwrap();

    members.truncate(1);
    eventually("the survivor is unready", async || holds!(kubelet.probe(0, "readinessProbe").await.is_err())).await;
    kubelet.probe(0, "livenessProbe").await.unwrap();
    members.clear();
    eventually("it has stopped", async || holds!(kubelet.probe(0, "livenessProbe").await.is_err())).await;
    assert!(helm_test().await.is_err());

    // Member 2's claim is left, and is merged in later.
    (0..2).for_each(|host| fs::remove_dir_all(kubelet.folder.join(format!("data-pombal-{host}"))).unwrap());
    let restore = json!({ "restore": { "enabled": true, "erasureClaims": ["data-pombal-2"] } });
    let restoring = render(&[&values, &restore]).await.unwrap();
    run(kubelet.container(
        &find(&restoring, "Job", "pombal-restore")["spec"]["template"]["spec"],
        "restore",
        NODE,
        None,
    ))
    .await
    .unwrap();
    let recovering = render(&[&values, &json!({ "recover": { "enabled": true } })]).await.unwrap();
    let recover = &find(&recovering, "Job", "pombal-recover")["spec"]["template"]["spec"];
    run(kubelet.container(recover, "recover", NODE, None)).await.unwrap();
    let _members = kubelet.start_members();
    kubelet.wait_for_probes().await;
    assert_eq!(eventually("every member serves again", read_everywhere).await, before);
}
