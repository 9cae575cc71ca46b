//! `pombal read` and `pombal purge`, on a channel that two providers store.

use std::{fs, os::unix::fs::PermissionsExt, process::Output};

use anyhow::ensure;
use futures::future::join_all;
use pombal_proto::SigningKey;
use pombal_tests::{
    Member, Provider, Server, Testbed, Transport, eventually,
    publisher::{Note, Publisher},
    signed::throwaway_key,
};
use serde_json::{Value, json};

/// The command line of one user, for one stream.
#[derive(Clone)]
struct Cli {
    stream: String,
    flags: Vec<String>,
}

impl Cli {
    fn with(&self, flags: &[&str]) -> Cli {
        let flags = self.flags.iter().cloned().chain(flags.iter().map(|flag| flag.to_string())).collect();
        Cli { stream: self.stream.clone(), flags }
    }

    fn signing(&self, testbed: &Testbed, key: &SigningKey) -> Cli {
        let file = testbed.folder().join(format!("{}.key", key.address()));
        fs::write(&file, hex::encode(key.secret_bytes())).unwrap();
        fs::set_permissions(&file, fs::Permissions::from_mode(0o600)).unwrap();
        self.with(&["--key-file", file.to_str().unwrap()])
    }

    /// `settings` only lends its `[chain]` section, and need not be running.
    async fn run(&self, settings: &Member, subcommand: &str) -> Output {
        let args: Vec<_> = [&self.stream].into_iter().chain(&self.flags).map(String::as_str).collect();
        settings.output(subcommand, &args).await.unwrap()
    }

    async fn read(&self, settings: &Member) -> Vec<u8> {
        let output = self.run(settings, "read").await;
        assert!(output.status.success(), "{:?}: {output:?}", self.flags);
        output.stdout
    }

    async fn contents(&self, settings: &Member) -> Value {
        let rows: Vec<Value> = serde_json::from_slice(&self.read(settings).await).unwrap();
        rows.iter().map(|row| row["content"].clone()).collect()
    }

    async fn assert_read_fails(&self, settings: &Member) {
        let output = self.run(settings, "read").await;
        assert_eq!(output.status.code(), Some(1), "{:?}: {output:?}", self.flags);
        assert!(output.stdout.is_empty() && !output.stderr.is_empty(), "{:?}: {output:?}", self.flags);
    }

    async fn assert_purges_at(&self, settings: &Member, providers: usize) {
        let output = self.run(settings, "purge").await;
        let lines: Vec<_> = std::str::from_utf8(&output.stdout).unwrap().lines().collect();
        assert_eq!(lines.len(), 3, "{output:?}");
        assert_eq!(lines[2], format!("erased on {providers} of 2 providers"), "{output:?}");
        assert_eq!(output.status.code(), Some(i32::from(providers < 2)), "{output:?}");
    }
}

/// What each running member holds, asked without the client under test.
async fn held(providers: &[Provider], key: &SigningKey, stream: &str) -> anyhow::Result<Vec<Value>> {
    let mut held = Vec::new();
    for member in providers.iter().flat_map(Provider::running) {
        let rows: Vec<Value> = member.signed_get(key, stream, 1, "last?count=99").await?.json()?;
        held.push(rows.iter().map(|row| row["content"].clone()).collect());
    }
    Ok(held)
}

