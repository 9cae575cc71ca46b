//! A provider whose RPC fails keeps storing and serving what it safely can, and guesses nothing.

use std::time::Duration;

use anyhow::ensure;
use futures::future::join_all;
use http::StatusCode;
use pombal_proto::{SigningKey, wire::StreamMessage};
use pombal_tests::{
    Account, Member, Protocol, Provider, Testbed, Transport, data_path, eventually,
    pombo::{Channel, Kind, Mode, Role},
    publisher::{DAY, Note, Publisher, now},
    rpc_proxy::{Fault, Manners, OverLimit, RpcProxy, WideRange},
    signed::throwaway_key,
    stream_path,
};
use prost::Message;
use serde_json::json;

use crate::common::{may_read, timestamps};

const OUTAGES: [Fault; 5] =
    [Fault::Down, Fault::Slow, Fault::Stale, Fault::RateLimit(OverLimit::Http429), Fault::RateLimit(OverLimit::Error)];

/// How long after it is sent a row falls due. Longer than a member keeps the chain's answers about access.
const ROW_LIFE_MS: u64 = 7_000;

/// Three members that know the chain only through these proxies, and can tell when its head is old.
async fn provider_behind(testbed: &Testbed, proxies: &[&RpcProxy]) -> Provider {
    testbed.sdk.keep_mining().await;
    let mut provider = Provider::configure(testbed, 3, Transport::Tls).await;
    provider.register(&provider.urls()).await;
    let urls: Vec<_> = proxies.iter().map(|proxy| proxy.url.as_str()).collect();
    provider.set("POMBAL_CHAIN__RPC_URLS", &urls.join(","));
    provider.set("POMBAL_CHAIN__MAX_HEAD_AGE", "6s");
    provider
}

async fn wait_until_reachable(provider: &Provider, is_reachable: bool) {
    for member in &provider.members {
        eventually(&format!("{} has the chain as reachable: {is_reachable}", member.url), async || {
            ensure!(member.gauge("pombal_chain_reachable").await? == f64::from(is_reachable), "it has not");
            Ok(())
        })
        .await;
    }
}

async fn wait_for_count(provider: &Provider, name: &str, outcome: &str, count: u64) {
    eventually(&format!("{name} has {count} as {outcome}"), async || {
        let counted = provider.counted(name, outcome).await.unwrap();
        ensure!(counted >= count, "it has {counted}");
        Ok(())
    })
    .await;
}

async fn wait_for_row(member: &Member, key: &SigningKey, note: &Note) {
    eventually(&format!("{} is stored", String::from_utf8_lossy(&note.content)), async || {
        ensure!(timestamps(member, key, &note.stream).await?.contains(&note.timestamp), "it is not");
        Ok(())
    })
    .await;
}

async fn wait_for_exactly(provider: &Provider, key: &SigningKey, stream: &str, expected: &[u64]) {
    for member in &provider.members {
        eventually(&format!("{stream} holds just {expected:?}"), async || {
            let rows = timestamps(member, key, stream).await?;
            ensure!(rows == expected, "it holds {rows:?}");
            Ok(())
        })
        .await;
    }
}

