//! A client's TCP connection, which counts against the limit, notices silence, and can end with a reset.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    task::{Context, Poll},
    time::Duration,
};

use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
    sync::OwnedSemaphorePermit,
};

use super::limits::{CONNECTION_IDLE_MAX, HOARDING_MAX};

#[derive(Default)]
pub struct ConnectionState {
    has_written: AtomicBool,
    needs_reset: AtomicBool,
    pages_held: AtomicUsize,
    has_sent_page: AtomicBool,
}

/// Counts a page as held by a connection, until it is dropped.
pub struct Claim(Arc<ConnectionState>);

impl Drop for Claim {
    fn drop(&mut self) {
        self.0.pages_held.fetch_sub(1, Ordering::Relaxed);
        self.0.has_sent_page.store(true, Ordering::Relaxed);
    }
}

impl ConnectionState {
    pub fn claim(self: &Arc<Self>) -> Claim {
        self.pages_held.fetch_add(1, Ordering::Relaxed);
        Claim(self.clone())
    }

    /// Resolves when the connection should be cut: nothing has been sent for a long time, or it sits on pages while
    /// memory for them is scarce. Otherwise a few paused clients could starve all the others.
    pub async fn stalled(&self, is_scarce: impl Fn() -> bool) {
        let mut silence = Duration::ZERO;
        let mut was_holding = false;
        while silence < CONNECTION_IDLE_MAX {
            tokio::time::sleep(HOARDING_MAX).await;
            silence =
                if self.has_written.swap(false, Ordering::Relaxed) { Duration::ZERO } else { silence + HOARDING_MAX };
            if !self.has_sent_page.swap(false, Ordering::Relaxed) && was_holding && is_scarce() {
                return;
            }
            was_holding = self.pages_held.load(Ordering::Relaxed) > 0;
        }
    }

    /// In HTTP/1.0, which proxies still speak, a closed connection is a complete body. Only a reset says otherwise.
    pub fn reset_unless_completed(&self) {
        self.needs_reset.store(true, Ordering::Relaxed);
    }
}

pub struct Socket {
    stream: TcpStream,
    state: Arc<ConnectionState>,
    /// Here, so that it follows the connection into the overlay after an upgrade.
    _place: OwnedSemaphorePermit,
}

impl Socket {
    pub fn new(stream: TcpStream, place: OwnedSemaphorePermit) -> (Socket, Arc<ConnectionState>) {
        let _ = stream.set_nodelay(true);
        let state = Arc::<ConnectionState>::default();
        (Socket { stream, state: state.clone(), _place: place }, state)
    }
}

impl AsyncRead for Socket {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buffer)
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
            self.stream.set_zero_linger()?;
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
        let _ = self.stream.set_linger(None);
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        net::TcpListener,
        sync::Semaphore,
        time::timeout,
    };

    use super::*;

    #[tokio::test]
    async fn a_paused_reader_is_cut_only_when_memory_is_scarce() {
        let (paused, idle) = (Arc::<ConnectionState>::default(), ConnectionState::default());
        let _page = paused.claim();
        let is_cut = async |state: &ConnectionState, scarce| {
            timeout(HOARDING_MAX * 5 / 2, state.stalled(|| scarce)).await.is_ok()
        };
        assert_eq!(
            tokio::join!(is_cut(&paused, true), is_cut(&paused, false), is_cut(&idle, true)),
            (true, false, false)
        );
    }

    #[tokio::test]
    async fn an_unfinished_http_1_0_body_ends_in_a_reset() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        for is_finished in [true, false] {
            let mut client = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
            let place = Arc::new(Semaphore::new(1)).try_acquire_owned().unwrap();
            let (mut socket, state) = Socket::new(listener.accept().await.unwrap().0, place);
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
