//! The public API, and the tasks that drive the state machine.
//!
//! One task runs all timers, and each socket has a task of its own. A task locks the state machine, gives it one input,
//! and starts the dials that it asks for. The lock is never held across an `await`.
//!
//! Nothing is decided here. The one rule of this module is backpressure: a socket that has delivered a message to a
//! full inbox is not read until the inbox has room.

use std::{
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use bytes::Bytes;
use parking_lot::Mutex;
use pombal_proto::{
    StreamPart,
    connection_budget::ConnectionBudget,
    memory::{Memory, Share},
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream},
    runtime,
    sync::Notify,
    time::{sleep, sleep_until, timeout},
};
use tokio_tungstenite::{
    WebSocketStream, accept_hdr_async_with_config,
    tungstenite::{
        handshake::server::{Request, Response},
        protocol::Role,
    },
};
use tokio_util::{
    sync::{CancellationToken, DropGuard},
    task::TaskTracker,
};
use tracing::{debug, warn};

use crate::{
    address::{Endpoint, EntryPoint, NodeId},
    inbox::{self, Inbox, InboxSender},
    limits::{CONNECT_TIMEOUT, SHUTDOWN_TIMEOUT},
    net::{
        address_rule::AddressRule,
        buffers::{Buffers, Metered},
        dial::Dialler,
        socket::{self, FrameKind},
    },
    peer::{Dial, Identity, Now, Peer, Priority, PublishError, SocketId, Status},
};

#[derive(Clone, Debug)]
pub struct Config {
    /// Use a new random id at each start. A node that still holds a dead socket to an id may refuse that id.
    pub node_id: NodeId,
    /// Our public address. It must reach this peer alone. Without one, the peer links only to nodes that it can dial.
    pub endpoint: Option<Endpoint>,
    /// May include ourselves, so that all the peers of a network can share one list.
    pub entry_points: Vec<EntryPoint>,
    /// Whether to fetch and store entries for nodes that use us as their entry point. This is for running a private
    /// network.
    pub serve_as_entry_point: bool,
    /// For dialling `wss`. It must offer no ALPN protocol but HTTP/1.1.
    pub tls: Arc<rustls::ClientConfig>,
    pub memory: Memory,
    /// How many file descriptors the peer may use. `memory` may allow fewer sockets.
    pub sockets_max: usize,
}

/// A running peer. Dropping the last clone stops it without notifying other nodes, as a crash would.
#[derive(Clone)]
pub struct Overlay {
    shared: Arc<Shared>,
    _stop_on_drop: Arc<DropGuard>,
}

struct Shared {
    peer: Mutex<Peer>,
    endpoint: Option<Endpoint>,
    inbox: InboxSender,
    dialler: Dialler,
    buffer_budget: ConnectionBudget,
    /// Tells the timer task of a deadline earlier than the one it sleeps for.
    earlier_deadline: Notify,
    runtime: runtime::Handle,
    sockets: TaskTracker,
    background: TaskTracker,
    stop: CancellationToken,
}

impl Overlay {
    /// Starts connecting to the entry points, and keeps trying for as long as they are down. Opens no listener.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime.
    pub fn start(config: Config) -> (Overlay, Inbox) {
        let Config { node_id, endpoint, entry_points, serve_as_entry_point, tls, memory, sockets_max } = config;
        if !serve_as_entry_point && entry_points.iter().all(|entry_point| entry_point.node_id == node_id) {
            warn!("the overlay has no entry point, so no publisher will find this node");
        }
        let identity = Identity { node_id, endpoint: endpoint.clone(), entry_points, serve_as_entry_point };
        let (sender, inbox) = inbox::channel(memory.of(Share::Inbox));
        let mut peer = Peer::new(identity, memory, rand::random(), now());
        peer.limit_sockets(sockets_max);
        let shared = Arc::new(Shared {
            peer: Mutex::new(peer),
            buffer_budget: ConnectionBudget::new(usize::MAX, memory.of(Share::Frames)),
            endpoint: endpoint.clone(),
            inbox: sender,
            dialler: Dialler::new(tls),
            earlier_deadline: Notify::new(),
            runtime: runtime::Handle::current(),
            sockets: TaskTracker::new(),
            background: TaskTracker::new(),
            stop: CancellationToken::new(),
        });
        shared.background.spawn(shared.clone().run(endpoint.filter(|_| serve_as_entry_point)));
        (Overlay { _stop_on_drop: Arc::new(shared.stop.clone().drop_guard()), shared }, inbox)
    }