#[tokio::test]
async fn an_outage_loses_nothing_opens_nothing_and_is_made_good_afterwards() {
    let testbed = Testbed::start_to_wait().await;
    let proxy = RpcProxy::start(&testbed).await;
    let mut provider = provider_behind(&testbed, &[&proxy]).await;
    provider.set("POMBAL_RETENTION__INTERVAL", "1s");
    // A failure that was taken for a deletion would cost the stream at once.
    provider.set("POMBAL_RETENTION__DELETED_GRACE", "1s");
    provider.start().await;

    let (owner, moderator) = (testbed.sdk.new_account().await, testbed.sdk.new_account().await);
    let open = Channel::stored_by(&testbed, &provider, &owner, Kind::Open).await;
    open.set_storage_days(Role::Interactions, 1).await;
    open.set_storage_days(Role::Messages, 365).await;
    let gated = Channel::stored_by(&testbed, &provider, &owner, Kind::Visible(Mode::Closed)).await;
    gated.gate().set_moderator(&moderator, true).await;
    let inbox = Channel::stored_by(&testbed, &provider, &owner, Kind::Inbox).await;
    let mut world = World {
        publisher: Publisher::start(&testbed).await,
        owner: owner.signing_key(),
        moderator: moderator.signing_key(),
        provider,
        proxy,
        open,
        gated,
        inbox,
        public_rows: Vec::new(),
        private_rows: Vec::new(),
        admin_rows: Vec::new(),
    };

    // It would expire if the default period stood in for the one that cannot be read.
    let old = Note { timestamp: now() - 300 * DAY, ..Note::json(&world.open.stream(Role::Messages), 0, json!("old")) };
    world.store(&old).await;
    world.public_rows.push(old.timestamp);
    let private = Note::json(&world.gated.stream(Role::Messages), 0, json!("private"));
    world.store(&private).await;
    world.private_rows.push(private.timestamp);

    for fault in OUTAGES {
        println!("the RPC is {fault:?}");
        world.go_through(fault, &testbed.sdk.new_account().await).await;
    }

    // In each outage a stranger got two messages in.
    let World { provider, owner, open, gated, .. } = &world;
    let rechecked = async |outcome| provider.counted("pombal_recheck_rows_total", outcome).await.unwrap();
    wait_for_count(provider, "pombal_recheck_rows_total", "removed", 2 * OUTAGES.len() as u64).await;
    provider.members[0].wait_for_gauge("pombal_unverified_rows{state=\"waiting\"}", 0.0).await;
    assert_eq!(rechecked("undecided").await, 0, "rows were given up on, though the chain has every block");
    assert_eq!(rechecked("removed").await, 2 * OUTAGES.len() as u64);
    wait_for_exactly(provider, owner, &gated.stream(Role::Messages), &world.private_rows).await;
    wait_for_exactly(provider, owner, &gated.stream(Role::Admin), &world.admin_rows).await;
    wait_for_exactly(provider, owner, &open.stream(Role::Messages), &world.public_rows).await;
}

struct World {
    provider: Provider,
    proxy: RpcProxy,
    publisher: Publisher,
    owner: SigningKey,
    moderator: SigningKey,
    open: Channel,
    gated: Channel,
    inbox: Channel,
    // What must be left in the end: of the open conversation, the gated one, and the gated channel's admin stream.
    public_rows: Vec<u64>,
    private_rows: Vec<u64>,
    admin_rows: Vec<u64>,
}

impl World {
    async fn store(&self, note: &Note) {
        self.publisher.publish(note, &self.owner).await;
        wait_for_row(&self.provider.members[0], &self.owner, note).await;
    }

    /// One outage, from start to end. No member has heard of `newcomer`, so none has a cached answer to go by.
    async fn go_through(&mut self, fault: Fault, newcomer: &Account) {
        self.gated.gate().admit(newcomer).await;
        let short_lived = self.open.stream(Role::Interactions);
        self.publisher.join(&short_lived, 0, 1).await;
        self.wait_for_private_reads().await;
        let due = now() + ROW_LIFE_MS;
        let doomed = Note { timestamp: due - DAY, ..Note::json(&short_lived, 0, json!("due in the outage")) };
        self.store(&doomed).await;

        self.proxy.fail(fault).await;
        wait_until_reachable(&self.provider, false).await;
        self.check_ingest(&newcomer.signing_key()).await;

        tokio::time::sleep(Duration::from_millis(due.saturating_sub(now()))).await;
        let runs = async |outcome| self.provider.counted("pombal_retention_runs_total", outcome).await.unwrap();
        let (complete, incomplete) = (runs("complete").await, runs("incomplete").await);
        tokio::join!(
            join_all(self.provider.members.iter().map(|member| self.check_requests(member))),
            // The second of these began after the row fell due.
            wait_for_count(&self.provider, "pombal_retention_runs_total", "incomplete", incomplete + 2),
        );
        assert_eq!(runs("complete").await, complete);
        for member in &self.provider.members {
            assert_eq!(timestamps(member, &self.owner, &short_lived).await.unwrap(), [doomed.timestamp]);
        }

        self.proxy.recover();
        wait_until_reachable(&self.provider, true).await;
        wait_for_exactly(&self.provider, &self.owner, &short_lived, &[]).await;
    }

    async fn wait_for_private_reads(&self) {
        for member in &self.provider.members {
            for stream in [&self.gated, &self.inbox].map(|channel| channel.stream(Role::Messages)) {
                eventually("the owner can read", async || timestamps(member, &self.owner, &stream).await).await;
            }
        }
    }

