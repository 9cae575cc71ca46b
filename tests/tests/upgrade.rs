//! A provider moves from the release of format 1 to this one, and back from halfway, while its clients carry on.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeSet,
    path::PathBuf,
    time::Duration,
};

use bytes::Bytes;
use pombal_proto::SigningKey;
use pombal_tests::{
    Account, Member, Protocol, Provider, Testbed, Transport, data_path, eventually, holds,
    publisher::{Note, Publisher},
    random_bytes,
};
use tokio::time::sleep;

use Release::{New, Old};

const PUBLISH_INTERVAL: Duration = Duration::from_millis(25);
const READ_INTERVAL: Duration = Duration::from_millis(200);
/// A leader asks every second whether the format may rise, so this gives a wrong answer time to show.
const DWELL: Duration = Duration::from_secs(3);
/// As many as any test assigns.
const STREAMS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Release {
    Old,
    New,
}

impl Release {
    fn binary(self) -> Option<PathBuf> {
        let old = || std::env::var_os("POMBAL_OLD_BIN").expect("`make test-upgrade` sets POMBAL_OLD_BIN").into();
        (self == Old).then(old)
    }

    fn of(member: &Member) -> Release {
        if member.binary.is_some() { Old } else { New }
    }
}

struct Row {
    note: Note,
    message: Bytes,
    state: State,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Published,
    /// By any member. All must serve it from then on.
    Served,
    /// Its purge has not been answered yet.
    Erasing,
    Erased,
}

/// The provider's users, and what they know that it must hold.
struct Clients {
    publisher: Publisher,
    key: SigningKey,
    members: Vec<Member>,
    /// The member that a load balancer would leave out.
    away: Cell<Option<usize>>,
    streams: RefCell<Vec<String>>,
    rows: RefCell<Vec<Row>>,
    reads: Cell<usize>,
}

impl Clients {
    /// Each message goes out once, so one that the provider misses is lost.
    async fn keep_publishing(&self) {
        loop {
            let streams = self.streams.borrow().clone();
            for stream in streams {
                let note = Note::binary(&stream, 0, random_bytes(200).into());
                let message = note.sign(&self.key);
                self.publisher.join(&stream, 0, 1).await;
                // No await between these two, since the load can be cancelled at any.
                assert!(self.publisher.send_now(&stream, 0, message.clone()), "the publisher has no room");
                self.rows.borrow_mut().push(Row { note, message, state: State::Published });
                sleep(PUBLISH_INTERVAL).await;
            }
        }
    }

    async fn keep_reading(&self) {
        loop {
            for (index, member) in self.members.iter().enumerate() {
                let streams = self.streams.borrow().clone();
                let stream = &streams[rand::random_range(..streams.len())];
                let is_away = || self.away.get() == Some(index);
                if !is_away() {
                    match self.read(member, stream).await {
                        Ok(_) => self.reads.set(self.reads.get() + 1),
                        Err(error) => assert!(is_away(), "{} failed a read while in service: {error:#}", member.url),
                    }
                }
                sleep(READ_INTERVAL).await;
            }
        }
    }

    /// Panics if the answer lacks a row that was served before, or has one that was erased before.
    async fn read(&self, member: &Member, stream: &str) -> anyhow::Result<BTreeSet<Bytes>> {
        let before: Vec<State> = self.rows.borrow().iter().map(|row| row.state).collect();
        let reply = member.get(Protocol::Http1, &data_path(stream, 0, "from?fromTimestamp=0&format=raw")).await?;
        let served: BTreeSet<Bytes> = reply.messages()?.into_iter().collect();
        for (row, before) in self.rows.borrow_mut().iter_mut().zip(before).filter(|(row, _)| row.note.stream == stream)
        {
            let (url, at) = (&member.url, row.note.timestamp);
            match (before, row.state, served.contains(&row.message)) {
                (State::Served, State::Served, false) => panic!("{url} lacks the served row {at} of {stream}"),
                (State::Erased, _, true) => panic!("{url} serves the erased row {at} of {stream}"),
                (_, State::Published, true) => row.state = State::Served,
                _ => {}
            }
        }
        Ok(served)
    }

    /// What should be there, in order.
    fn kept(&self, stream: &str) -> Vec<Bytes> {
        let is_kept = |row: &&Row| row.note.stream == stream && row.state != State::Erased;
        self.rows.borrow().iter().filter(is_kept).map(|row| row.message.clone()).collect()
    }