#[tokio::test]
async fn read_outlasts_dying_endpoints_and_purge_erases_at_both_providers() {
    let testbed = Testbed::start_to_wait().await;
    let mut providers =
        [Provider::launch(&testbed, 3, Transport::Tls).await, Provider::launch(&testbed, 3, Transport::Tls).await];
    let (account, owner) = testbed.sdk.user(Server::None).await;
    let key = account.signing_key();
    let stream = owner.create_stream("/room-1", json!({ "partitions": 2 })).await;
    for provider in &providers {
        owner.assign(&stream, provider.address()).await;
    }
    let publisher = Publisher::start(&testbed).await;
    // Two members of each provider listen.
    publisher.join(&stream, 1, 4).await;
    let mut times = Vec::new();
    for number in 0..6 {
        let note = Note::json(&stream, 1, json!(number));
        publisher.publish(&note, &key).await;
        times.push(note.timestamp.to_string());
    }
    eventually("both providers hold every message", async || {
        let held = held(&providers, &key, &stream).await?;
        ensure!(held == vec![json!([0, 1, 2, 3, 4, 5]); 6], "they hold {held:?}");
        Ok(())
    })
    .await;

    let settings = &Provider::configure(&testbed, 1, Transport::Tls).await.members[0];
    let bare = Cli { stream: stream.clone(), flags: vec!["--partition".into(), "1".into()] };
    let (trust, loopback) = (["--ca-file", testbed.ca.file.to_str().unwrap()], ["--allow-loopback"]);
    let anonymous = bare.with(&trust).with(&loopback);
    let (cli, stranger) = (anonymous.signing(&testbed, &key), anonymous.signing(&testbed, &throwaway_key()));
    let everything = cli.with(&["--from", "0"]);

    assert_eq!(cli.with(&["--last", "2"]).contents(settings).await, json!([4, 5]));
    assert_eq!(cli.with(&["--last", "2", "--to", &times[3]]).contents(settings).await, json!([2, 3]));
    assert_eq!(cli.with(&["--from", &times[3]]).contents(settings).await, json!([3, 4, 5]));
    assert_eq!(cli.with(&["--from", &times[1], "--to", &times[2]]).contents(settings).await, json!([1, 2]));
    for (format, ending) in [("raw", &b""[..]), ("metadata", b"\n")] {
        let (member, query) = (&providers[1].members[2], format!("from?fromTimestamp=0&format={format}"));
        let direct = member.signed_get(&key, &stream, 1, &query).await.unwrap().ok().unwrap();
        let printed = everything.with(&["--format", format, "--url", &member.url]).read(settings).await;
        assert_eq!(printed, [&direct[..], ending].concat(), "{format}");
    }

    anonymous.assert_read_fails(settings).await;
    stranger.assert_read_fails(settings).await;
    // Without the flag, a loopback URL is refused; without the authority, so is the certificate.
    bare.with(&trust).signing(&testbed, &key).assert_read_fails(settings).await;
    bare.with(&loopback).signing(&testbed, &key).assert_read_fails(settings).await;

    stranger.with(&[&times[0]]).assert_purges_at(settings, 0).await;
    let in_seconds = &times[0][..10];
    for (targets, cause) in [(&[in_seconds][..], "looks like seconds"), (&[&format!("{}:7", times[0])], "--partition")]
    {
        let output = cli.with(targets).run(settings, "purge").await;
        let [printed, said] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
        assert!(said.contains("nothing was erased") && said.contains(cause), "{said}");
        assert!(!output.status.success() && !printed.contains("erased on"), "{printed}");
    }
    cli.with(&[&times[1], &format!("{}:0", times[2])]).assert_purges_at(settings, 2).await;
    assert_eq!(held(&providers, &key, &stream).await.unwrap(), vec![json!([0, 3, 4, 5]); 6]);

    // Several reads each time, since any one may start at an endpoint that works.
    let assert_reads = async |expected: Value| {
        assert_eq!(join_all([(); 6].map(|()| everything.contents(settings))).await, vec![expected; 6]);
    };
    providers.iter_mut().for_each(|provider| provider.members[0].kill());
    assert_reads(json!([0, 3, 4, 5])).await;
    cli.with(&[&times[3]]).assert_purges_at(settings, 2).await;
    assert_eq!(held(&providers, &key, &stream).await.unwrap(), vec![json!([0, 4, 5]); 4]);

    // Its last member still answers, but only with 503.
    providers[0].members[1].kill();
    assert_reads(json!([0, 4, 5])).await;
    providers[0].kill();
    cli.with(&[&times[4]]).assert_purges_at(settings, 1).await;
    assert_reads(json!([0, 5])).await;

    // Asking again finishes the job, as what is no longer there counts as erased.
    providers[0].start().await;
    assert_eq!(held(&providers[..1], &key, &stream).await.unwrap(), vec![json!([0, 4, 5]); 3]);
    cli.with(&[&times[4]]).assert_purges_at(settings, 2).await;
    assert_eq!(held(&providers, &key, &stream).await.unwrap(), vec![json!([0, 5]); 5]);

    providers.iter_mut().for_each(Provider::kill);
    everything.assert_read_fails(settings).await;
}
