//! Real members on loopback, through the public handle. Each has its own runtime, so that it can be stopped dead.

use std::{
    net::TcpListener,
    path::PathBuf,
    time::{Duration, Instant},
};

use futures::FutureExt;
use pombal_cluster::{
    Appended, Cluster, Fault, LogKeep, Operator, Peering, Position, Query, Role, Selection, Settings, Unavailable,
};
use pombal_proto::{
    Address,
    archive::{MemberSettings, NewRow, RowIndex, RowOutcome, Trouble},
};
use tempfile::TempDir;
use tokio::runtime::Runtime;

const TIMEOUT: Duration = Duration::from_secs(60);

/// The ports stay bound for the whole test, so that nothing else can take one while its member is down.
struct Site {
    dir: TempDir,
    listeners: Vec<TcpListener>,
}

struct Running {
    cluster: Cluster,
    runtime: Runtime,
}

impl Site {
    fn new(members: usize) -> Site {
        let mut listeners: Vec<_> = (0..members).map(|_| TcpListener::bind("127.0.0.1:0").unwrap()).collect();
        listeners.sort_by_key(address);
        Site { dir: tempfile::tempdir().unwrap(), listeners }
    }

    fn folder(&self, member: usize) -> PathBuf {
        self.dir.path().join(member.to_string())
    }

    fn try_start(&self, member: usize, adjust: impl FnOnce(&mut Settings)) -> Result<Running, Fault> {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap();
        let cluster = runtime.block_on(async {
            let listener = self.listeners[member].try_clone().unwrap();
            listener.set_nonblocking(true).unwrap();
            let peering = Peering {
                advertise: address(&listener),
                listener: listener.try_into().unwrap(),
                peers: self.listeners.iter().map(address).collect(),
            };
            let mut settings = Settings {
                data_dir: self.folder(member),
                provider: Address([1; 20]),
                secret: b"shared".into(),
                peering: Some(peering),
                log_keep: LogKeep { bytes: 256 << 10, age: Duration::MAX },
                spool_bytes_max: 1 << 20,
                declared: MemberSettings { erase_within: 86_400_000, ..Default::default() },
                headroom: Default::default(),
                memory: Default::default(),
                bucket: None,
                newest_rows: |_, _| 0,
            };
            adjust(&mut settings);
            Cluster::start(settings).await
        })?;
        Ok(Running { cluster, runtime })
    }

    fn start(&self, member: usize) -> Running {
        self.try_start(member, |_| {}).unwrap()
    }

    fn start_all(&self) -> Vec<Running> {
        let members: Vec<_> = (0..self.listeners.len()).rev().map(|member| self.start(member)).collect();
        members.iter().for_each(|member| _ = member.timestamps());
        members.into_iter().rev().collect()
    }
}

fn address(listener: &TcpListener) -> String {
    listener.local_addr().unwrap().to_string()
}

fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + TIMEOUT;
    while !holds() {
        assert!(Instant::now() < deadline, "timed out waiting until {what}");
        std::thread::sleep(Duration::from_millis(50));
    }
}

impl Running {
    fn append(&self, timestamp: u64, bytes: usize) {
        let row = NewRow {
            stream_id: "a/b".into(),
            timestamp,
            digest: vec![0; 16].into(),
            index: Some(RowIndex::default()),
            message: vec![7; bytes].into(),
            ..Default::default()
        };
        let outcome = self.runtime.block_on(async { tokio::time::timeout(TIMEOUT, self.cluster.append(row)).await });
        // A command that was sent twice across an election finds its own row.
        assert!(
            matches!(
                outcome,
                Ok(Ok(Appended::Spooled | Appended::Committed(RowOutcome::Stored | RowOutcome::Duplicate)))
            ),
            "{outcome:?}"
        );
        if outcome == Ok(Ok(Appended::Spooled)) {
            eventually("the spool is drained", || self.timestamps().contains(&timestamp));
        }
    }

    fn try_timestamps(&self, timeout: Duration) -> Result<Vec<u64>, Unavailable> {
        let reader = self.runtime.block_on(self.cluster.reader("a/b", timeout))?;
        let mut scan = reader
            .scan(0, Query { selection: Selection::Last { count: 10_000, to: Position::LAST }, with_messages: true });
        let mut timestamps = Vec::new();
        while !scan.is_finished() {
            timestamps.extend(scan.blocking_next_page().unwrap().iter().map(|row| row.position.timestamp));
        }
        Ok(timestamps)
    }

    fn timestamps(&self) -> Vec<u64> {
        self.try_timestamps(TIMEOUT).unwrap()
    }

    fn refuses_reads(&self) -> bool {
        self.try_timestamps(Duration::from_secs(3)) == Err(Unavailable)
    }

    fn status(&self) -> pombal_cluster::Status {
        self.runtime.block_on(self.cluster.status())
    }

    fn has_three_live_voters(&self) -> bool {
        let members = self.status().members;
        members.len() == 3 && members.iter().all(|member| member.role != Role::Learner && member.applied.is_some())
    }
}

#[test]
fn a_write_on_any_member_is_seen_by_the_next_read_on_every_member() {
    let site = Site::new(3);
    let members = site.start_all();
    for timestamp in 0..60 {
        members[timestamp as usize % 3].append(timestamp, 10);
        for member in &members {
            assert_eq!(member.timestamps(), Vec::from_iter(0..=timestamp));
        }
    }
}