    /// Waits until the member serves all that has been published by now.
    async fn wait_until_served(&self, member: &Member) {
        let streams = self.streams.borrow().clone();
        for stream in streams {
            let kept = self.kept(&stream);
            assert!(!kept.is_empty(), "nothing was published in {stream}");
            let has_all = async || {
                let served = self.read(member, &stream).await?;
                let missing = kept.iter().filter(|message| !served.contains(*message)).count();
                holds!(missing == 0, "it lacks {missing} of {}", kept.len())
            };
            member.eventually(&format!("serves every message of {stream}"), has_all).await;
        }
    }

    /// Takes any served row, so that each release also erases what the other has stored.
    async fn purge_one(&self, member: &Member) {
        let (index, note) = {
            let mut rows = self.rows.borrow_mut();
            let served: Vec<usize> = (0..rows.len()).filter(|&index| rows[index].state == State::Served).collect();
            let index = served[rand::random_range(..served.len())];
            rows[index].state = State::Erasing;
            (index, rows[index].note.clone())
        };
        let reply = member.purge(&self.key, &note.stream, 0, &[note.target()]).await.unwrap();
        assert_eq!(reply.results(), ["deleted"], "on {}", member.url);
        self.rows.borrow_mut()[index].state = State::Erased;
    }
}

/// Does what the runbook says.
struct Operator<'a> {
    testbed: &'a Testbed,
    provider: Provider,
    clients: &'a Clients,
    owner: Account,
    unassigned: Vec<String>,
}

impl Operator<'_> {
    /// The clients publish in it from then on.
    async fn assign_stream(&mut self) {
        let stream = self.unassigned.pop().expect("STREAMS is too low");
        self.owner.assign_one(self.testbed, &stream, &self.provider).await;
        for member in &self.provider.members {
            member.wait_for_streams(STREAMS - self.unassigned.len()).await;
        }
        self.clients.publisher.join(&stream, 0, 2).await;
        self.clients.streams.borrow_mut().push(stream);
    }

    async fn stop(&mut self, index: usize) {
        self.clients.away.set(Some(index));
        self.provider.members[index].stop().await;
    }

    async fn start(&mut self, index: usize, release: Release) {
        self.provider.members[index].binary = release.binary();
        self.provider.start().await;
        self.clients.away.set(None);
    }

    async fn replace(&mut self, index: usize, release: Release) {
        self.stop(index).await;
        self.start(index, release).await;
    }

    async fn give_lead(&self, index: usize) {
        let member = &self.provider.members[index];
        if self.provider.leader().await != index {
            member.run("member", &["transfer-leader", &member.cluster_address]).await.unwrap();
        }
        member.wait_for_gauge("pombal_cluster_is_leader", 1.0).await;
    }

    /// The old release's status names no format.
    fn new_members(&self) -> impl Iterator<Item = &Member> {
        self.provider.running().filter(|member| Release::of(member) == New)
    }

    async fn assert_format(&self, format: u32) {
        for member in self.new_members() {
            assert_eq!(member.report("status", &[]).await["format"], format, "on {}", member.url);
        }
    }

    async fn wait_for_format(&self, format: u32) {
        for member in self.new_members() {
            let is_active = async || {
                let status = member.report("status", &[]).await;
                holds!(status["format"] == format, "{status}")
            };
            member.eventually(&format!("uses format {format}"), is_active).await;
        }
    }

    /// Lets the load run under this leader. Then each member must serve everything, purge, and find the replicas equal.
    async fn check(&self, leader: usize, format: u32) {
        let clients = self.clients;
        self.give_lead(leader).await;
        let counts = || (clients.rows.borrow().len(), clients.reads.get());
        let (rows, reads) = counts();
        sleep(DWELL).await;
        eventually("the clients publish and read", async || holds!(counts().0 > rows && counts().1 > reads)).await;
        assert_eq!(self.provider.leader().await, leader);
        self.assert_format(format).await;
        for member in &self.provider.members {
            clients.wait_until_served(member).await;
            clients.purge_one(member).await;
            assert_eq!(member.report("verify", &[]).await["equal"], true);
        }
        let releases: Vec<_> = self.provider.members.iter().map(Release::of).collect();
        let (rows, reads) = counts();
        println!("{releases:?}, led by member {leader}, in format {format}: {rows} messages and {reads} reads so far");
    }

    /// With the load stopped, so that the histories can be compared exactly.
    async fn check_at_rest(&self) {
        let Operator { provider, clients, .. } = self;
        let erased: Vec<Note> =
            clients.rows.borrow().iter().filter(|row| row.state == State::Erased).map(|row| row.note.clone()).collect();
        // One at a time, since a message may count once for each listener.
        for note in &erased {
            let before = provider.outcomes("erased").await.unwrap();
            clients.publisher.publish(note, &clients.key).await;
            provider.wait_for_outcome("erased", before + 1).await;
        }
        provider.wait_for_voters(&[0, 1, 2]).await;
        let streams = clients.streams.borrow().clone();
        for stream in streams {
            let kept = clients.kept(&stream);
            let served = provider.agreed_history(&stream, 0, kept.len()).await.messages;
            let missing = kept.iter().filter(|message| !served.contains(message)).count();
            assert!(served == kept, "{stream} has {} rows, and lacks {missing} of {}", served.len(), kept.len());
        }
        assert_eq!(provider.members[0].report("verify", &[]).await["equal"], true);
        println!("{} messages, of which {} stay erased and none is lost", clients.rows.borrow().len(), erased.len());
    }
}