    /// Serves one inbound connection until it ends. The HTTP server has already answered 101; `query` is the URL's
    /// query string.
    pub async fn accept<S: AsyncRead + AsyncWrite + Unpin + Send + 'static>(&self, upgraded: S, query: Option<&str>) {
        let stream = Metered { stream: upgraded, buffers: self.shared.new_buffers() };
        let socket = WebSocketStream::from_raw_socket(stream, Role::Server, Some(socket::config())).await;
        let serving = self.shared.stop.run_until_cancelled(self.shared.serve(socket, query));
        self.shared.sockets.track_future(serving).await;
    }

    /// Accepts plain WebSockets until shutdown, for tests and tools that have no HTTP server.
    pub async fn listen(&self, listener: TcpListener) {
        while let Some(accepted) = self.shared.stop.run_until_cancelled(listener.accept()).await {
            match accepted {
                Ok((stream, _)) => self.shared.spawn_socket(self.shared.clone().upgrade(stream)),
                // Usually a lack of file descriptors, which trying again at once would not cure.
                Err(error) => {
                    warn!(%error, "cannot accept an overlay connection");
                    sleep(Duration::from_millis(100)).await;
                }
            }
        }
    }

    /// Does nothing if the partition is joined already.
    pub fn join(&self, part: StreamPart) {
        self.shared.with_peer(|peer| peer.join(part));
    }

    /// Like [`Overlay::join`], but the partition waits behind all other work. Such joins run in the order of the calls.
    /// Use it to join many partitions at once.
    pub fn join_low_priority(&self, part: StreamPart) {
        self.shared.with_peer(|peer| peer.join_with_priority(part, Priority::Low));
    }

    /// Does nothing if the partition is not joined.
    pub fn leave(&self, part: &StreamPart) {
        self.shared.with_peer(|peer| peer.leave(part));
    }

    /// Resolves when the partition has been announced and its listed members have been contacted at least once, or when
    /// it is no longer joined. It does not resolve while no other node answers, so callers add their own timeout.
    pub async fn joined(&self, part: &StreamPart) {
        let pending_join = self.shared.peer.lock().watch_join(part);
        if let Some(mut pending_join) = pending_join {
            self.shared.stop.run_until_cancelled(pending_join.changed()).await;
        }
    }

    /// Floods an encoded `StreamMessage`. It is not echoed to our own inbox.
    ///
    /// Success does not mean that any node has the message. If there are no neighbours, it is kept for ten seconds in
    /// case some arrive.
    pub fn publish(&self, part: &StreamPart, message: Bytes) -> Result<(), PublishError> {
        self.shared.with_peer(|peer| peer.publish(part, message))
    }

    /// Like [`Overlay::publish`], but the message also goes to every new neighbour in the next 30 seconds, however
    /// many neighbours already have it.
    pub fn publish_retained(&self, part: &StreamPart, message: Bytes) -> Result<(), PublishError> {
        self.shared.with_peer(|peer| peer.publish_retained(part, message))
    }

    /// Sets the ids and addresses of the other servers in our cluster. They become our neighbours only in partitions that
    /// also have a node from outside the cluster. We dial them if we have no other way into the network.
    pub fn set_cluster_peers(&self, cluster_peers: impl Iterator<Item = (NodeId, Option<Endpoint>)>) {
        self.shared.peer.lock().set_cluster_peers(cluster_peers.collect());
    }

    /// Servers that share a secret spare each other the relaying of large messages. Set it before joining any partition.
    pub fn set_cluster_secret(&self, secret: &[u8]) {
        self.shared.peer.lock().set_cluster_secret(secret);
    }

    /// A few nodes that we have dialled, to be given to [`Overlay::add_known_nodes`] after a restart.
    pub fn known_nodes(&self) -> Vec<EntryPoint> {
        self.shared.peer.lock().known_nodes()
    }

    /// They are dialled only while no entry point answers.
    pub fn add_known_nodes(&self, nodes: Vec<EntryPoint>) {
        self.shared.peer.lock().add_known_nodes(nodes);
    }

    /// Which addresses this peer dials when a stranger names them.
    pub fn address_rule(&self) -> AddressRule {
        self.shared.dialler.rule.clone()
    }

    pub fn endpoint(&self) -> Option<&Endpoint> {
        self.shared.endpoint.as_ref()
    }

    pub fn neighbor_count(&self, part: &StreamPart) -> usize {
        self.shared.peer.lock().neighbor_count(part)
    }

    pub fn node_id(&self) -> NodeId {
        self.shared.peer.lock().id()
    }

    pub fn status(&self) -> Status {
        self.shared.with_peer(|peer| peer.status())
    }

    /// Tells neighbours and connected nodes that we are leaving, and ends every task. Takes about a second at most.
    pub async fn shutdown(&self) {
        let shared = &self.shared;
        shared.with_peer(Peer::shut_down);
        shared.sockets.close();
        shared.background.close();
        let _ = timeout(SHUTDOWN_TIMEOUT, shared.sockets.wait()).await;
        shared.stop.cancel();
        shared.background.wait().await;
        // Bounded, since the futures of `accept` end only when their owners poll them.
        let _ = timeout(SHUTDOWN_TIMEOUT / 4, shared.sockets.wait()).await;
    }
}

fn now() -> Now {
    Now { instant: Instant::now(), wall: SystemTime::now() }
}

