//! One seed, from empty disks to the checker's verdict. The harness is also the operator, and follows the runbooks.

use std::{collections::BTreeSet, fmt::Write, panic::AssertUnwindSafe, time::Duration};

use anyhow::ensure;
use futures::FutureExt;
use rand::{Rng, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use rustix::process::Signal;
use tokio::time::{sleep, timeout};

use super::{
    Cut, Machine, Network, Site,
    bucket::{self, Bucket, Step, Work},
    checker::{History, Time},
    flip_bit,
    schedule::{self, Ambience, Episode, Strike},
    workload::{Guarded, Workload},
};
use crate::{
    Account, Member, Provider, Testbed, eventually, files_under, free_address, holds,
    pombo::{Channel, Kind, Mode, Role},
    rpc_proxy::{Fault, Manners, OverLimit, RpcProxy},
    s3::{self, Front, S3},
};

/// Three voters, and a spare.
const HOSTS: usize = 4;
/// For `bucket.cold_after`, a round of packing, and the shipping of that.
const UNTIL_COLD: Duration = Duration::from_secs(8);
/// On a busy machine a payload may not be cold by then, so its rewrite reads nothing. Each try takes a `compact`.
const TRAP_TIMEOUT: Duration = Duration::from_secs(240);
/// A whole history is a few dozen objects here, and has to be read within a client's patience.
const FRONT_MANNERS: s3::Manners = s3::Manners { throttles: 0.03, cuts: 0.03, ..s3::Manners::ROUGH };

/// A line of figures if the seed passed. Otherwise what was done, and what went wrong. With `s3` it has a bucket.
pub async fn run_seed(testbed: &Testbed, s3: Option<&S3>, seed: u64) -> Result<String, String> {
    let mut rng = StdRng::seed_from_u64(seed);
    let manners = Manners::draw(&mut rng);
    let (site, publisher) = Site::build_with(testbed, HOSTS, manners.clone(), seed).await;
    let Site { mut provider, mut network, machines, rpc } = site;
    let other_addresses = [(); HOSTS].map(|()| free_address());
    for (host, address) in other_addresses.iter().enumerate() {
        network.route(address, Some(host)).await;
    }
    provider.set("POMBAL_CHAIN__GRAPH_URL", &rpc.graph_url);
    provider.set("POMBAL_CHAIN__MAX_HEAD_AGE", "60s");
    // So that snapshots and scrubs happen all the time.
    provider.set("POMBAL_STORAGE__LOG_KEEP", "128KiB");
    provider.set("POMBAL_ERASURE__WITHIN", "20s");
    let mut bucket = None;
    if let Some(s3) = s3 {
        let (prefix, front) = (s3.prefix(&format!("seed-{seed}")), Front::start(s3, FRONT_MANNERS, seed).await);
        network.route(&front.address, None).await;
        prefix.give_to(&mut provider, &front.address, "3s");
        bucket = Some(Bucket { prefix, front });
    }
    let owner = testbed.sdk.new_account().await;
    let channel = Channel::create(testbed, &owner, Kind::Open).await;
    let gated = Channel::create(testbed, &owner, Kind::Visible(Mode::Closed)).await;
    channel.assign(&provider).await;
    let guarded = Guarded { once_public: channel.stream(Role::Interactions), gated: gated.stream(Role::Messages) };
    owner.assign_one(testbed, &guarded.gated, &provider).await;

    let workload = Workload::new(&channel, guarded, &provider.members, publisher, seed);
    workload.large_one_in.set(if bucket.is_some() { 10 } else { 20 });
    let steps = if bucket.is_some() { bucket::steps(seed) } else { Vec::new() };
    let episodes = schedule::episodes(seed, &mut rng);
    let world = World {
        testbed,
        owner: &owner,
        network: &network,
        machines: &machines,
        rpc: &rpc,
        workload: &workload,
        bucket: bucket.as_ref(),
    };
    let diary = format!("seed {seed}, provider {}, {manners:?}\n", &provider.address()[..8]);
    let mut run = Run { provider, world, voters: vec![0, 1, 2], other_addresses, workload: &workload, rng, diary };
    let outcome = AssertUnwindSafe(run.go(&episodes, &steps)).catch_unwind().await;

    let history = workload.history.take();
    workload.publisher.stop().await;
    let anomalies = history.check();
    let erased = history.purges.iter().filter(|purge| purge.end.is_some()).count();
    let (published, answers) = (history.published.len(), history.answers.len());
    let intrusions = history.intrusions().filter(|attempt| attempt.was_once_public).count();
    let shown = history.answers.iter().flat_map(|answer| &answer.rows).map(|(row, _)| row);
    let let_in = BTreeSet::from_iter(shown.filter(|row| history.forbidden.contains(row))).len();
    let figures = format!(
        "{published} messages, {answers} answers, {erased} purges, {intrusions} reads of a stream made private, and {} \
         forbidden messages, of which {let_in} were served for a while",
        history.forbidden.len()
    );
    // A run in which nobody got an answer would have nothing to find fault with.
    if anomalies.is_empty() && outcome.is_ok() && erased > 0 && answers > published / 8 && intrusions > 0 {
        return Ok(format!("seed {seed}{}: {figures}", if bucket.is_some() { ", with a bucket" } else { "" }));
    }
    let _ = writeln!(run.diary, "  {figures}");
    if let Err(panic) = outcome {
        let reason = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        let _ = writeln!(run.diary, "  the run broke off: {}", reason.unwrap_or_default());
    }
    for (anomaly, (count, example)) in anomalies {
        let _ = writeln!(run.diary, "  anomaly {anomaly:?}, {count} times, such as {example}");
    }
    Err(run.diary)
}

#[derive(Clone, Copy)]
struct World<'a> {
    testbed: &'a Testbed,
    /// Of every stream.
    owner: &'a Account,
    workload: &'a Workload,
    network: &'a Network,
    machines: &'a [Machine],
    rpc: &'a RpcProxy,
    bucket: Option<&'a Bucket>,
}

