//! Reads from a follower, over TLS unless it says otherwise, beside nginx with the same bytes in files, and etcd's ranges.

use std::{
    cell::{Cell, RefCell},
    time::{Duration, Instant},
};

use bytes::Bytes;
use http::{HeaderValue, Request, header};
use pombal_tests::{
    Provider, Testbed, Transport, data_path, exports,
    pombo::{Channel, Kind, Mode, Role},
    publisher::{DAY, now},
    signed::Envelope,
};
use tokio::time::sleep;

use crate::{
    Options,
    client::{Connection, MIB, closed_loop, get},
    dataset::{CHUNK_BYTES, TEXT_BYTES, Trio, note, sign_all},
    peers::{Etcd, Nginx},
    report::{Report, Target},
};

const CONNECTIONS: usize = 32;
const SCANS: usize = 20;
const CHUNKS: usize = (200 << 20) / CHUNK_BYTES + 1;
const FILES: u32 = 3;
const LAST: &str = "last?count=50";

/// The seconds that one whole download takes, and its MiB.
async fn download(connection: &mut Connection, request: Request<Bytes>) -> (f64, f64) {
    let start = Instant::now();
    let bytes = connection.drain(request).await;
    (start.elapsed().as_secs_f64(), bytes as f64 / MIB)
}

