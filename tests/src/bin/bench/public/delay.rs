//! A TCP relay that delays what passes, since not every kernel can do that.

use std::{ops::Range, time::Duration};

use bytes::BytesMut;
use rand::Rng;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
    sync::mpsc,
    task::JoinSet,
    time::{Instant, sleep, sleep_until},
};

/// Each connection gets one of these, in each direction.
pub const DELAYS: Range<Duration> = Duration::from_millis(50)..Duration::from_millis(150);
const READ_BYTES: usize = 16 << 10;
const READS_IN_FLIGHT_MAX: usize = 1024;

/// Dropping it closes its connections.
pub struct Relay {
    _task: JoinSet<()>,
}

impl Relay {
    pub async fn start(port: u16, to_port: u16) -> Relay {
        let listener = TcpListener::bind(("127.0.0.1", port)).await.expect("cannot listen");
        let mut task = JoinSet::new();
        task.spawn(async move {
            let mut connections = JoinSet::new();
            loop {
                let (caller, _) = listener.accept().await.expect("cannot accept");
                connections.spawn(relay(caller, to_port));
                while connections.try_join_next().is_some() {}
            }
        });
        Relay { _task: task }
    }
}

async fn relay(caller: TcpStream, port: u16) -> std::io::Result<()> {
    let delay = rand::rng().random_range(DELAYS);
    // The round trip of TCP's own handshake.
    sleep(2 * delay).await;
    let server = TcpStream::connect(("127.0.0.1", port)).await?;
    caller.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let ((from_caller, to_caller), (from_server, to_server)) = (caller.into_split(), server.into_split());
    tokio::join!(copy(from_caller, to_server, delay), copy(from_server, to_caller, delay));
    Ok(())
}

async fn copy(mut from: OwnedReadHalf, mut to: OwnedWriteHalf, delay: Duration) {
    let (sender, mut in_flight) = mpsc::channel(READS_IN_FLIGHT_MAX);
    let reading = async move {
        let mut buffer = BytesMut::with_capacity(READ_BYTES);
        while from.read_buf(&mut buffer).await.is_ok_and(|count| count > 0)
            && sender.send((Instant::now() + delay, buffer.split())).await.is_ok()
        {
            buffer.reserve(READ_BYTES / 4);
        }
    };
    let writing = async move {
        while let Some((due, bytes)) = in_flight.recv().await {
            sleep_until(due).await;
            if to.write_all(&bytes).await.is_err() {
                return;
            }
        }
    };
    tokio::join!(reading, writing);
}
