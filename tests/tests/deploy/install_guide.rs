//! The guide's commands for one machine, word for word. The environment puts the testbed's chain in place of Polygon
//! and Pebble in place of Let's Encrypt, and a hosts file stands for the DNS record.

use std::{fs, path::Path, process::Command, time::Duration};

use pombal_tests::{Protocol, Provider, Server, Testbed, Transport, eventually, free_port, holds, process::Process};
use serde_json::{Value, json};

use crate::{binary, line, run, shipped};

/// The shell blocks of the guide's first section.
fn steps() -> Vec<String> {
    let guide = fs::read_to_string(shipped("docs/install.md")).unwrap();
    let section = guide.split("\n## ").find(|section| section.starts_with("One machine")).unwrap();
    section.split("```sh\n").skip(1).map(|block| block.split("```").next().unwrap().trim().to_owned()).collect()
}

fn with_hosts(folder: &Path, rest: &str) -> Command {
    line(&format!(
        "bwrap --die-with-parent --unshare-pid --dev-bind / / --ro-bind {}/hosts /etc/hosts {rest}",
        folder.display()
    ))
}

/// Returns it with its directory's URL. Its root is added to `trusted.pem`. It validates names at `tls_port`.
async fn start_pebble(testbed: &Testbed, tls_port: u16) -> (Process, String) {
    let (folder, [port, management]) = (testbed.folder(), [free_port(), free_port()]);
    fs::write(folder.join("hosts"), "127.0.0.1 localhost store.example.org\n").unwrap();
    testbed.ca.issue(folder).unwrap();
    let settings = json!({ "pebble": {
        "listenAddress": format!("127.0.0.1:{port}"), "managementListenAddress": format!("127.0.0.1:{management}"),
        "certificate": folder.join("cert.pem"), "privateKey": folder.join("key.pem"), "httpPort": 80, "tlsPort": tls_port,
    } });
    fs::write(folder.join("pebble.json"), settings.to_string()).unwrap();
    let mut pebble = with_hosts(folder, &format!("pebble -config {}/pebble.json", folder.display()));
    pebble.env("PEBBLE_VA_NOSLEEP", "1").env("PEBBLE_WFE_NONCEREJECT", "0");
    let pebble = Process::spawn(pebble, &folder.join("pebble.log"));
    let url = format!("https://127.0.0.1:{management}/roots/0");
    let root = eventually("Pebble has a root", async || testbed.http.get(Protocol::Http1, &url).await?.ok()).await;
    fs::write(folder.join("trusted.pem"), [&root[..], &fs::read(&testbed.ca.file).unwrap()].concat()).unwrap();
    (pebble, format!("https://127.0.0.1:{port}/dir"))
}

#[tokio::test]
async fn the_guide_ends_with_a_stored_message_read_back_under_a_certificate_from_acme() {
    let testbed = Testbed::start().await;
    let (folder, home) = (testbed.folder(), testbed.folder().join("home"));
    fs::create_dir(&home).unwrap();
    let (pebble, directory) = start_pebble(&testbed, 443).await;
    let shell = |step: &str| {
        let mut shell = with_hosts(folder, "sh -ec");
        let path = format!("{}:{}", Path::new(&binary()).parent().unwrap().display(), std::env::var("PATH").unwrap());
        shell.arg(step).current_dir(&home).env("PATH", path);
        for (section, keys) in testbed.settings().parse::<toml::Table>().unwrap() {
            for (key, value) in keys.as_table().unwrap() {
                shell.env(
                    format!("POMBAL_{section}__{key}").to_uppercase(),
                    value.as_str().map_or(value.to_string(), Into::into),
                );
            }
        }
        shell.env("POMBAL_API__ACME_DIRECTORY", &directory).env("SSL_CERT_FILE", folder.join("trusted.pem"));
        shell
    };
    let [init, register, serve, doctor, read] = &steps()[..] else { panic!("the guide has other steps now") };

    let printed = run(shell(init)).await.unwrap();
    let provider = printed.split([' ', '.']).find(|word| word.starts_with("0x")).unwrap();
    assert!(run(shell(register)).await.unwrap_err().to_string().contains("has no funds"));
    testbed.sdk.fund(provider).await;
    run(shell(register)).await.unwrap();
    let member = Process::spawn(shell(serve), &folder.join("member.log"));
    let is_well = async || holds!(run(shell(doctor)).await?.lines().all(|line| line.starts_with("ok ")));
    eventually("the doctor finds nothing", is_well).await;

    // This client cannot resolve the member's name, so it is in the partition first, and the member dials it.
    let (_, owner) = testbed.sdk.user(Server::Own).await;
    let stream = owner.create_public_stream("/hello").await;
    owner.publish(&stream, 0, json!("before the assignment")).await;
    owner.assign_without_waiting(&stream, provider).await;
    owner.subscribe(&stream).await;
    let sent = owner.publish(&stream, 0, json!({ "text": "hello" })).await;
    let is_read_back = async || {
        let mut read = shell(read);
        read.env("STREAM", &stream);
        let rows: Vec<Value> = serde_json::from_str(&run(read).await?)?;
        holds!(rows.last().is_some_and(|row| row["timestamp"] == sent.timestamp && row["content"]["text"] == "hello"))
    };
    eventually("the message is read back", is_read_back).await;

    // The certificate outlives a restart, with no authority to ask.
    drop((pebble, member));
    eventually("the member has stopped", async || holds!(run(shell("pombal status")).await.is_err())).await;
    let _member = Process::spawn(shell(serve), &folder.join("member.log"));
    eventually("the message is read back again", is_read_back).await;
}

#[tokio::test]
async fn a_member_whose_name_does_not_reach_it_yet_waits_says_so_and_gets_its_certificate_later() {
    let testbed = Testbed::start().await;
    let validated_port = free_port();
    let (_pebble, directory) = start_pebble(&testbed, validated_port).await;
    let mut provider = Provider::configure(&testbed, 1, Transport::Plain).await;
    provider.set("POMBAL_API__PUBLIC_URL", "https://store.example.org");
    provider.set("POMBAL_API__ACME_EMAIL", "ops@example.org");
    provider.set("POMBAL_API__ACME_DIRECTORY", &directory);
    provider.set("SSL_CERT_FILE", testbed.folder().join("trusted.pem").to_str().unwrap());
    provider.start().await;
    let member = &provider.members[0];
    member.wait_for_log(&["cannot get a certificate, and trying again in 1m"]).await;
    assert_eq!(member.gauge("pombal_tls_certificate_missing").await.unwrap(), 1.0);

    // From now on the name reaches the member.
    let listener = tokio::net::TcpListener::bind(("127.0.0.1", validated_port)).await.unwrap();
    let address = member.url.trim_start_matches("http://").to_owned();
    tokio::spawn(async move {
        while let Ok((mut caller, _)) = listener.accept().await {
            let mut member = tokio::net::TcpStream::connect(&address).await.unwrap();
            tokio::spawn(async move { tokio::io::copy_bidirectional(&mut caller, &mut member).await });
        }
    });
    let orders = || fs::read_to_string(testbed.folder().join("pebble.log")).unwrap().matches("Added order").count();
    tokio::time::sleep(Duration::from_secs(30)).await;
    assert_eq!(orders(), 1);
    member.wait_for_gauge("pombal_tls_certificate_missing", 0.0).await;
    assert_eq!(orders(), 2);
}