pub async fn run(testbed: &Testbed, options: &Options, report: &mut Report) {
    let (trio, time, http) = (Trio::launch(testbed).await, options.time(), &testbed.http);
    let (owner, first) = (testbed.sdk.new_account().await, now() - DAY);
    let open = Channel::stored_by(testbed, &trio.0, &owner, Kind::Open).await.stream(Role::Messages);
    let gated = Channel::stored_by(testbed, &trio.0, &owner, Kind::Visible(Mode::Closed)).await.stream(Role::Messages);
    let (member, key) = (trio.follower().await, owner.signing_key());
    let rows = |stream, partition, count, bytes| {
        sign_all(count, &key, |number| note(stream, partition, first + number as u64, bytes))
    };
    let texts = rows(&open, 0, 2000, TEXT_BYTES);
    exports::import(
        member,
        [texts.clone(), rows(&gated, 0, 2000, TEXT_BYTES), rows(&open, FILES, CHUNKS, CHUNK_BYTES)].concat(),
    )
    .await;

    let mut ours = Connection::many(http, &member.url, CONNECTIONS).await;
    let (last, range) =
        (data_path(&open, 0, LAST), |format| data_path(&open, FILES, &format!("from?fromTimestamp=0&format={format}")));
    let files = [ours[0].body(get(&last)).await, ours[0].body(get(&range("raw"))).await];
    let nginx = Nginx::start(testbed, &[("last", &files[0]), ("range", &files[1])]).await;
    let mut theirs = Connection::many(http, &nginx.url, CONNECTIONS).await;
    let etcd = Etcd::start().await;
    for (number, message) in texts.into_iter().enumerate().take(50) {
        etcd.put(number, message).await;
    }
    let hammer = async |connections: &mut [Connection], path: &str| {
        closed_loop(connections, time, async |connection| _ = connection.drain(get(path)).await).await
    };

    let mut rounds: [Vec<(f64, f64)>; 10] = Default::default();
    for _ in 0..options.rounds {
        let (unsigned, _) = hammer(&mut ours, &last).await;
        let (scanned, _) = hammer(&mut ours, &format!("{last}&toTimestamp={}", now())).await;
        let (from_nginx, _) = hammer(&mut theirs, "/last").await;
        let (from_etcd, _) = closed_loop(&mut [(); CONNECTIONS], time, async |()| etcd.range(1, 50).await).await;
        // Signed ahead of time, and more than can be used.
        let requests = (0..(1.2 * unsigned * time.as_secs_f64()) as usize + 1000)
            .map(|_| Envelope::new(&key).read(&gated, 0, LAST));
        let requests = RefCell::new(requests.collect::<Vec<_>>());
        let next = || requests.borrow_mut().pop().expect("signed reads are faster than unsigned ones");
        let (signed, _) = closed_loop(&mut ours, time, async |connection| _ = connection.drain(next()).await).await;

        // Until the member no longer takes itself for busy, and paces downloads.
        sleep(Duration::from_millis(500)).await;
        let (raw_time, raw_size) = download(&mut ours[0], get(&range("raw"))).await;
        let (nginx_time, _) = download(&mut theirs[0], get("/range")).await;
        let (twin_time, _) = download(&mut ours[0], get(&range("metadata"))).await;
        let (hex_time, hex_size) = download(&mut ours[0], get(&range("object"))).await;
        let mut accepting = get(&range("object"));
        accepting.headers_mut().insert(header::ACCEPT_ENCODING, HeaderValue::from_static("gzip, deflate"));
        let (_, gzip_size) = download(&mut ours[0], accepting).await;

        let (reader, scanners) = ours[..=SCANS].split_at_mut(1);
        let (_, idle) = hammer(reader, &last).await;
        let history = range("raw");
        let (downloaded, start) = (Cell::new(0), Instant::now());
        let scan = async |connection: &mut Connection| {
            let count = |piece: Bytes| downloaded.update(|bytes| bytes + piece.len());
            connection.send(get(&history), count).await.expect("a request failed");
        };
        let read = async {
            let (_, busy) = hammer(reader, &last).await;
            (busy, downloaded.get() as f64 / MIB / start.elapsed().as_secs_f64())
        };
        let ((busy, paced), _) = tokio::join!(read, closed_loop(scanners, time, scan));
        let figures = [
            (unsigned, from_nginx),
            (unsigned, from_etcd),
            (scanned, from_nginx),
            (signed, unsigned),
            (raw_size / raw_time, raw_size / nginx_time),
            (1e3 * twin_time, 1e3 * raw_time),
            (raw_size / hex_time, raw_size / raw_time),
            (gzip_size, hex_size),
            (busy.percentile(99), idle.percentile(99)),
            (paced, raw_size / raw_time),
        ];
        rounds.iter_mut().zip(figures).for_each(|(rounds, figure)| rounds.push(figure));
    }
    let names = [
        ("last 50, to nginx", "/s", Target::AtLeast(0.9)),
        ("last 50, to etcd's linearizable ranges", "/s", Target::AtLeast(1.5)),
        ("last 50 with a bound, which is never cached, to nginx", "/s", Target::AtLeast(0.55)),
        ("Signed last 50, to unsigned", "/s", Target::AtLeast(0.5)),
        ("A 200 MiB raw range, to nginx", "MiB/s", Target::AtLeast(0.95)),
        ("The time of its metadata twin, to raw", "ms", Target::AtMost(0.1)),
        ("Its content as hex JSON, to raw", "MiB/s", Target::AtLeast(0.5)),
        ("Its bytes on the wire with gzip, to without", "MiB", Target::AtMost(0.6)),
        ("p99 of last 50 during 20 scans, to idle", "ms", Target::AtMost(3.0)),
        ("The 20 scans meanwhile, to one alone", "MiB/s", Target::None),
    ];
    names.into_iter().zip(rounds).for_each(|((name, unit, target), rounds)| report.ratio(name, unit, target, rounds));

    drop((ours, trio, etcd));
    let plain = Trio(Provider::launch(testbed, 3, Transport::Plain).await);
    let open = Channel::stored_by(testbed, &plain.0, &owner, Kind::Open).await.stream(Role::Messages);
    let member = plain.follower().await;
    exports::import(member, sign_all(2000, &key, |number| note(&open, 0, first + number as u64, TEXT_BYTES))).await;
    let (mut ours, mut theirs) = tokio::join!(
        Connection::many(http, &member.url, CONNECTIONS),
        Connection::many(http, &nginx.plain_url, CONNECTIONS)
    );
    let mut rounds = Vec::new();
    for _ in 0..options.rounds {
        rounds.push((hammer(&mut ours, &data_path(&open, 0, LAST)).await.0, hammer(&mut theirs, "/last").await.0));
    }
    report.ratio("last 50 over plain HTTP, to nginx", "/s", Target::AtLeast(0.7), rounds);
}
