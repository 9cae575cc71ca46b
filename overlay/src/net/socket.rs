//! Moves frames between one WebSocket and the peer, until either side closes it.
//!
//! Reading and writing never wait for each other. The socket is closed if nothing arrives within the read timeout, or
//! if a write does not finish within the write timeout. Time for which we pause reading does not count towards the read
//! timeout. Regular pings make a live node send at least its pongs.

use std::{pin::pin, time::Duration};

use bytes::Bytes;
use futures::{Sink, SinkExt, Stream, StreamExt};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    time::{Instant, sleep_until, timeout},
};
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{
        Error, Message,
        protocol::{CloseFrame, WebSocketConfig},
    },
};

use crate::{
    limits::{CLOSE_TIMEOUT, FRAME_BYTES_MAX, PING_PERIOD, READ_TIMEOUT, WRITE_TIMEOUT},
    net::buffers::{Buffers, Metered},
    outbox::{Close, Outbox, Outgoing},
};

pub fn config() -> WebSocketConfig {
    // The default buffers, 128 KiB each, add up over thousands of connections.
    WebSocketConfig::default()
        .read_buffer_size(16 << 10)
        .write_buffer_size(16 << 10)
        .max_message_size(Some(FRAME_BYTES_MAX))
        .max_frame_size(Some(FRAME_BYTES_MAX))
}

/// Takes the frames of one socket. It is dropped as soon as no more can come.
pub trait Receiver: Send {
    /// The socket is not read until this returns.
    fn receive(&mut self, frame: Bytes) -> impl Future<Output = FrameKind> + Send;
}

/// What a frame shows about its socket, for when sockets have to make way.
pub enum FrameKind {
    NewMessage,
    /// Anything else from a node that is our neighbour in some partition.
    FromNeighbor,
    FromStranger,
}

enum WriteOutcome {
    Closed,
    Broken,
    TimedOut,
}

pub async fn run<S>(socket: WebSocketStream<Metered<S>>, outbox: &Outbox, to: impl Receiver)
where
    S: AsyncRead + AsyncWrite + Unpin,
{
    let buffers = socket.get_ref().buffers.clone();
    // An evicted socket gets no closing handshake, since that would keep its memory and its descriptor for seconds.
    tokio::select! {
        () = exchange(socket, outbox, to, &buffers) => {}
        () = buffers.evicted() => {}
        () = outbox.aborted() => {}
    }
}

async fn exchange<S>(socket: WebSocketStream<S>, outbox: &Outbox, to: impl Receiver, buffers: &Buffers)
where
    S: AsyncRead + AsyncWrite + Unpin,
{
    let (sink, stream) = socket.split();
    let mut reading = pin!(read(stream, to, buffers, READ_TIMEOUT));
    let mut writing = pin!(write(sink, outbox, buffers, PING_PERIOD));
    tokio::select! {
        close = &mut reading => {
            outbox.close(close);
            let _ = timeout(CLOSE_TIMEOUT, writing).await;
        }
        written = &mut writing => match written {
            WriteOutcome::Closed => drop(timeout(CLOSE_TIMEOUT, reading).await),
            // Frames that arrived before the connection broke are still read.
            WriteOutcome::Broken => drop(reading.await),
            WriteOutcome::TimedOut => {}
        }
    }
}

async fn read(
    mut stream: impl Stream<Item = Result<Message, Error>> + Unpin,
    mut to: impl Receiver,
    buffers: &Buffers,
    read_timeout: Duration,
) -> Close {
    loop {
        match timeout(read_timeout, stream.next()).await {
            Ok(Some(Ok(Message::Binary(frame)))) => {
                let bytes = frame.len();
                buffers.note_frame();
                match to.receive(frame).await {
                    FrameKind::NewMessage => buffers.note_stream_message(bytes),
                    FrameKind::FromNeighbor => buffers.note_neighbor(),
                    FrameKind::FromStranger => {}
                }
            }
            Ok(Some(Ok(Message::Ping(data) | Message::Pong(data)))) => buffers.note_control_frame(data.len()),
            Ok(Some(Err(Error::Capacity(_)))) => return Close::FrameTooLarge,
            Ok(Some(Ok(Message::Close(_)) | Err(_)) | None) | Err(_) => return Close::Normal,
            Ok(Some(Ok(_))) => buffers.note_frame(),
        }
        // One read from the kernel can hold hundreds of frames.
        tokio::task::coop::consume_budget().await;
    }
}

async fn write(
    mut sink: impl Sink<Message, Error = Error> + Unpin,
    outbox: &Outbox,
    buffers: &Buffers,
    ping_period: Duration,
) -> WriteOutcome {
    let mut next_ping = Instant::now() + ping_period;
    loop {
        let step = async {
            match outbox.pop() {
                Some(Outgoing::Frame(frame)) => {
                    buffers.note_written(frame.len());
                    sink.feed(Message::Binary(frame)).await?;
                }
                Some(Outgoing::Close(close)) => {
                    let frame = CloseFrame { code: (close as u16).into(), reason: "".into() };
                    // This fails if the peer closed first, and the flush then sends our half of that exchange.
                    let _ = sink.send(Message::Close(Some(frame))).await;
                    let _ = sink.flush().await;
                    return Ok(true);
                }
                None => {
                    sink.flush().await?;
                    tokio::select! {
                        () = outbox.changed() => {}
                        () = sleep_until(next_ping) => {}
                    }
                }
            }
            // Ping even while frames are being sent. A node that only listens sends nothing but pongs, and would
            // otherwise time out.
            if Instant::now() >= next_ping {
                next_ping = Instant::now() + ping_period;
                sink.feed(Message::Ping(Bytes::new())).await?;
            }
            Ok::<_, Error>(false)
        };
        match timeout(WRITE_TIMEOUT, step).await {
            Ok(Ok(false)) => {}
            Ok(Ok(true)) => return WriteOutcome::Closed,
            Ok(Err(_)) => return WriteOutcome::Broken,
            Err(_) => return WriteOutcome::TimedOut,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use futures::{channel::mpsc, stream};
    use pombal_proto::connection_budget::ConnectionBudget;

    use super::*;

    const TICK: Duration = Duration::from_millis(10);

    fn buffers() -> Buffers {
        Buffers::new(ConnectionBudget::new(usize::MAX, usize::MAX))
    }

    struct SlowReceiver<'a>(&'a mut Vec<Bytes>);

    impl Receiver for SlowReceiver<'_> {
        async fn receive(&mut self, frame: Bytes) -> FrameKind {
            tokio::time::sleep(3 * TICK).await;
            self.0.push(frame);
            FrameKind::FromStranger
        }
    }

    #[tokio::test]
    async fn the_read_timeout_closes_a_silent_socket_but_excludes_time_spent_in_the_receiver() {
        let frames = stream::iter(["a", "b"].map(Message::binary)).map(Ok).chain(stream::pending());
        let mut received = Vec::new();
        assert_eq!(read(frames, SlowReceiver(&mut received), &buffers(), TICK).await, Close::Normal);
        assert_eq!(received, ["a", "b"]);
    }

    #[tokio::test]
    async fn an_idle_socket_is_pinged_again_and_again() {
        let (sink, sent) = mpsc::unbounded();
        let outbox = Outbox::new(Arc::default(), usize::MAX);
        let buffers = buffers();
        tokio::select! {
            _ = write(sink.sink_map_err(|_| Error::ConnectionClosed), &outbox, &buffers, TICK) => panic!("the writer ended"),
            sent = sent.take(3).collect::<Vec<_>>() => assert!(sent.iter().all(Message::is_ping)),
        }
    }
}