#[test]
fn a_majority_carries_on_and_a_minority_refuses() {
    let site = Site::new(3);
    let mut members = site.start_all();
    members[1].append(1, 10);
    members.remove(members.iter().position(|member| member.cluster.is_leader()).unwrap());
    members[0].append(2, 10);
    assert_eq!(members[1].timestamps(), [1, 2]);
    members.retain(|member| member.cluster.is_leader());
    assert!(members[0].refuses_reads());

    drop(members);
    site.start_all().iter().for_each(|member| assert_eq!(member.timestamps(), [1, 2]));
}

#[test]
fn a_new_cluster_serves_nothing_until_every_peer_is_there_with_the_same_secret() {
    let site = Site::new(3);
    let members = [site.start(0), site.start(1)];
    let stranger = site.try_start(2, |settings| settings.secret = b"another".into()).unwrap();
    assert!(members[0].refuses_reads());
    assert!(members.iter().chain([&stranger]).all(|member| member.status().cluster_id.is_none()));
    drop(stranger);
    assert_eq!(site.start(2).timestamps(), [0u64; 0]);
}

#[test]
fn a_wiped_first_member_rejoins_from_a_snapshot_in_its_predecessors_place() {
    let site = Site::new(3);
    let mut members = site.start_all();
    let before = members.remove(0).status();
    std::fs::remove_dir_all(site.folder(0)).unwrap();
    // The log is trimmed once a second at most, and to the flush before the last.
    for timestamp in 0..5 {
        members[0].append(timestamp, 600 << 10);
        std::thread::sleep(Duration::from_millis(1100));
    }

    let reborn = site.start(0);
    assert_eq!(reborn.timestamps(), [0, 1, 2, 3, 4]);
    assert!(site.folder(0).join("rows-2").exists(), "it caught up from the log, so the log was not trimmed");
    eventually("the old id is replaced", || reborn.has_three_live_voters());
    assert_eq!(reborn.status().cluster_id, before.cluster_id);
    assert_ne!(reborn.status().member_id, before.member_id);

    drop(reborn);
    assert_eq!(site.start(0).timestamps(), [0, 1, 2, 3, 4]);
}

#[test]
fn a_single_member_grows_and_cannot_then_be_started_alone() {
    let site = Site::new(3);
    let alone = |settings: &mut Settings| settings.peering = None;
    site.try_start(1, alone).unwrap().append(1, 10);
    let members = site.start_all();
    members.iter().for_each(|member| assert_eq!(member.timestamps(), [1]));
    eventually("all three vote", || members[1].has_three_live_voters());
    drop(members);
    assert!(matches!(site.try_start(1, alone), Err(Fault::NotAlone(_))));
}

#[test]
fn a_folder_from_another_cluster_stops_its_member() {
    let site = Site::new(3);
    let elsewhere = site.folder(9);
    let single = site.try_start(2, |settings| (settings.data_dir, settings.peering) = (elsewhere.clone(), None));
    single.unwrap().append(1, 10);
    let mut members = site.start_all();
    members.pop();

    let misplaced = site.try_start(2, |settings| settings.data_dir = elsewhere).unwrap();
    let fault = misplaced.runtime.block_on(async { tokio::time::timeout(TIMEOUT, misplaced.cluster.fault()).await });
    assert!(matches!(fault, Ok(Fault::OtherCluster { .. })), "{fault:?}");
    assert_eq!(members[0].timestamps(), [0u64; 0]);
}

#[test]
fn digests_tell_an_altered_replica_from_the_others() {
    let site = Site::new(3);
    let digests = |members: &[Running]| {
        let operator = || Operator::new(b"shared", site.listeners.iter().map(address).collect()).unwrap();
        let (_, mut answers) = members[0].runtime.block_on(async { operator().digests().await }).unwrap();
        answers.sort_by(|(one, _), (other, _)| one.address.cmp(&other.address));
        answers.into_iter().map(|(_, digest)| digest.unwrap()).collect::<Vec<_>>()
    };
    let mut members = site.start_all();
    members[0].append(1, 10);
    let before = digests(&members);
    assert!(before.iter().all(|digest| *digest == before[0] && digest.rows == 1), "{before:?}");

    let Running { cluster, runtime } = members.pop().unwrap();
    runtime.block_on(cluster.shutdown()).unwrap();
    drop((cluster, runtime));
    let options = rocksdb::Options::default();
    let folder = site.folder(2).join("rows-1");
    let rows = rocksdb::DB::open_cf(&options, &folder, rocksdb::DB::list_cf(&options, &folder).unwrap()).unwrap();
    let messages = rows.cf_handle("messages").unwrap();
    let (key, _) = rows.iterator_cf(messages, rocksdb::IteratorMode::Start).next().unwrap().unwrap();
    rows.put_cf(messages, key, [8; 10]).unwrap();
    rows.flush_cf(messages).unwrap();
    drop(rows);

    members.push(site.start(2));
    members[2].timestamps();
    let after = digests(&members);
    assert!(after[0] == after[1] && after[1] != after[2], "{after:?}");
}

#[test]
fn without_a_quorum_a_row_goes_to_the_spool_without_waiting_for_a_commit() {
    let site = Site::new(3);
    let mut members = site.start_all();
    members.truncate(1);
    let survivor = &members[0];
    let own = || survivor.status().members.remove(0);
    eventually("it has noticed", || own().trouble == Trouble::Stalled);
    // Polled once and then dropped, so it has had no time to wait.
    let row = NewRow { stream_id: "a/b".into(), message: "only copy".into(), ..Default::default() };
    assert!(survivor.runtime.block_on(async { survivor.cluster.append(row).now_or_never() }).is_none());
    eventually("it is in the spool", || own().spool_bytes > Some(0));
}
