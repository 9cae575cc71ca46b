//! Crowds of careless callers take neither a member's memory nor its descriptors, and lock nobody out.

use std::sync::LazyLock;

use bytes::Bytes;
use futures::{StreamExt, stream};
use pombal_tests::{Journal, Member, Protocol, Provider, Testbed, Transport, data_path, holds, publisher::Publisher};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

const MIB: usize = 1 << 20;
const CHUNK_BYTES: usize = 240 << 10;
const UPGRADE: &str = "GET / HTTP/1.1\r\nHost: member\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\
    Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n";

/// A binary WebSocket frame of 1 MiB, with a mask of zeros.
static FRAME: LazyLock<Bytes> =
    LazyLock::new(|| [&[0x82, 0xff][..], &(MIB as u64).to_be_bytes(), &[0; 4], &[0; MIB]].concat().into());

/// What each caller of a crowd sends before it falls silent.
#[derive(Clone)]
enum Caller {
    Tcp(Bytes),
    WebSocket(Bytes),
}

impl Caller {
    /// The member may cut it off at any point.
    async fn call(self, address: String) -> TcpStream {
        let mut socket = TcpStream::connect(address).await.expect("cannot connect");
        let sending = async {
            match &self {
                Caller::Tcp(bytes) => socket.write_all(bytes).await,
                Caller::WebSocket(bytes) => {
                    socket.write_all(UPGRADE.as_bytes()).await?;
                    socket.read_u8().await?;
                    socket.write_all(bytes).await
                }
            }
        };
        let _ = sending.await;
        socket
    }

    fn crowd(self, address: &str, count: usize) -> impl futures::Stream<Item = TcpStream> + use<> {
        let maximum = getrlimit(Resource::Nofile).maximum;
        assert!(maximum.is_none_or(|files| files >= 16_384), "this test needs `ulimit -Hn` of at least 16384");
        setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
        let address = address.trim_start_matches("http://").to_owned();
        stream::iter(std::iter::repeat_n((self, address), count))
            .map(|(caller, address)| caller.call(address))
            .buffer_unordered(32)
    }
}

async fn evicted(member: &Member, kind: &str) -> u64 {
    member.metric("pombal_connections_evicted_total", &format!("kind=\"{kind}\"")).await.unwrap()
}

#[tokio::test]
async fn unfinished_frames_and_requests_stay_within_the_memory_limit_while_chunks_are_stored_and_read() {
    let testbed = Testbed::start().await;
    let provider = Provider::launch_with(&testbed, 1, Transport::Plain, &[("POMBAL_MEMORY__LIMIT", "256MiB")]).await;
    let member = &provider.members[0];
    let mut journal = Journal::assign(&testbed, &provider, Publisher::start(&testbed).await).await;
    journal.add(&provider, 1, 100).await;
    let last = data_path(&journal.stream, 0, "last?format=metadata");
    let unfinished_head = format!("GET / HTTP/1.1\r\nX-Padding: {}", "a".repeat(60 << 10));

    for (caller, count, kind) in [
        (Caller::WebSocket(FRAME.slice(..FRAME.len() - 1)), 1800, "overlay"),
        (Caller::WebSocket(FRAME.clone()), 400, "overlay"),
        (Caller::Tcp(unfinished_head.into()), 8000, "api"),
        (Caller::Tcp(Bytes::new()), 8300, "api"),
    ] {
        let evicted_before = evicted(member, kind).await;
        let mut callers = std::pin::pin!(caller.crowd(&member.url, count));
        let mut crowd = Vec::new();
        while let Some(socket) = callers.next().await {
            crowd.push(socket);
            if crowd.len() % (count / 4) == 0 {
                let note = journal.note(CHUNK_BYTES);
                journal.rows.push((note.clone(), journal.publisher.publish(&note, &journal.key).await));
            }
        }
        member.get(Protocol::Http2, &last).await.unwrap().ok().unwrap();
        journal.assert_served(&provider).await;
        // So it was not a time-out that made room.
        assert!(evicted(member, kind).await - evicted_before > count as u64 / 2);
        let peak = member.peak_resident_bytes().unwrap() as usize / MIB;
        println!("after {count} callers, the peak is {peak} MiB");
        assert!(peak <= 256, "{peak} MiB after {count} callers");
    }
}

#[tokio::test]
async fn with_few_descriptors_callers_make_way_on_every_port_and_the_store_goes_on() {
    let testbed = Testbed::start().await;
    let mut provider = Provider::configure(&testbed, 3, Transport::Plain).await;
    provider.members[0].entrance = ["prlimit", "--nofile=1024:1024"].map(String::from).into();
    provider.register(&provider.urls()).await;
    provider.start().await;
    let mut journal = Journal::assign(&testbed, &provider, Publisher::start(&testbed).await).await;
    journal.add(&provider, 1, 100).await;
    // From here on, nothing is committed without the crowded member.
    provider.members[2].stop().await;

    let member = &provider.members[0];
    let mut crowd = Vec::new();
    for (caller, address, kind) in [
        (Caller::WebSocket(Bytes::new()), &member.url, "overlay"),
        (Caller::Tcp(Bytes::new()), &member.url, "api"),
        (Caller::Tcp(Bytes::new()), &member.admin_url, "admin"),
        (Caller::Tcp(Bytes::new()), &member.cluster_address, "cluster"),
    ] {
        crowd.extend(caller.crowd(address, 1100).collect::<Vec<_>>().await);
        member
            .eventually(&format!("makes room among {kind} callers"), async || holds!(evicted(member, kind).await > 550))
            .await;
    }
    journal.add(&provider, 3, CHUNK_BYTES).await;
    member.purge(&journal.key, &journal.stream, 0, &[journal.rows.remove(0).0.target()]).await.unwrap().ok().unwrap();
    provider.start().await;
    provider.members[0].run("compact", &[]).await.unwrap();
    journal.assert_served(&provider).await;
    assert!(!provider.has_logged(&["Too many open files"]));
}