    /// Whatever is properly signed is stored, permitted or not. A forgery is not.
    async fn check_ingest(&mut self, newcomer: &SigningKey) {
        let World { provider, publisher, owner, open, gated, .. } = &*self;
        let (public, admin) = (open.stream(Role::Messages), gated.stream(Role::Admin));
        let (private, gate) = (gated.stream(Role::Messages), Some(gated.gate().address()));
        let unverified = provider.outcomes("stored_unverified").await.unwrap();
        let forgeries = provider.outcomes("invalid_signature").await.unwrap();

        let mut forgery = StreamMessage::decode(Note::json(&admin, 0, json!("forged")).sign(&throwaway_key())).unwrap();
        forgery.id.as_mut().unwrap().publisher = owner.address().0.to_vec().into();
        let forged_at = forgery.id.as_ref().unwrap().timestamp.cast_unsigned();
        publisher.send(&admin, 0, forgery.encode_to_vec().into()).await;

        let by_member = Note { gate, ..Note::json(&private, 0, json!("by a member")) };
        let by_anyone = Note::json(&public, 0, json!("by anyone"));
        let by_owner = Note::json(&admin, 0, json!("by the owner"));
        let unpermitted = Note::json(&admin, 0, json!("by a stranger"));
        let unadmitted = Note { gate, ..Note::json(&private, 0, json!("by a stranger, as the gate")) };
        publisher.publish(&by_member, newcomer).await;
        publisher.publish(&by_owner, owner).await;
        for note in [&by_anyone, &unpermitted, &unadmitted] {
            publisher.publish(note, &throwaway_key()).await;
        }

        provider.wait_for_outcome("invalid_signature", forgeries + 1).await;
        provider.wait_for_outcome("stored_unverified", unverified + 4).await;
        for note in [&by_anyone, &by_owner, &unpermitted] {
            wait_for_row(&provider.members[0], owner, note).await;
        }
        assert!(!timestamps(&provider.members[0], owner, &admin).await.unwrap().contains(&forged_at));

        self.public_rows.push(by_anyone.timestamp);
        self.private_rows.push(by_member.timestamp);
        self.admin_rows.push(by_owner.timestamp);
    }

    /// Every status here is exact, so none is a 404.
    async fn check_requests(&self, member: &Member) {
        let World { owner, moderator, open, gated, inbox, .. } = self;
        let (public, private) = (open.stream(Role::Messages), gated.stream(Role::Messages));
        let (keys, inbox) = (gated.stream(Role::Keys), inbox.stream(Role::Messages));
        let (stranger, last, target) = (throwaway_key(), "last?count=1", [(self.private_rows[0], 0)]);

        let undecidable = tokio::join!(
            member.signed_get(moderator, &private, 0, last),
            member.signed_get(&stranger, &private, 0, last),
            member.signed_get(moderator, &keys, 0, last),
            member.signed_get(owner, &inbox, 0, last),
            member.stored(moderator, &private, 0, &target),
            member.purge(moderator, &private, 0, &target),
            member.purge(&stranger, &private, 0, &target),
        );
        let statuses = <[_; 7]>::from(undecidable).map(|reply| reply.unwrap().status);
        assert_eq!(statuses, [StatusCode::SERVICE_UNAVAILABLE; 7]);

        let status = async |path: String| member.get(Protocol::Http1, &path).await.unwrap().status;
        for stream in [&public, &open.stream(Role::Admin), &gated.stream(Role::Admin)] {
            assert_eq!(status(data_path(stream, 0, last)).await, StatusCode::OK, "{stream}");
        }
        for stream in [&public, &private, &inbox] {
            assert_eq!(status(stream_path(stream, "storage", 0)).await, StatusCode::OK, "{stream}");
        }
        assert_eq!(timestamps(member, &stranger, &public).await.unwrap(), self.public_rows);
    }
}