/// Takes `steps` on three members of the old release, with clients at work from the first step to the last.
async fn under_load(steps: impl AsyncFnOnce(&mut Operator)) {
    let testbed = Testbed::start().await;
    // The old release refuses a setting that it does not know, and an upgrade must need no new one. So none is added.
    let mut provider = Provider::configure(&testbed, 3, Transport::Tls).await;
    provider.members.iter_mut().for_each(|member| member.binary = Old.binary());
    provider.register(&provider.urls()).await;
    let owner = testbed.sdk.new_account().await;
    let unassigned = owner.create_open_streams(&testbed, "upgrade", STREAMS, 1).await;
    testbed.sdk.keep_mining().await;
    provider.start().await;

    let clients = Clients {
        publisher: Publisher::start(&testbed).await,
        key: owner.signing_key(),
        members: provider.members.iter().map(Member::remote).collect(),
        away: Cell::default(),
        streams: RefCell::default(),
        rows: RefCell::default(),
        reads: Cell::default(),
    };
    let mut operator = Operator { testbed: &testbed, provider, clients: &clients, owner, unassigned };
    operator.assign_stream().await;
    tokio::select! {
        () = steps(&mut operator) => {}
        _ = async { tokio::join!(clients.keep_publishing(), clients.keep_reading()) } => unreachable!(),
    }
    operator.check_at_rest().await;
}

#[tokio::test]
async fn members_are_replaced_one_at_a_time_and_the_format_rises_after_the_last() {
    under_load(async |operator| {
        operator.check(0, 1).await;

        // The leader goes first. Each release then learns of a stream while it leads the other.
        operator.replace(0, New).await;
        for leader in [1, 0] {
            operator.give_lead(leader).await;
            operator.assign_stream().await;
            operator.check(leader, 1).await;
        }
        operator.replace(1, New).await;
        operator.check(2, 1).await;
        operator.check(1, 1).await;

        // An old member holds the format back while it is down too, since it may return as it was.
        operator.stop(2).await;
        sleep(DWELL).await;
        operator.assert_format(1).await;

        operator.start(2, New).await;
        operator.wait_for_format(2).await;
        operator.assign_stream().await;
        operator.check(2, 2).await;

        // Each member marks its own folder, and a refusal leaves the folder fit for the new release.
        for index in 0..3 {
            operator.stop(index).await;
            let member = &mut operator.provider.members[index];
            member.binary = Old.binary();
            member.spawn();
            let said = member.last_words().await;
            let folder = member.data_dir();
            let refusal =
                format!("the data folder {folder:?} has format 2 and this release knows 1; run a newer release");
            assert!(said.contains(&refusal), "{said}");
            operator.start(index, New).await;
        }
        operator.check(0, 2).await;
    })
    .await;
}

#[tokio::test]
async fn a_half_finished_upgrade_is_taken_back_and_can_be_made_again() {
    under_load(async |operator| {
        operator.check(2, 1).await;

        // A new majority with a new leader writes all that it may, and the old release has to open that.
        operator.replace(0, New).await;
        operator.replace(1, New).await;
        operator.give_lead(0).await;
        operator.assign_stream().await;
        operator.check(0, 1).await;

        operator.replace(0, Old).await;
        operator.check(0, 1).await;
        operator.replace(1, Old).await;
        operator.give_lead(1).await;
        operator.assign_stream().await;
        operator.check(1, 1).await;

        for index in 0..3 {
            operator.replace(index, New).await;
        }
        operator.wait_for_format(2).await;
        operator.check(0, 2).await;
    })
    .await;
}