struct Run<'a> {
    provider: Provider,
    world: World<'a>,
    voters: Vec<usize>,
    /// Where each host's member can move to.
    other_addresses: [String; HOSTS],
    workload: &'a Workload,
    rng: StdRng,
    diary: String,
}

impl World<'_> {
    async fn afflict(self, episode: &Episode, [host, other]: [usize; 2], rng: &mut StdRng) {
        let World { network, machines, rpc, workload, .. } = self;
        let start = workload.now();
        let (from, to) = if rng.random() { (host, other) } else { (other, host) };
        match episode.ambience {
            Ambience::Nothing => {}
            Ambience::Isolation => network.isolate(host),
            Ambience::SplitPair => {
                [(from, to), (to, from)].into_iter().for_each(|(from, to)| network.cut(Cut::Bytes { from, to }))
            }
            Ambience::OneWayCalls => network.cut(Cut::Calls { from, to }),
            Ambience::OneWayBytes => network.cut(Cut::Bytes { from, to }),
            Ambience::Delay => network.delay(host, Duration::from_millis(rng.random_range(20..300))),
            Ambience::SlowDisk => machines[host].delay_syncs(Duration::from_millis(rng.random_range(50..800))),
            Ambience::SkewedClock => machines[host].skew_clock(rng.random_range(-600..600)),
            Ambience::RpcOutage => {
                rpc.fail([Fault::Down, Fault::Slow, Fault::RateLimit(OverLimit::Error)][rng.random_range(0..3)]).await
            }
        }
        sleep(episode.onset + episode.lengths[1]).await;
        network.heal();
        machines[host].delay_syncs(Duration::ZERO);
        machines[host].skew_clock(0);
        rpc.recover();
        if episode.ambience == Ambience::RpcOutage {
            workload.history.borrow_mut().outages.push((start, workload.now()));
        }
    }

    /// The RPC never shows the event.
    async fn make_a_stream_private(self) {
        let World { testbed, owner, rpc, workload, .. } = self;
        rpc.hiding_logs(owner.set_public(testbed, &workload.guarded.once_public, true, false)).await;
        workload.history.borrow_mut().restricted_at = Some(workload.now());
    }
}

