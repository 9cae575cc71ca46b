//! A client's TCP connection, which tells its budget what it holds and does, notices silence, and can end with a reset.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll, ready},
    time::Duration,
};

use parking_lot::Mutex;
use pombal_cluster::listener::{Admission, Connection};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_util::sync::CancellationToken;

use super::limits::{
    BUSY_CONNECTION_WANTED_FOR, CONNECTION_BUFFER_BYTES_MAX, CONNECTION_IDLE_MAX, IDLE_CONNECTION_WANTED_FOR,
    PAGE_HOLD_MAX, REQUEST_OVERHEAD_BYTES,
};

#[derive(Default)]
pub struct ConnectionState {
    admission: Admission,
    eviction: CancellationToken,
    usage: Mutex<Usage>,
    has_written: AtomicBool,
    needs_reset: AtomicBool,
    has_sent_page: AtomicBool,
}

#[derive(Default)]
struct Usage {
    /// Bytes read since a request last began or ended, or a page was last sent.
    unfinished_bytes: usize,
    /// The most that `unfinished_bytes` has been. Buffers that have grown do not shrink.
    buffer_bytes: usize,
    /// What the requests that are being answered cost.
    request_bytes: usize,
    pages_held: usize,
    has_made_request: bool,
}

/// Counts a request as being answered, until it is dropped.
pub struct RequestUnderWay {
    connection: Arc<ConnectionState>,
    bytes: usize,
}

impl Drop for RequestUnderWay {
    fn drop(&mut self) {
        self.connection.note_progress(|usage| usage.request_bytes -= self.bytes);
    }
}

/// Counts a page as held by a connection, until it is dropped.
pub struct Claim(Arc<ConnectionState>);

impl Drop for Claim {
    fn drop(&mut self) {
        self.0.note_progress(|usage| usage.pages_held -= 1);
        self.0.has_sent_page.store(true, Ordering::Relaxed);
    }
}

impl ConnectionState {
    pub fn begin_request(self: &Arc<Self>, head_bytes: usize) -> RequestUnderWay {
        let bytes = head_bytes + REQUEST_OVERHEAD_BYTES;
        self.note_progress(|usage| {
            usage.request_bytes += bytes;
            usage.has_made_request = true;
        });
        RequestUnderWay { connection: self.clone(), bytes }
    }

    pub fn claim(self: &Arc<Self>) -> Claim {
        self.note_progress(|usage| usage.pages_held += 1);
        Claim(self.clone())
    }

    /// For a WebSocket, which the overlay's own limits cover.
    pub fn leave_budget(&self) {
        self.admission.release();
    }

    fn note_progress(&self, change: impl FnOnce(&mut Usage)) {
        let mut usage = self.usage.lock();
        change(&mut usage);
        usage.unfinished_bytes = 0;
        self.report(&usage);
    }

    fn note_read(&self, bytes: usize) {
        let mut usage = self.usage.lock();
        usage.unfinished_bytes = (usage.unfinished_bytes + bytes).min(CONNECTION_BUFFER_BYTES_MAX);
        if usage.unfinished_bytes > usage.buffer_bytes {
            // As the buffers grow. It also keeps a client that sends a byte at a time from looking new for ever.
            usage.buffer_bytes = usage.unfinished_bytes.next_power_of_two();
            self.report(&usage);
        }
    }

    fn report(&self, usage: &Usage) {
        let wanted_for = if usage.request_bytes > 0 || usage.pages_held > 0 {
            BUSY_CONNECTION_WANTED_FOR
        } else if usage.has_made_request {
            IDLE_CONNECTION_WANTED_FOR
        } else {
            Duration::ZERO
        };
        self.admission.update(usage.buffer_bytes + usage.request_bytes, wanted_for);
    }

    /// Resolves when the connection has stalled, or has to make way. hyper alone would notice the latter only when it
    /// next uses the socket.
    pub async fn must_be_cut(&self, is_scarce: impl Fn() -> bool) {
        self.eviction.run_until_cancelled(self.stalled(is_scarce)).await;
    }

    /// Resolves when nothing has been sent for a long time, or the connection sits on pages while memory for them is
    /// scarce. Otherwise a few paused clients could starve all the others.
    async fn stalled(&self, is_scarce: impl Fn() -> bool) {
        let mut silence = Duration::ZERO;
        let mut was_holding = false;
        while silence < CONNECTION_IDLE_MAX {
            tokio::time::sleep(PAGE_HOLD_MAX).await;
            silence =
                if self.has_written.swap(false, Ordering::Relaxed) { Duration::ZERO } else { silence + PAGE_HOLD_MAX };
            if !self.has_sent_page.swap(false, Ordering::Relaxed) && was_holding && is_scarce() {
                return;
            }
            was_holding = self.usage.lock().pages_held > 0;
        }
    }

