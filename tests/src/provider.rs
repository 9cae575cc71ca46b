//! One on-chain identity and the members that present it.

use std::{fs, os::unix::fs::PermissionsExt};

use anyhow::{Context, ensure};

use crate::{Account, History, Member, MemberStatus, Status, Testbed, eventually, free_address, rpc_proxy::RpcProxy};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    /// `https` and `wss`, with a certificate from the testbed's CA.
    Tls,
    /// `http` and `ws`.
    Plain,
}

pub struct Provider {
    pub account: Account,
    pub members: Vec<Member>,
}

impl Provider {
    /// A registered provider whose members are all ready.
    pub async fn launch(testbed: &Testbed, size: usize, transport: Transport) -> Provider {
        Provider::launch_with(testbed, size, transport, &[]).await
    }

    /// The same, with these `POMBAL_…` variables and their values.
    pub async fn launch_with(
        testbed: &Testbed,
        size: usize,
        transport: Transport,
        variables: &[(&str, &str)],
    ) -> Provider {
        let mut provider = Provider::configure(testbed, size, transport).await;
        for (variable, value) in variables {
            provider.set(variable, value);
        }
        provider.register(&provider.urls()).await;
        provider.start().await;
        provider
    }

    /// Registered, but not started. Its members know the chain only through `rpc`.
    pub async fn behind(testbed: &Testbed, size: usize, rpc: &RpcProxy) -> Provider {
        let mut provider = Provider::configure(testbed, size, Transport::Plain).await;
        provider.register(&provider.urls()).await;
        provider.set("POMBAL_CHAIN__RPC_URLS", &rpc.url);
        provider
    }

    /// What the `polygon` preset sets for the chain, and a subgraph. The chain has to keep mining.
    pub fn set_as_on_polygon(&mut self, rpc: &RpcProxy) {
        for (key, value) in [
            ("POLL_INTERVAL", "3s"),
            ("CALLS_PER_SECOND", "15"),
            ("MAX_HEAD_AGE", "60s"),
            ("GRAPH_URL", &rpc.graph_url),
        ] {
            self.set(&format!("POMBAL_CHAIN__{key}"), value);
        }
    }

    /// Funds a key and writes the settings, but runs nothing. A provider of one member has no `[cluster]`.
    pub async fn configure(testbed: &Testbed, size: usize, transport: Transport) -> Provider {
        let account = testbed.sdk.new_account().await;
        let peers: Vec<_> = (0..size).map(|_| free_address()).collect();
        let configure = |(index, peer): (usize, &String)| {
            let folder = testbed.folder().join(format!("{}-member-{index}", &account.address[..8]));
            fs::create_dir(&folder)?;
            fs::write(folder.join("provider.key"), &account.key)?;
            fs::set_permissions(folder.join("provider.key"), fs::Permissions::from_mode(0o600))?;

            let (api, admin) = (free_address(), free_address());
            let (url, tls) = match transport {
                Transport::Tls => {
                    testbed.ca.issue(&folder)?;
                    (format!("https://{api}"), "tls_cert = \"cert.pem\"\ntls_key = \"key.pem\"\n")
                }
                Transport::Plain => (format!("http://{api}"), ""),
            };
            let cluster = match size {
                1 => String::new(),
                _ => format!("\n[cluster]\nlisten = {peer:?}\nadvertise = {peer:?}\npeers = {peers:?}\n"),
            };
            let world = testbed.settings();
            let settings = format!(
                r#"data_dir = "data"

[provider]
key_file = "provider.key"

[admin]
listen = "{admin}"

[api]
listen = "{api}"
public_url = "{url}"
{tls}{cluster}{world}"#
            );
            let member = Member::new(folder, url, format!("http://{admin}"), peer.clone(), testbed.http.clone());
            fs::write(member.settings_file(), settings)?;
            Ok(member)
        };
        let members = peers.iter().enumerate().map(configure).collect::<anyhow::Result<_>>();
        Provider { members: members.expect("cannot write a member's files"), account }
    }

    /// Gives every member a `POMBAL_…` variable, from its next start.
    pub fn set(&mut self, variable: &str, value: &str) {
        self.members.iter_mut().for_each(|member| member.set(variable, value));
    }

