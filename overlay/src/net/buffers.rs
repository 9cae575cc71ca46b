//! Bounds the memory that sockets' buffers hold.
//!
//! The WebSocket library grows a socket's two buffers to fit the largest frame in each direction, and never shrinks them.
//! So a socket that has carried a large frame, or a part of one, counts against a shared budget until it closes. When the
//! budget is exceeded, the socket that has gone longest without using its buffers is closed. Nothing is sent twice on the
//! overlay, so closing a neighbour's socket loses the message on its way. Strangers therefore go before neighbours, and a
//! socket that delivers large stream messages goes last.

use std::{
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use pombal_proto::connection_budget::{Allowance, ConnectionBudget};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_util::sync::CancellationToken;

/// Smaller frames fit the buffers that every socket has. Larger sizes are rounded up to a multiple of this.
const LARGE_FRAME_BYTES: usize = 32 << 10;
/// How long a neighbour's socket outranks strangers': for as long as it is likely to live.
const NEIGHBOR_CREDIT: Duration = Duration::from_secs(365 * 86_400);
/// How long a socket outranks other neighbours' after it has delivered a large stream message.
const DELIVERY_CREDIT: Duration = Duration::from_secs(60);
const CONTROL_HEADER_BYTES: usize = 6;

/// One socket's account. Clones share it.
#[derive(Clone)]
pub struct Buffers {
    budget: ConnectionBudget,
    evicted: CancellationToken,
    usage: Arc<Mutex<Usage>>,
}

#[derive(Default)]
struct Usage {
    /// Bytes read since the last whole frame.
    unfinished_bytes: usize,
    largest_read: usize,
    largest_written: usize,
    is_neighbor: bool,
    /// With the time until which the socket is wanted. Absent until there is a large frame.
    allowance: Option<(Allowance, Instant)>,
}

impl Buffers {
    pub fn new(budget: ConnectionBudget) -> Buffers {
        Buffers { budget, evicted: CancellationToken::new(), usage: Arc::default() }
    }

    /// Resolves when the socket has to make way.
    pub async fn evicted(&self) {
        self.evicted.cancelled().await;
    }

    /// A frame of data is whole. It no longer counts as unfinished, but the buffer keeps its size.
    pub fn note_frame(&self) {
        self.usage.lock().unfinished_bytes = 0;
    }

    /// A ping or a pong, which may come between the fragments of an unfinished frame.
    pub fn note_control_frame(&self, bytes: usize) {
        let mut usage = self.usage.lock();
        usage.unfinished_bytes = usage.unfinished_bytes.saturating_sub(bytes + CONTROL_HEADER_BYTES);
    }

    /// The node is our neighbour in some partition. The socket keeps this rank until it closes.
    pub fn note_neighbor(&self) {
        let mut usage = self.usage.lock();
        if !std::mem::replace(&mut usage.is_neighbor, true) && usage.allowance.is_some() {
            self.charge(&mut usage, Duration::ZERO);
        }
    }

    /// Its sender ranks as a neighbour, since a stock node sends messages before it answers our request to become one.
    pub fn note_stream_message(&self, bytes: usize) {
        self.note_neighbor();
        if bytes > LARGE_FRAME_BYTES {
            self.charge(&mut self.usage.lock(), DELIVERY_CREDIT);
        }
    }

    pub fn note_written(&self, bytes: usize) {
        if bytes > LARGE_FRAME_BYTES {
            let mut usage = self.usage.lock();
            usage.largest_written = usage.largest_written.max(bytes.next_multiple_of(LARGE_FRAME_BYTES));
            self.charge(&mut usage, Duration::ZERO);
        }
    }

    fn note_read(&self, bytes: usize) {
        let mut usage = self.usage.lock();
        usage.unfinished_bytes += bytes;
        if usage.unfinished_bytes > usage.largest_read.max(LARGE_FRAME_BYTES) {
            usage.largest_read = usage.unfinished_bytes.next_multiple_of(LARGE_FRAME_BYTES);
            self.charge(&mut usage, Duration::ZERO);
        }
    }

    fn charge(&self, usage: &mut Usage, credit: Duration) {
        // The read buffer doubles when a frame does not fit.
        let bytes = 2 * usage.largest_read + usage.largest_written;
        let until = Instant::now() + credit + if usage.is_neighbor { NEIGHBOR_CREDIT } else { Duration::ZERO };
        let (allowance, wanted_until) = usage.allowance.get_or_insert_with(|| {
            let evicted = self.evicted.clone();
            let close = move || {
                metrics::counter!("pombal_connections_evicted_total", "kind" => "overlay").increment(1);
                evicted.cancel();
            };
            (self.budget.admit(0, until, close), until)
        });
        *wanted_until = until.max(*wanted_until);
        allowance.update(bytes, *wanted_until);
    }
}

/// The stream under a WebSocket. It tells the socket's account how much is read.
pub struct Metered<S> {
    pub stream: S,
    pub buffers: Buffers,
}

impl<S: AsyncRead + Unpin> AsyncRead for Metered<S> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(cx, buffer))?;
        self.buffers.note_read(buffer.filled().len() - before);
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Metered<S> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    #[test]
    fn large_frames_count_whether_unfinished_finished_or_sent_and_a_publisher_goes_last() {
        let budget = ConnectionBudget::new(usize::MAX, 5 * MIB);
        let sockets = [(); 6].map(|()| Buffers::new(budget.clone()));
        let [publisher, idle, unfinished, finished, listener, newcomer] = &sockets;
        let evicted = || sockets.each_ref().map(|socket| u8::from(socket.evicted.is_cancelled()));

        publisher.note_read(MIB / 4);
        publisher.note_frame();
        publisher.note_stream_message(MIB / 4);
        for _ in 0..1_000_000 {
            idle.note_read(CONTROL_HEADER_BYTES);
            idle.note_control_frame(0);
        }
        unfinished.note_read(MIB);
        finished.note_read(MIB);
        finished.note_frame();
        assert_eq!(evicted(), [0; 6]);
        listener.note_written(MIB);
        assert_eq!(evicted(), [0, 0, 1, 0, 0, 0]);
        newcomer.note_read(MIB);
        assert_eq!(evicted(), [0, 0, 1, 1, 0, 0]);
    }

    #[test]
    fn strangers_go_before_neighbours_and_neighbours_before_a_publisher() {
        let budget = ConnectionBudget::new(usize::MAX, 8 * MIB);
        let sockets = [(); 4].map(|()| Buffers::new(budget.clone()));
        let [publisher, sending, listening, late] = &sockets;
        let evicted = || sockets.each_ref().map(|socket| u8::from(socket.evicted.is_cancelled()));
        let crowd = |kind: fn(&Buffers)| {
            let crowd = [(); 20].map(|()| Buffers::new(budget.clone()));
            for socket in &crowd {
                kind(socket);
                socket.note_read(MIB);
            }
            assert!(crowd[0].evicted.is_cancelled());
        };

        publisher.note_read(MIB / 4);
        publisher.note_frame();
        publisher.note_stream_message(MIB / 4);
        sending.note_neighbor();
        sending.note_read(MIB / 8);
        listening.note_neighbor();
        listening.note_written(MIB / 4);
        late.note_written(MIB / 4);
        late.note_neighbor();
        crowd(|_| {});
        assert_eq!(evicted(), [0; 4]);
        crowd(Buffers::note_neighbor);
        assert_eq!(evicted(), [0, 1, 1, 1]);
    }
}