impl Shared {
    /// Gives the state machine an input, and carries out what it then asks for.
    fn with_peer<T>(self: &Arc<Self>, input: impl FnOnce(&mut Peer) -> T) -> T {
        let mut peer = self.peer.lock();
        let deadline = peer.next_deadline();
        peer.set_time(now());
        let result = input(&mut peer);
        if peer.next_deadline().is_some_and(|next| deadline.is_none_or(|deadline| next < deadline)) {
            self.earlier_deadline.notify_one();
        }
        let dials = peer.take_dials();
        drop(peer);
        for dial in dials {
            self.spawn_socket(self.clone().dial(dial));
        }
        result
    }

    fn new_buffers(&self) -> Buffers {
        Buffers::new(self.buffer_budget.clone())
    }

    fn spawn_socket(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.sockets.spawn_on(self.stop.clone().run_until_cancelled_owned(task), &self.runtime);
    }

    async fn run(self: Arc<Self>, own_entry_point: Option<Endpoint>) {
        let allowing = async {
            if let Some(endpoint) = &own_entry_point
                && let Err(error) = self.dialler.allow_scope_of(endpoint).await
            {
                warn!(%endpoint, %error, "cannot resolve our own address");
            }
        };
        self.stop.run_until_cancelled(futures::future::join(allowing, self.run_timers())).await;
        self.inbox.close();
    }

    async fn run_timers(self: &Arc<Self>) {
        loop {
            let deadline = self.with_peer(|peer| {
                peer.handle_timers();
                peer.next_deadline()
            });
            tokio::task::yield_now().await;
            match deadline {
                Some(deadline) => tokio::select! {
                    () = sleep_until(deadline.into()) => {}
                    () = self.earlier_deadline.notified() => {}
                },
                None => self.earlier_deadline.notified().await,
            }
        }
    }

    async fn dial(self: Arc<Self>, Dial { socket, outbox, endpoint, is_entry_point }: Dial) {
        let attached = SocketGuard { shared: self.clone(), socket };
        let dialled = tokio::select! {
            dialled = self.dialler.dial(&endpoint, is_entry_point, self.new_buffers()) => dialled,
            () = outbox.closed() => return,
        };
        match dialled {
            Ok(websocket) => socket::run(websocket, &outbox, attached).await,
            Err(error) => {
                metrics::counter!("pombal_overlay_dials_failed_total").increment(1);
                debug!(?endpoint, ?error, "cannot dial a peer");
                self.with_peer(|peer| peer.handle_dial_error(socket, &error.to_string()));
            }
        }
    }

    async fn upgrade(self: Arc<Self>, stream: TcpStream) {
        let _ = stream.set_nodelay(true);
        let mut query = None;
        #[allow(clippy::result_large_err, reason = "the library fixes the callback's type")]
        let note_query = |request: &Request, response: Response| {
            query = request.uri().query().map(str::to_owned);
            Ok(response)
        };
        let stream = Metered { stream, buffers: self.new_buffers() };
        let upgrading = accept_hdr_async_with_config(stream, note_query, Some(socket::config()));
        if let Ok(Ok(socket)) = timeout(CONNECT_TIMEOUT, upgrading).await {
            self.serve(socket, query.as_deref()).await;
        }
    }

    async fn serve<S>(self: &Arc<Self>, websocket: WebSocketStream<Metered<S>>, query: Option<&str>)
    where
        S: AsyncRead + AsyncWrite + Unpin,
    {
        let action = query.and_then(|query| query.split('&').find_map(|pair| pair.strip_prefix("action=")));
        if let Some((socket, outbox)) = self.with_peer(|peer| peer.handle_inbound(action)) {
            socket::run(websocket, &outbox, SocketGuard { shared: self.clone(), socket }).await;
        }
    }
}

/// Passes one socket's frames to the state machine. On drop it reports the socket as closed, however the task ended.
struct SocketGuard {
    shared: Arc<Shared>,
    socket: SocketId,
}

impl socket::Receiver for SocketGuard {
    async fn receive(&mut self, frame: Bytes) -> FrameKind {
        let SocketGuard { shared, socket } = self;
        let kind = shared.with_peer(|peer| match peer.handle_frame(*socket, frame) {
            Some(new) => {
                // Under the lock, so that the inbox has the same order as the duplicate check.
                shared.inbox.push(new);
                FrameKind::NewMessage
            }
            None if peer.is_neighbor(*socket) => FrameKind::FromNeighbor,
            None => FrameKind::FromStranger,
        });
        if matches!(kind, FrameKind::NewMessage) && shared.inbox.is_full() {
            metrics::counter!("pombal_overlay_inbox_waits_total").increment(1);
            shared.with_peer(|peer| peer.set_paused(*socket, true));
            shared.inbox.wait_for_room().await;
            shared.with_peer(|peer| peer.set_paused(*socket, false));
        }
        kind
    }
}

impl Drop for SocketGuard {
    fn drop(&mut self) {
        self.shared.with_peer(|peer| peer.handle_closed(self.socket));
    }
}
