//! What Pombo's apps ask of a provider, each against its target. Every read goes with its `metadata` twin, to the
//! members in turn, and private ones are preflighted and signed.

mod app;
mod fail_over;
mod files;
mod world;

use std::time::{Duration, Instant};

use futures::future::join_all;
use pombal_tests::{
    Testbed,
    pombo::{
        Channel,
        Role::{self, Admin, Interactions, Keys, Messages},
    },
    publisher::{Note, Publisher},
};

use self::{app::App, world::World};
use crate::{
    Options,
    client::{MIB, open_loop},
    dataset::{TEXT_BYTES, note},
    report::{Report, Target},
    samples::Samples,
};

/// Each stream's role, its partition, and how many of the newest rows are read.
type Reads = [(Role, u32, u32)];

const OPEN: &Reads =
    &[(Admin, 0, 10), (Messages, 0, 50), (Interactions, 0, 300), (Messages, 1, 50), (Messages, 2, 50), (Admin, 1, 1)];
const OPEN_GATED: &Reads = &[(Keys, 0, 1000), (Keys, 1, 1000)];
const STAY: &Reads = &[
    (Admin, 0, 1),
    (Keys, 0, 1000),
    (Keys, 1, 1000),
    (Messages, 0, 30),
    (Messages, 1, 3),
    (Messages, 2, 3),
    (Interactions, 0, 3),
];
const OPENS_PER_SECOND: f64 = 50.0;
const SENDS_PER_SECOND: f64 = 200.0;
const USERS_STAYING: f64 = 1000.0;
/// Multiplies the time of the scenarios whose p99 one pause would otherwise decide.
const LONG_WINDOW: u32 = 7;

/// Returns the bytes that were asked for.
async fn open_channel(app: &App<'_>, channel: &Channel) -> usize {
    let reads = OPEN.iter().chain(if channel.is_gated() { OPEN_GATED } else { &[] });
    let read = |&(role, partition, count)| app.read(channel, role, partition, format!("last?count={count}"));
    join_all(reads.map(read)).await.iter().sum()
}

async fn open_channels(app: &App<'_>, world: &World, time: Duration) -> Samples {
    let open = async |number: usize| _ = open_channel(app, &world.channels[number % world.channels.len()]).await;
    open_loop(OPENS_PER_SECOND, time, open).await
}

pub async fn run(testbed: &Testbed, options: &Options, report: &mut Report) {
    let (mut world, time) = (World::build(testbed, options.channels).await, 3 * options.time());
    let app = App::new(testbed, &world.trio.0);
    app.connect().await;
    report.value(
        "Open a channel, 50 a second: p99, ms",
        Target::AtMost(250.0),
        open_channels(&app, &world, time).await.percentile(99),
    );

    let gated: Vec<_> = world.channels.iter().filter(|channel| channel.is_gated()).collect();
    let stay = async |number: usize| {
        let (role, partition, count) = STAY[number % STAY.len()];
        app.read(gated[number / STAY.len() % gated.len()], role, partition, format!("last?count={count}")).await;
    };
    let staying = open_loop(USERS_STAYING * STAY.len() as f64 / 30.0, LONG_WINDOW * time, stay).await;
    report.value("Stay in a gated channel, 1,000 users: p99, ms", Target::AtMost(100.0), staying.percentile(99));
    report.value("The slowest of those reads, ms", Target::None, staying.percentile(100));

    for (channel, is_big) in [(&world.channels[1], false), (&world.channels[0], true)] {
        let (start, mut bytes) = (Instant::now(), 0);
        for page in 0..10 {
            let query =
                format!("range?fromTimestamp=0&toTimestamp={}&format=raw", world.moment_before(50 * page, is_big));
            let streams = [(Messages, 0), (Messages, 1), (Interactions, 0)];
            bytes += join_all(streams.map(|(role, partition)| app.read(channel, role, partition, query.clone())))
                .await
                .iter()
                .sum::<usize>();
        }
        match is_big {
            false => report.value(
                "Page back in an ordinary channel: a page, ms",
                Target::AtMost(300.0),
                100.0 * start.elapsed().as_secs_f64(),
            ),
            true => report.value(
                "Page back in a big channel: MiB/s",
                Target::AtLeast(200.0),
                bytes as f64 / MIB / start.elapsed().as_secs_f64(),
            ),
        }
    }
    report.value(
        "Its first byte, ms",
        Target::AtMost(100.0),
        1e3 * app.first_byte(&world.channels[0]).await.as_secs_f64(),
    );

    let start = Instant::now();
    let inbox = [(0, 100), (1, 60), (2, 200)].map(|(partition, count)| {
        app.read(&world.inboxes[0], Messages, partition, format!("last?count={count}&format=raw"))
    });
    let previews =
        world.channels.iter().cycle().take(20).map(|channel| app.read(channel, Messages, 0, "last?count=10".into()));
    tokio::join!(join_all(inbox), join_all(previews));
    report.value("Log in, with 40 MiB in the inbox: s", Target::AtMost(1.0), start.elapsed().as_secs_f64());

    let (publisher, channel) = (Publisher::start(testbed).await, &world.channels[2]);
    let (stream, key) = (channel.stream(Messages), channel.owner.signing_key());
    publisher.join(&stream, 0, 2).await;
    let send = async |_| {
        let note = note(&stream, 0, Note::next_timestamp(), TEXT_BYTES);
        publisher.publish(&note, &key).await;
        app.wait_until_visible(&note, Duration::from_millis(20)).await;
    };
    report.value(
        "Send, 200 a second: visible at p99, ms",
        Target::AtMost(500.0),
        open_loop(SENDS_PER_SECOND, time, send).await.percentile(99),
    );

    files::run(&app, &world, &publisher, time, report).await;
    fail_over::run(app, &mut world, &publisher, report).await;
    publisher.stop().await;
}
