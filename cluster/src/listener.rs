//! Accepts TCP connections within a [`ConnectionBudget`]. Each of a member's ports uses this, so that no crowd of
//! callers can take the file descriptors or the memory that the store needs.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use pombal_proto::connection_budget::{Allowance, ConnectionBudget};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::{TcpListener, TcpStream},
    sync::{OwnedSemaphorePermit, Semaphore},
};
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};

/// What a connection with TLS and HTTP costs before it has sent anything large.
pub const CONNECTION_BYTES: usize = 32 << 10;
/// Connections that have been told to make way, and whose descriptors are still open.
const CLOSING_MAX: usize = 16;
/// Accepting fails when the machine is out of descriptors or memory, which trying again at once would not cure.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(500);

pub struct Listener {
    listener: TcpListener,
    /// Names the port in metrics.
    name: &'static str,
    budget: ConnectionBudget,
    descriptors: Arc<Semaphore>,
}

/// Reading and writing fail once it has to make way.
pub struct Connection {
    stream: TcpStream,
    eviction: CancellationToken,
    evicted: Pin<Box<WaitForCancellationFutureOwned>>,
    admission: Admission,
}

/// A connection's part of its listener's budget, for whoever knows how useful the connection is.
#[derive(Clone, Default)]
pub struct Admission(Arc<Mutex<Option<(Allowance, OwnedSemaphorePermit)>>>);

impl Listener {
    pub fn new(listener: TcpListener, name: &'static str, count_max: usize, bytes_max: usize) -> Listener {
        let descriptors = Arc::new(Semaphore::new(count_max + CLOSING_MAX));
        Listener { listener, name, budget: ConnectionBudget::new(count_max, bytes_max), descriptors }
    }

    pub fn socket(&self) -> &TcpListener {
        &self.listener
    }

    pub async fn accept(&self) -> Connection {
        let descriptor = self.descriptors.clone().acquire_owned().await.expect("nothing closes the semaphore");
        let stream = loop {
            match self.listener.accept().await {
                Ok((stream, _)) => break stream,
                Err(cause) => {
                    tracing::warn!("cannot accept a connection: {cause}");
                    tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
                }
            }
        };
        let _ = stream.set_nodelay(true);
        let eviction = CancellationToken::new();
        let evicted = Box::pin(eviction.clone().cancelled_owned());
        let (name, evicting) = (self.name, eviction.clone());
        let allowance = self.budget.admit(CONNECTION_BYTES, Instant::now(), move || {
            metrics::counter!("pombal_connections_evicted_total", "kind" => name).increment(1);
            evicting.cancel();
        });
        Connection { stream, eviction, evicted, admission: Admission(Arc::new(Some((allowance, descriptor)).into())) }
    }
}

impl Admission {
    /// `bytes` is what the connection holds beyond the usual. For `wanted_for`, it outranks newcomers.
    pub fn update(&self, bytes: usize, wanted_for: Duration) {
        if let Some((allowance, _)) = &*self.0.lock() {
            allowance.update(CONNECTION_BYTES + bytes, Instant::now() + wanted_for);
        }
    }

    /// Takes the connection out of the budget, because it is trusted or another budget covers it from now on.
    pub fn release(&self) {
        self.0.lock().take();
    }
}

impl Connection {
    pub fn admission(&self) -> &Admission {
        &self.admission
    }

    /// Cancelled when the connection has to make way.
    pub fn eviction(&self) -> &CancellationToken {
        &self.eviction
    }

    pub fn socket(&self) -> &TcpStream {
        &self.stream
    }

    /// Also has the task woken when the connection is evicted.
    fn open_stream(&mut self, cx: &mut Context<'_>) -> io::Result<Pin<&mut TcpStream>> {
        match self.evicted.as_mut().poll(cx) {
            Poll::Ready(()) => Err(io::ErrorKind::ConnectionAborted.into()),
            Poll::Pending => Ok(Pin::new(&mut self.stream)),
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.admission.release();
    }
}

impl AsyncRead for Connection {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        self.open_stream(cx)?.poll_read(cx, buffer)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.open_stream(cx)?.poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.open_stream(cx)?.poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