#[tokio::test]
async fn a_second_rpc_url_takes_over_until_the_first_is_back() {
    let testbed = Testbed::start().await;
    let (first, second) = (RpcProxy::start(&testbed).await, RpcProxy::start(&testbed).await);
    let mut provider = provider_behind(&testbed, &[&first, &second]).await;
    provider.start().await;
    let owner = testbed.sdk.new_account().await;
    let channel = Channel::stored_by(&testbed, &provider, &owner, Kind::Visible(Mode::Closed)).await;
    let stream = channel.stream(Role::Messages);
    let publisher = Publisher::start(&testbed).await;

    for fault in OUTAGES {
        println!("the first URL is {fault:?}");
        first.fail(fault).await;
        let newcomer = testbed.sdk.new_account().await;
        channel.gate().admit(&newcomer).await;
        let key = newcomer.signing_key();

        join_all(provider.members.iter().map(async |member| {
            // Until its head is too old, a stale RPC cannot be told from a quiet chain.
            if fault == Fault::Stale {
                eventually("the newcomer can read", async || timestamps(member, &key, &stream).await).await;
            }
            assert!(may_read(member, &key, &stream).await);
            assert!(!may_read(member, &throwaway_key(), &stream).await);
        }))
        .await;
        let note = Note { gate: Some(channel.gate().address()), ..Note::json(&stream, 0, json!("verified")) };
        publisher.publish(&note, &key).await;
        wait_for_row(&provider.members[0], &key, &note).await;

        assert!(first.spoiled() > 0, "no member was using the first URL");
        first.recover();
        for member in &provider.members {
            eventually("calls have returned to the first URL", async || {
                let before = second.contract_calls();
                assert!(!may_read(member, &throwaway_key(), &stream).await);
                ensure!(second.contract_calls() == before, "some go to the second");
                Ok(())
            })
            .await;
        }
    }
    assert_eq!(provider.outcomes("stored_unverified").await.unwrap(), 0);
}

#[tokio::test]
async fn assignments_are_found_through_an_rpc_that_caps_log_ranges() {
    let testbed = Testbed::start().await;
    let manners = Manners { log_range: Some((10, WideRange::Error)), lacks_multicall: true, ..Manners::default() };
    let proxy = RpcProxy::start_with(&testbed, manners, 0).await;
    let mut provider = provider_behind(&testbed, &[&proxy]).await;
    let owner = testbed.sdk.new_account().await;
    let buried = async |provider: &Provider, kind| {
        let channel = Channel::create(&testbed, &owner, kind).await;
        testbed.sdk.mine(100).await;
        channel.assign(provider).await;
        testbed.sdk.mine(100).await;
        channel
    };

    let before_the_start = buried(&provider, Kind::Open).await;
    provider.start().await;
    join_all(provider.members.iter().map(|member| member.wait_for_streams(3))).await;
    assert!(proxy.spoiled() > 0, "no search was too wide");

    proxy.fail(Fault::Down).await;
    let in_an_outage = buried(&provider, Kind::Inbox).await;
    proxy.recover();
    join_all(provider.members.iter().map(|member| member.wait_for_streams(4))).await;

    let publisher = Publisher::start(&testbed).await;
    for channel in [&before_the_start, &in_an_outage] {
        let note = Note::json(&channel.stream(Role::Messages), 0, json!("found"));
        publisher.publish(&note, &throwaway_key()).await;
        wait_for_row(&provider.members[0], &owner.signing_key(), &note).await;
    }
}

#[tokio::test]
async fn the_others_follow_the_chain_for_a_leader_that_sees_events_but_cannot_read_state() {
    let testbed = Testbed::start().await;
    let rpcs = join_all([(); 3].map(|()| RpcProxy::start(&testbed))).await;
    let mut provider = Provider::behind(&testbed, 3, &rpcs[0]).await;
    provider.members.iter_mut().zip(&rpcs).for_each(|(member, rpc)| member.set("POMBAL_CHAIN__RPC_URLS", &rpc.url));
    provider.start().await;
    let leader = provider.leader().await;
    provider.members[leader].wait_for_gauge("pombal_chain_search_complete", 1.0).await;

    rpcs[leader].fail(Fault::NoCalls).await;
    let owner = testbed.sdk.new_account().await;
    owner.assign(&testbed, &owner.create_open_streams(&testbed, "new", 1, 1).await, &provider).await;
    join_all(provider.members.iter().map(|member| member.wait_for_streams(1))).await;
    provider.members[leader].wait_for_gauge("pombal_chain_reachable", 0.0).await;
    let head_worker = async || {
        let status = provider.members[leader].report("status", &[]).await;
        status["workers"].as_array().unwrap().iter().find(|worker| worker["name"] == "follow head").unwrap().clone()
    };
    let failing = head_worker().await;
    assert!(failing["state"] == "failing" && failing["last_error"].is_string(), "{failing}");
    assert!(failing["last_success_seconds_ago"].is_u64(), "{failing}");

    rpcs[leader].recover();
    provider.members[leader].wait_for_gauge("pombal_chain_reachable", 1.0).await;
    let recovered = head_worker().await;
    assert!(recovered["state"] != "failing" && recovered["last_error"].is_string(), "{recovered}");
}