    /// In HTTP/1.0, which proxies still speak, a closed connection is a complete body. Only a reset says otherwise.
    pub fn reset_unless_completed(&self) {
        self.needs_reset.store(true, Ordering::Relaxed);
    }
}

pub struct Socket {
    stream: Connection,
    state: Arc<ConnectionState>,
}

impl Socket {
    pub fn new(stream: Connection) -> (Socket, Arc<ConnectionState>) {
        let (admission, eviction) = (stream.admission().clone(), stream.eviction().clone());
        let state = Arc::new(ConnectionState { admission, eviction, ..Default::default() });
        (Socket { stream, state: state.clone() }, state)
    }
}

impl AsyncRead for Socket {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(cx, buffer))?;
        self.state.note_read(buffer.filled().len() - before);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        // Set before the first byte, so that it also holds if this process is killed.
        if self.state.needs_reset.swap(false, Ordering::Relaxed) {
            self.stream.socket().set_zero_linger()?;
        }
        let written = Pin::new(&mut self.stream).poll_write_vectored(cx, slices);
        if written.is_ready() {
            self.state.has_written.store(true, Ordering::Relaxed);
        }
        written
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    /// hyper shuts a connection down only after a complete response. After a failed one it just drops it.
    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        #[expect(deprecated, reason = "only a linger above zero blocks")]
        let _ = self.stream.socket().set_linger(None);
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use pombal_cluster::listener::{CONNECTION_BYTES, Listener};
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        net::{TcpListener, TcpStream},
        time::timeout,
    };

    use super::*;

    #[tokio::test]
    async fn a_paused_reader_is_cut_only_when_memory_is_scarce() {
        let (paused, idle) = (Arc::<ConnectionState>::default(), ConnectionState::default());
        let _page = paused.claim();
        let is_cut = async |state: &ConnectionState, scarce| {
            timeout(PAGE_HOLD_MAX * 5 / 2, state.stalled(|| scarce)).await.is_ok()
        };
        assert_eq!(
            tokio::join!(is_cut(&paused, true), is_cut(&paused, false), is_cut(&idle, true)),
            (true, false, false)
        );
    }

    async fn listen(count_max: usize, bytes_max: usize) -> Listener {
        Listener::new(TcpListener::bind("127.0.0.1:0").await.unwrap(), "api", count_max, bytes_max)
    }

    async fn connect(listener: &Listener) -> (TcpStream, Socket, Arc<ConnectionState>) {
        let client = TcpStream::connect(listener.socket().local_addr().unwrap()).await.unwrap();
        let (socket, state) = Socket::new(listener.accept().await);
        (client, socket, state)
    }

    #[tokio::test]
    async fn silent_connections_make_way_first_and_then_idle_ones() {
        let listener = listen(100, 5 * CONNECTION_BYTES).await;
        let mut connections = Vec::new();
        for _ in 0..4 {
            connections.push(connect(&listener).await);
        }
        let (busy, idle) = (connections[0].2.clone(), connections[1].2.clone());
        let _under_way = busy.begin_request(100);
        drop(idle.begin_request(100));
        connections.push(connect(&listener).await);
        let mut which_are_open = async || {
            let mut open = Vec::new();
            for (_, socket, _) in &mut connections {
                open.push(socket.write_all(b".").await.is_ok());
            }
            open
        };
        assert_eq!(which_are_open().await, [true, true, false, true, true]);
        busy.note_read(CONNECTION_BYTES);
        assert_eq!(which_are_open().await, [true, false, false, true, true]);
        timeout(PAGE_HOLD_MAX, idle.must_be_cut(|| false)).await.unwrap();
    }

    #[test]
    fn bytes_that_are_read_and_thrown_away_are_not_counted_as_held() {
        let state = ConnectionState::default();
        state.note_read(100 << 20);
        assert_eq!(state.usage.lock().buffer_bytes, CONNECTION_BUFFER_BYTES_MAX);
    }

    #[tokio::test]
    async fn an_unfinished_http_1_0_body_ends_in_a_reset() {
        let listener = listen(1, usize::MAX).await;
        for is_finished in [true, false] {
            let (mut client, mut socket, state) = connect(&listener).await;
            state.reset_unless_completed();
            socket.write_all(b"body").await.unwrap();
            if is_finished {
                socket.shutdown().await.unwrap();
            }
            drop(socket);
            assert_eq!(client.read_to_end(&mut Vec::new()).await.is_ok(), is_finished);
        }
    }
}
