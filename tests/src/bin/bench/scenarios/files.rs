//! A file of 50 MiB goes up, comes down, and is erased.

use std::time::{Duration, Instant};

use futures::{StreamExt, future::join_all, stream};
use pombal_tests::{
    pombo::{Channel, Role},
    publisher::{Note, Publisher},
    signed::Envelope,
};

use super::{App, LONG_WINDOW, World, open_channels};
use crate::{
    client::{MIB, closed_loop, open_loop},
    dataset::{CHUNK_BYTES, note},
    report::{Report, Target},
};

const CHUNKS: usize = 214;
const PARTITIONS: std::ops::Range<u32> = 3..12;

/// Apart from the upload, since making one file would hold up the others.
async fn prepare<'a>(publisher: &Publisher, channel: &'a Channel) -> (&'a Channel, Vec<Note>) {
    let stream = channel.stream(Role::Messages);
    join_all(PARTITIONS.map(|partition| publisher.join(&stream, partition, 2))).await;
    let chunk = |partition| note(&stream, partition, Note::next_timestamp(), CHUNK_BYTES);
    (channel, PARTITIONS.cycle().take(CHUNKS).map(chunk).collect())
}

/// Returns the longest that a chunk took to be visible, in seconds.
async fn upload(
    app: &App<'_>,
    publisher: &Publisher,
    (channel, notes): &(&Channel, Vec<Note>),
    mib_per_second: f64,
) -> f64 {
    let key = channel.owner.signing_key();
    let rate = mib_per_second * MIB / CHUNK_BYTES as f64;
    let send = async |number: usize| {
        publisher.publish(&notes[number], &key).await;
        app.wait_until_visible(&notes[number], Duration::from_millis(250)).await;
    };
    let longest = open_loop(rate, Duration::from_secs_f64((CHUNKS as f64 + 0.5) / rate), send).await.percentile(100);
    longest / 1e3
}

async fn download(app: &App<'_>, channel: &Channel) {
    let read = |partition| app.read(channel, Role::Messages, partition, "from?fromTimestamp=0".into());
    let lengths: Vec<usize> = stream::iter(PARTITIONS).map(read).buffer_unordered(5).collect().await;
    assert!(lengths.iter().sum::<usize>() > 2 * CHUNKS * CHUNK_BYTES, "the file is short");
}

pub async fn run(app: &App<'_>, world: &World, publisher: &Publisher, time: Duration, report: &mut Report) {
    let channel = &world.channels[3];
    let file = prepare(publisher, channel).await;
    let (longest, notes) = (upload(app, publisher, &file, 24.0).await, file.1);
    report.value("Upload 50 MiB at 24 MiB/s: the slowest chunk, s", Target::AtMost(2.0), longest);
    let files = join_all([0, 1, 2, 4, 5].repeat(2).into_iter().map(|it| prepare(publisher, &world.channels[it]))).await;
    let longest =
        join_all(files.iter().map(|file| upload(app, publisher, file, 1.5))).await.into_iter().fold(0.0, f64::max);
    report.value("Ten uploads at 1.5 MiB/s each: the slowest chunk, s", Target::AtMost(2.0), longest);

    let start = Instant::now();
    download(app, channel).await;
    report.value("Download it as hex JSON, s", Target::AtMost(1.0), start.elapsed().as_secs_f64());
    app.connect().await;
    let (window, mut downloaders) = (LONG_WINDOW * time, [(); 20]);
    let downloads = closed_loop(&mut downloaders, window, async |()| download(app, channel).await);
    let (opens, (per_second, _)) = tokio::join!(open_channels(app, world, window), downloads);
    report.value("Open a channel during 20 downloads: p99, ms", Target::AtMost(250.0), opens.percentile(99));
    report.value("The slowest of those openings, ms", Target::None, opens.percentile(100));
    report.value("The downloads meanwhile, MiB/s", Target::None, per_second * (CHUNKS * CHUNK_BYTES) as f64 / MIB);

    for partition in PARTITIONS {
        let targets: Vec<_> = notes.iter().filter(|note| note.partition == partition).map(Note::target).collect();
        app.send(
            Envelope::new(&channel.owner.signing_key()).post("purge", &notes[0].stream, partition, &targets),
            drop,
        )
        .await;
    }
    let left = join_all(notes.iter().map(|note| app.is_visible(note))).await.into_iter().filter(|&it| it).count();
    report.value("Erase it: chunks left at the answer", Target::AtMost(0.0), left as f64);
}
