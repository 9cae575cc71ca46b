//! People send and open channels while the leader is killed, and then while each member is restarted in turn.

use std::{cell::Cell, time::Duration};

use futures::future::join_all;
use pombal_tests::{
    Provider,
    pombo::Role,
    publisher::{Note, Publisher},
};
use tokio::time::sleep;

use super::{App, OPENS_PER_SECOND, SENDS_PER_SECOND, World, open_channel};
use crate::{
    client::open_loop,
    dataset::{TEXT_BYTES, note},
    report::{Report, Target},
};

/// Long enough for three hand-overs that each take the ten seconds allowed.
const TIME: Duration = Duration::from_secs(50);
/// No other scenario writes to it or reads it.
const PARTITION: u32 = 2;

async fn disturb(provider: &mut Provider) {
    sleep(Duration::from_secs(1)).await;
    let leader = provider.leader().await;
    provider.members[leader].kill();
    sleep(Duration::from_secs(4)).await;
    for number in [leader, leader + 1, leader + 2, leader] {
        let member = &mut provider.members[number % 3];
        if member.is_started() {
            member.stop().await;
        }
        member.spawn();
        member.wait_until_ready().await;
        sleep(Duration::from_secs(1)).await;
    }
}

pub async fn run(
    mut app: App<'_>,
    World { channels, trio, .. }: &mut World,
    publisher: &Publisher,
    report: &mut Report,
) {
    app.rotates = true;
    let (stream, key) = (channels[0].stream(Role::Interactions), channels[0].owner.signing_key());
    publisher.join(&stream, PARTITION, 2).await;
    let (whole, short, sent) =
        (join_all(channels.iter().map(|it| open_channel(&app, it))).await, Cell::new(0), Cell::new(0));
    let open = async |number: usize| {
        let length = open_channel(&app, &channels[number % channels.len()]).await;
        short.update(|short| short + usize::from(length != whole[number % channels.len()]));
    };
    let send = async |_| {
        publisher.publish(&note(&stream, PARTITION, Note::next_timestamp(), TEXT_BYTES), &key).await;
        sent.update(|sent| sent + 1);
    };
    let disturbance = tokio::time::timeout(TIME, disturb(&mut trio.0));
    let (opens, _, disturbance) =
        tokio::join!(open_loop(OPENS_PER_SECOND, TIME, open), open_loop(SENDS_PER_SECOND, TIME, send), disturbance);
    disturbance.expect("the restarts outlasted the load");

    sleep(Duration::from_secs(5)).await;
    let histories = join_all(trio.0.members.iter().map(|member| member.history(&stream, PARTITION))).await;
    let histories: Vec<_> = histories.into_iter().map(|history| history.expect("a member does not answer")).collect();
    for (what, count) in [
        ("messages lost", sent.get() - histories[0].messages.len()),
        ("short answers", short.get()),
        ("answers of 4xx", app.refusals.get()),
        ("members whose rows or storedAt differ", histories.iter().filter(|it| **it != histories[0]).count()),
    ] {
        report.value(&format!("Fail over: {what}"), Target::AtMost(0.0), count as f64);
    }
    report.value("Meanwhile, the slowest opening of a channel, ms", Target::None, opens.percentile(100));
}
