//! A gate's answers are cached, yet a change there counts within seconds, and a relay cannot poison the cache.

use std::time::{Duration, Instant};

use anyhow::ensure;
use bytes::Bytes;
use futures::future::join_all;
use pombal_proto::SigningKey;
use pombal_tests::{
    Provider, Testbed, Transport,
    altered::high_s_twin,
    eventually,
    pombo::{Channel, Kind, Mode, Role, SUBSCRIPTION},
    publisher::{Note, Publisher},
};
use serde_json::json;

use crate::common::may_read;

/// Five seconds of cache, and two to spare.
const ACCESS_DELAY_MAX: Duration = Duration::from_secs(7);

#[tokio::test]
async fn a_ban_a_sale_and_an_expiry_stop_reads_within_seconds_and_a_renewal_restores_them() {
    let testbed = Testbed::start_to_wait().await;
    let sdk = &testbed.sdk;
    let provider = Provider::launch(&testbed, 3, Transport::Tls).await;
    let (owner, user, buyer) = (sdk.new_account().await, sdk.new_account().await, sdk.new_account().await);
    let key = user.signing_key();
    let channel = async |mode| {
        let channel = Channel::stored_by(&testbed, &provider, &owner, Kind::Visible(mode)).await;
        channel.gate().admit(&user).await;
        channel
    };
    let (closed, token) = (channel(Mode::Closed).await, channel(Mode::Token).await);
    let (nft, paid) = (channel(Mode::Nft).await, channel(Mode::Paid).await);

    let reader = Reader { provider: &provider, key: &key };
    tokio::join!(
        async {
            reader.expect("a ban", &closed, false, closed.gate().set_banned(&user, true)).await;
            reader.expect("lifting the ban", &closed, true, closed.gate().set_banned(&user, false)).await;
        },
        async {
            reader.expect("a sold token", &token, false, token.gate().sell_one_token(&user, &buyer)).await;
            reader.expect("buying it back", &token, true, token.gate().sell_one_token(&buyer, &user)).await;
        },
        async {
            reader.expect("a sold NFT", &nft, false, nft.gate().sell_one_token(&user, &buyer)).await;
            reader.expect("buying the NFT back", &nft, true, nft.gate().sell_one_token(&buyer, &user)).await;
        },
        async {
            reader.expect("an expired subscription", &paid, false, sdk.skip_time(SUBSCRIPTION)).await;
            reader.expect("a renewal", &paid, true, paid.gate().admit(&user)).await;
        },
    );
}

struct Reader<'a> {
    provider: &'a Provider,
    key: &'a SigningKey,
}

impl Reader<'_> {
    /// Makes a change on the chain, which must turn every member's answer to `allowed` in time.
    ///
    /// The delay runs to the start of the last request that got the old answer, so a slow machine adds nothing to it.
    async fn expect(&self, what: &str, channel: &Channel, allowed: bool, change: impl Future<Output = ()>) {
        let stream = channel.stream(Role::Messages);
        // This also puts the old answer in every cache.
        for member in &self.provider.members {
            assert_eq!(may_read(member, self.key, &stream).await, !allowed, "before {what}");
        }
        change.await;
        let changed = Instant::now();
        let delays = join_all(self.provider.members.iter().map(async |member| {
            let mut delay = Duration::ZERO;
            eventually(&format!("{what} counts on {}", member.url), async || {
                let started = changed.elapsed();
                if may_read(member, self.key, &stream).await != allowed {
                    delay = started;
                    anyhow::bail!("the old answer stands");
                }
                Ok(())
            })
            .await;
            delay
        }))
        .await;
        println!("after {what}, the members gave the old answer for {delays:.1?}");
        assert!(delays.iter().all(|delay| *delay < ACCESS_DELAY_MAX), "{what} took {delays:.1?}");
    }
}

#[tokio::test]
async fn a_high_s_twin_neither_gets_in_nor_silences_the_member() {
    let testbed = Testbed::start().await;
    let provider = Provider::launch(&testbed, 3, Transport::Tls).await;
    let (owner, member) = (testbed.sdk.new_account().await, testbed.sdk.new_account().await);
    let channel = Channel::stored_by(&testbed, &provider, &owner, Kind::Visible(Mode::Closed)).await;
    channel.gate().admit(&member).await;
    let (stream, key) = (channel.stream(Role::Messages), member.signing_key());
    let publisher = Publisher::start(&testbed).await;
    let message =
        |text| Note { gate: Some(channel.gate().address()), ..Note::json(&stream, 0, json!(text)) }.sign(&key);
    let history_becomes = async |expected: &[&Bytes]| {
        for member in &provider.members {
            let rows = eventually("the member's messages are stored", async || {
                let rows = member.signed_get(&key, &stream, 0, "last?count=10&format=raw").await?.messages()?;
                ensure!(rows.len() >= expected.len(), "{} are", rows.len());
                Ok(rows)
            })
            .await;
            assert_eq!(rows.iter().collect::<Vec<_>>(), expected);
        }
    };

    // The twin wins the race, before the gate has ever been asked about this member.
    let first = message("first");
    publisher.send(&stream, 0, high_s_twin(&first)).await;
    publisher.send(&stream, 0, first.clone()).await;
    history_becomes(&[&first]).await;

    // Now the gate's yes is cached, and this twin's original is never sent.
    publisher.send(&stream, 0, high_s_twin(&message("only a twin"))).await;
    // Every listener refuses each twin, so the first alone counts once a member at most.
    provider.wait_for_outcome("invalid_signature", provider.members.len() as u64 + 1).await;

    let last = message("after the refusals");
    publisher.send(&stream, 0, last.clone()).await;
    history_becomes(&[&first, &last]).await;
}