impl Run<'_> {
    async fn go(&mut self, episodes: &[Episode], steps: &[Step]) {
        self.start_voters();
        self.settle().await;
        let workload = self.workload;
        let faults = async {
            let mut calm_since = Time::ZERO;
            for (number, episode) in episodes.iter().enumerate() {
                sleep(Duration::from_secs(1)).await;
                if number == 0 {
                    self.world.make_a_stream_private().await;
                }
                self.suffer(episode).await;
                let calm_again = self.settle().await;
                workload
                    .history
                    .borrow_mut()
                    .lossy
                    .extend(episode.strike.is_lossy().then_some((calm_since, calm_again)));
                workload
                    .history
                    .borrow_mut()
                    .forks
                    .extend(episode.strike.can_fork().then_some((calm_since, calm_again)));
                self.wait_for_messages(calm_again).await;
                calm_since = calm_again;
            }
            for step in steps {
                self.kill_leader_at(step).await;
                let calm_again = self.settle().await;
                self.wait_for_messages(calm_again).await;
            }
        };
        tokio::select! {
            () = faults => {}
            () = workload.run() => {}
        }

        self.wait_for_messages(workload.now()).await;
        let private_from = workload.history.borrow().private_from().unwrap_or_default();
        let _ = timeout(private_from.saturating_sub(workload.now()) + Duration::from_secs(2), workload.pry()).await;
        self.wait_for_verdicts().await;
        // A purge whose client has gone may still be under way, so the rows are read until they hold still.
        eventually("the rows hold still", async || {
            let mut replicas = Vec::new();
            for &voter in self.voters.iter().chain(&self.voters[..1]) {
                replicas.push(workload.replica(voter).await?);
            }
            ensure!(replicas.pop().as_ref() == replicas.first(), "they do not");
            workload.history.borrow_mut().replicas = replicas;
            Ok(())
        })
        .await;
        self.member(self.voters[0]).run("verify", &[]).await.unwrap_or_else(|error| panic!("{error:#}"));
        if let Some(bucket) = self.world.bucket {
            let history = workload.history.borrow().clone();
            self.audit(bucket, self.voters[0], &history).await;
            self.replace_cluster(bucket, &history).await;
            workload.history.replace(history);
        }
    }

    /// The leader dies while the bucket's front holds one of its requests.
    async fn kill_leader_at(&mut self, step: &Step) {
        let (workload, Some(Bucket { front, .. })) = (self.workload, self.world.bucket) else { return };
        let _ = writeln!(self.diary, "  at {:.3?} ({}): {step:?}", workload.now(), crate::publisher::now());
        let usual = workload.large_one_in.get();
        if !matches!(step.work, Work::Upload | Work::Changes) {
            // So that the only objects which are read or written are those of a rewrite.
            workload.large_one_in.set(usize::MAX);
            workload.skips_contents.set(true);
            workload.purge_beside_another(sleep(UNTIL_COLD)).await;
        }
        let (method, folder) = step.work.request();
        let trap = front.trap(method, folder, step.moment);
        let compacting = async {
            loop {
                let _ = self.provider.members[self.voters[0]].run("compact", &[]).await;
                workload.purge_beside_another(sleep(UNTIL_COLD)).await;
            }
        };
        let held = tokio::select! {
            held = timeout(TRAP_TIMEOUT, trap) => held.unwrap_or_else(|_| panic!("the leader never came to {step:?}")),
            never = compacting => never,
        };
        let leader = self.provider.leader().await;
        self.member(leader).kill();
        workload.large_one_in.set(usual);
        workload.skips_contents.set(false);
        // A late request arrives once the next leader is at work.
        sleep(Duration::from_millis(self.rng.random_range(1000..6000))).await;
        drop(held);
        self.start_voters();
    }

    async fn audit(&mut self, bucket: &Bucket, host: usize, history: &History) {
        self.insist(host, "compact", &[]).await;
        let (member, key) = (&self.provider.members[host], self.provider.account.signing_key());
        let served = eventually("every row is read", async || self.workload.replica(host).await).await;
        let served = served.keys().map(|&(_, timestamp)| timestamp).collect();
        eventually("the bucket is in order", async || bucket.audit(member, &key, history, &served).await).await;
        member.run("verify", &[]).await.unwrap_or_else(|error| panic!("{error:#}"));
    }

    /// The spare restores the bucket under load, while the voters run on and go on erasing.
    async fn replace_cluster(&mut self, bucket: &Bucket, before: &History) {
        let workload = self.workload;
        let _ = writeln!(self.diary, "  at {:.3?} ({}): a restore", workload.now(), crate::publisher::now());
        let spare = (0..HOSTS).find(|host| !self.voters.contains(host)).expect("there is a spare");
        workload.is_split.set(true);
        let replacing = async {
            sleep(Duration::from_millis(self.rng.random_range(500..5000))).await;
            // The voters may still list its old address, and would then merge into it instead of running on.
            self.move_member(spare);
            let successor = self.member(spare);
            let address = successor.cluster_address.clone();
            successor.set("POMBAL_CLUSTER__PEERS", &address);
            successor.run("restore", &["--from-bucket"]).await.unwrap_or_else(|error| panic!("{error:#}"));
            successor.spawn();
            successor.wait_until_ready().await;
            let replaced = &self.provider.members[self.voters[0]];
            let is_shut_out = async || {
                holds!(String::from_utf8_lossy(&replaced.admin("/status").await?).contains("belongs to cluster"))
            };
            replaced.eventually("says that it has been replaced", is_shut_out).await;
            sleep(Duration::from_secs(3)).await;
        };
        tokio::select! {
            () = replacing => {}
            () = workload.run() => {}
        }
        let after = workload.history.borrow().clone();
        let rows = eventually("the successor serves every row", async || workload.replica(spare).await).await;
        for (row, stored_at) in &before.replicas[0] {
            let was_purged = after.purges[before.purges.len()..].iter().any(|purge| purge.row == *row);
            assert!(rows.get(row) == Some(stored_at) || was_purged, "the restore has lost or changed {row:?}");
        }
        let erased = before.purges.iter().filter(|purge| purge.end.is_some());
        erased.for_each(|purge| assert!(!rows.contains_key(&purge.row), "the restore has revived {:?}", purge.row));
        // Later purges may have gone to either cluster.
        self.audit(bucket, spare, &History { purges: before.purges.clone(), ..after }).await;
    }

    fn member(&mut self, host: usize) -> &mut Member {
        &mut self.provider.members[host]
    }

    fn start_voters(&mut self) {
        self.provider.list_peers(&self.voters);
        for &voter in &self.voters {
            if !self.provider.members[voter].is_started() {
                self.provider.members[voter].spawn();
            }
        }
    }

    /// Waits until the cluster has healed, and returns the time at which it had.
    async fn settle(&mut self) -> Time {
        self.provider.wait_for_voters(&self.voters).await;
        // A member that remembers more than its new leader is ready until that leader applies an entry of its own. The
        // leader has done so by now, so a second look waits for that member's merge.
        self.provider.wait_for_voters(&self.voters).await;
        self.workload.wait_for_two_listeners().await;
        self.workload.now()
    }

    /// The next fault may destroy the only other copy of a message. One that never shows is left to the checker.
    async fn wait_for_messages(&mut self, published_before: Time) {
        for _ in 0..60 {
            let _ = self.workload.sweep(self.voters[0]).await;
            if self.workload.history.borrow().unseen(published_before).is_empty() {
                return;
            }
            sleep(Duration::from_millis(250)).await;
        }
    }

    /// Until no message waits for the chain, and no row for a verdict. What is left after a minute is for the checker.
    async fn wait_for_verdicts(&mut self) {
        let is_done = async || {
            for member in self.voters.iter().map(|&voter| &self.provider.members[voter]) {
                for place in ["memory", "disk"] {
                    ensure!(member.gauge(&format!("pombal_ingest_waiting_bytes{{place=\"{place}\"}}")).await? == 0.0);
                }
            }
            let status = self.provider.members[self.voters[0]].admin("/status").await?;
            holds!(serde_json::from_slice::<serde_json::Value>(&status)?["chain"]["unverified_rows"] == 0)
        };
        let polling = async {
            while is_done().await.is_err() {
                sleep(Duration::from_millis(250)).await;
            }
        };
        let _ = timeout(Duration::from_secs(60), polling).await;
    }

    async fn suffer(&mut self, episode: &Episode) {
        let leader = self.provider.leader().await;
        let mut order = self.voters.clone();
        order.sort_by_key(|&voter| voter != leader);
        let _ = writeln!(
            self.diary,
            "  at {:.3?} ({}), with members {order:?}: {episode:?}",
            self.workload.now(),
            crate::publisher::now()
        );
        let afflicted = [order[episode.afflicted], order[(episode.afflicted + self.rng.random_range(1..3)) % 3]];
        let (world, mut rng) = (self.world, StdRng::from_rng(&mut self.rng));
        let strike = async {
            sleep(episode.onset).await;
            self.strike(episode, [order[episode.victim], order[(episode.victim + 1) % 3]]).await;
            self.start_voters();
        };
        tokio::join!(world.afflict(episode, afflicted, &mut rng), strike);
    }

    async fn strike(&mut self, episode: &Episode, [victim, other]: [usize; 2]) {
        let machines = self.world.machines;
        let last = || sleep(episode.lengths[0]);
        match episode.strike {
            Strike::Nothing => {}
            Strike::Kill => self.member(victim).kill(),
            Strike::KillTwo => [victim, other].into_iter().for_each(|host| self.member(host).kill()),
            Strike::Restart => self.member(victim).stop().await,
            Strike::Freeze => {
                self.member(victim).signal(Signal::STOP);
                last().await;
                return self.member(victim).signal(Signal::CONT);
            }
            Strike::PowerCut => {
                self.member(victim).kill();
                machines[victim].lose_unsynced_writes(&mut self.rng);
            }
            Strike::Blackout => {
                self.provider.kill();
                self.voters.iter().for_each(|&voter| machines[voter].lose_unsynced_writes(&mut self.rng));
            }
            Strike::Wipe => self.member(victim).wipe(),
            Strike::FullDisk => {
                machines[victim].fill_disk(true);
                last().await;
                self.member(victim).kill();
                return machines[victim].fill_disk(false);
            }
            Strike::FlipBit => return self.flip_bit(victim, episode.lengths[0]).await,
            Strike::Replace => return self.replace(victim).await,
            Strike::OldFolder => {
                self.member(victim).copy_folder();
                self.member(victim).spawn();
                last().await;
                return self.member(victim).put_back_folder();
            }
            Strike::Fork => return self.fork(victim, other, episode.lengths[0]).await,
            Strike::Recover => {
                self.member(victim).kill();
                last().await;
                self.provider.kill();
                self.member(victim)
                    .run("member", &["recover", "--yes"])
                    .await
                    .unwrap_or_else(|error| panic!("{error:#}"));
                return;
            }
            Strike::Move => self.move_member(victim),
            Strike::MoveAll => self.voters.clone().into_iter().for_each(|voter| self.move_member(voter)),
            Strike::Maintenance => {
                let address = self.member(victim).cluster_address.clone();
                self.insist(other, "member", &["transfer-leader", &address]).await;
                return self.insist(other, "compact", &[]).await;
            }
        }
        last().await;
    }

    fn move_member(&mut self, host: usize) {
        self.member(host).kill();
        let address = self.other_addresses[host].clone();
        self.other_addresses[host] = self.member(host).move_to(address);
    }

    /// The third voter is the only one to keep what is committed while `absent` is down.
    async fn fork(&mut self, victim: usize, absent: usize, length: Duration) {
        self.member(victim).copy_folder();
        self.member(victim).spawn();
        self.member(absent).kill();
        sleep(length + Duration::from_secs(2)).await;
        self.provider.kill();
        self.member(victim).put_back_folder();
        [victim, absent].into_iter().for_each(|host| self.member(host).spawn());
        sleep(length).await;
    }

    /// Something else is amiss meanwhile, so a command may well be refused at first.
    async fn insist(&mut self, host: usize, subcommand: &str, args: &[&str]) {
        let member = self.member(host);
        eventually(&format!("pombal {subcommand} {args:?} succeeds"), async || member.run(subcommand, args).await)
            .await;
    }

    /// Damage that lies unread could meet a later fault on another member, so the disk is replaced whether or not the
    /// member has noticed. Until then it serves, and leads if it can.
    async fn flip_bit(&mut self, victim: usize, length: Duration) {
        self.member(victim).kill();
        let mut files = files_under(&self.member(victim).data_dir());
        files.retain(|file| {
            let name = file.file_name().unwrap_or_default().to_string_lossy();
            [".sst", ".log", ".seg"].iter().any(|it| name.ends_with(it))
                || name.starts_with("MANIFEST")
                || name == "identity"
        });
        let file = files.choose_weighted(&mut self.rng, |file| file.metadata().map_or(0, |it| it.len()).isqrt());
        flip_bit(file.expect("the member has files"), self.rng.random());

        let member = self.member(victim);
        member.spawn();
        sleep(length).await;
        let provoke = async {
            let _ = member.run("member", &["transfer-leader", &member.cluster_address]).await;
            let _ = member.run("verify", &[]).await;
        };
        let _ = timeout(Duration::from_secs(3), provoke).await;
        if member.has_ended() {
            let said = member.last_words().await;
            assert!(said.contains("is damaged") || said.contains("not Pombal's"), "a damaged member said {said:?}");
        }
        member.wipe();
    }

    async fn replace(&mut self, victim: usize) {
        let spare = (0..HOSTS).find(|host| !self.voters.contains(host)).expect("there is a spare");
        let [joining, leaving] = [spare, victim].map(|host| self.member(host).cluster_address.clone());
        self.member(spare).spawn();
        self.insist(spare, "member", &["promote", &joining]).await;
        self.voters.retain(|&voter| voter != victim);
        self.voters.push(spare);
        let member = self.member(spare);
        eventually("the victim is removed", async || {
            let _ = member.run("member", &["remove", &leaving]).await;
            ensure!(!member.run("member", &["list"]).await?.contains(&leaving), "it is listed");
            Ok(())
        })
        .await;
        let said = self.member(victim).last_words().await;
        assert!(said.contains("has been removed"), "a removed member said {said:?}");
        self.member(victim).wipe();
    }
}
