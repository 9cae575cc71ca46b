//! A client's TCP connection, which counts against the limit, notices silence, and can end with a reset.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll},
};

use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
    sync::OwnedSemaphorePermit,
};

use super::limits::CONNECTION_IDLE_MAX;

#[derive(Default)]
pub struct Signals {
    has_written: AtomicBool,
    needs_reset: AtomicBool,
}

impl Signals {
    /// Resolves once nothing has been sent for a long time: the client asks for nothing, or has stopped reading.
    pub async fn idle(&self) {
        while {
            tokio::time::sleep(CONNECTION_IDLE_MAX).await;
            self.has_written.swap(false, Ordering::Relaxed)
        } {}
    }

    /// In HTTP/1.0, which proxies still speak, a closed connection is a complete body. Only a reset says otherwise.
    pub fn reset_unless_completed(&self) {
        self.needs_reset.store(true, Ordering::Relaxed);
    }
}

pub struct Socket {
    stream: TcpStream,
    signals: Arc<Signals>,
    /// Here, so that it follows the connection into the overlay after an upgrade.
    _place: OwnedSemaphorePermit,
}

impl Socket {
    pub fn new(stream: TcpStream, place: OwnedSemaphorePermit) -> (Socket, Arc<Signals>) {
        let _ = stream.set_nodelay(true);
        let signals = Arc::<Signals>::default();
        (Socket { stream, signals: signals.clone(), _place: place }, signals)
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        if self.signals.needs_reset.load(Ordering::Relaxed) {
            let _ = self.stream.set_zero_linger();
        }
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
        let written = Pin::new(&mut self.stream).poll_write_vectored(cx, slices);
        if written.is_ready() {
            self.signals.has_written.store(true, Ordering::Relaxed);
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
        self.signals.needs_reset.store(false, Ordering::Relaxed);
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