    /// Sets every member's `cluster.peers` to these members, from its next start.
    pub fn list_peers(&mut self, voters: &[usize]) {
        let peers: Vec<_> = voters.iter().map(|&voter| self.members[voter].cluster_address.clone()).collect();
        self.set("POMBAL_CLUSTER__PEERS", &peers.join(","));
    }

    /// Waits until each of these is ready, and sees just these as the cluster, all voting and with empty spools.
    pub async fn wait_for_voters(&self, voters: &[usize]) {
        for member in voters.iter().map(|&voter| &self.members[voter]) {
            member.wait_until_ready().await;
            let is_whole = async || {
                let status: Status = serde_json::from_slice(&member.admin("/status").await?)?;
                let is_well =
                    |it: &MemberStatus| matches!(&*it.role, "leader" | "follower") && it.spool_bytes == Some(0);
                ensure!(status.members.len() == voters.len() && status.members.iter().all(is_well), "{status:?}");
                Ok(())
            };
            member.eventually(&format!("sees {} healthy voters", voters.len()), is_whole).await;
        }
    }

    /// Whether any member has logged a line with all of these.
    pub fn has_logged(&self, words: &[&str]) -> bool {
        self.running().any(|member| member.log().lines().any(|line| words.iter().all(|it| line.contains(it))))
    }

    pub fn address(&self) -> &str {
        &self.account.address
    }

    pub fn urls(&self) -> Vec<&str> {
        self.members.iter().map(|member| member.url.as_str()).collect()
    }

    pub fn running(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(|member| member.is_started())
    }

    /// `pombal register`.
    pub async fn register(&self, urls: &[&str]) {
        // Each offers more for gas than the last block paid, which raises the price past what another has just been quoted.
        static ONE_AT_A_TIME: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
        let _turn = ONE_AT_A_TIME.lock().await;
        self.members[0].run("register", urls).await.expect("cannot register");
    }

    /// Starts the members that are not running, and waits until all are ready.
    pub async fn start(&mut self) {
        self.members.iter_mut().filter(|member| !member.is_started()).for_each(Member::spawn);
        for member in &self.members {
            member.wait_until_ready().await;
        }
    }

    /// SIGKILL to all at once, so that none sees another go.
    pub fn kill(&mut self) {
        self.running().for_each(|member| member.signal(rustix::process::Signal::KILL));
        self.members.iter_mut().for_each(Member::kill);
    }

    /// The index of the running member that leads.
    pub async fn leader(&self) -> usize {
        eventually("a running member leads", async || {
            let status = self.running().next().context("no member runs")?.status().await?;
            let address = status.leader_address().context("there is no leader")?;
            let leads = |member: &Member| member.is_started() && member.cluster_address == address;
            self.members.iter().position(leads).with_context(|| format!("{address} leads"))
        })
        .await
    }

    /// Waits until the running members together have counted at least `count` messages with this outcome.
    pub async fn wait_for_outcome(&self, outcome: &str, count: u64) {
        eventually(&format!("{count} messages are counted as {outcome}"), async || {
            let counted = self.outcomes(outcome).await?;
            ensure!(counted >= count, "{counted} are");
            Ok(())
        })
        .await
    }

    /// How many messages the running members together have counted with this outcome.
    pub async fn outcomes(&self, outcome: &str) -> anyhow::Result<u64> {
        self.counted("pombal_ingest_messages_total", outcome).await
    }

    /// The sum of one outcome of any counter over the running members. A message may count once for each listener.
    pub async fn counted(&self, name: &str, outcome: &str) -> anyhow::Result<u64> {
        let mut total = 0;
        for member in self.running() {
            total += member.metric(name, &format!("outcome=\"{outcome}\"")).await?;
        }
        Ok(total)
    }

    /// Waits until one member serves `count` rows, then checks that every running member at once serves the same.
    pub async fn agreed_history(&self, stream: &str, partition: u32, count: usize) -> History {
        let first = self.running().next().expect("no member runs");
        let history = first.wait_for_rows(stream, partition, count).await;
        for member in self.running() {
            let theirs = member.history(stream, partition).await.expect("cannot read the history");
            assert_eq!(theirs, history, "{} and {} differ", member.url, first.url);
        }
        history
    }
}
