//! The client's overlay peer. It has no server, so its neighbours are providers and other nodes that it can dial.

use std::{
    collections::{HashMap, VecDeque},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use bytes::Bytes;
use parking_lot::Mutex;
use pombal_overlay::{Config, EntryPoint, Inbox, NodeId, Overlay, PublishError, Received};
use pombal_proto::{StreamPart, memory::Memory};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, mpsc},
    time::sleep,
};

const SOCKETS_MAX: usize = 256;
/// Partitions stay joined after a message, so that the next needs no search.
const RECENT_MAX: usize = 32;
const POLL: Duration = Duration::from_millis(5);
const FIRST_SEARCH_PAUSE: Duration = Duration::from_millis(500);
const SEARCH_PAUSE_MAX: Duration = Duration::from_secs(8);
/// What waits for one subscriber. More is dropped, since waiting for it would stall the whole peer.
const QUEUE_BYTES_MAX: usize = 8 << 20;
/// A small message counts as this much, which bounds the work that is waiting too.
const MESSAGE_BYTES_MIN: usize = 8 << 10;

pub struct Peer {
    shared: Arc<Shared>,
    listeners: Arc<Mutex<Vec<Listener>>>,
    recent: Mutex<VecDeque<Joined>>,
}

struct Shared {
    overlay: Overlay,
    /// How many [`Joined`] there are of each partition.
    users: Mutex<HashMap<StreamPart, usize>>,
}

/// The partition is left when the last of these is dropped.
pub struct Joined {
    shared: Arc<Shared>,
    part: StreamPart,
}

struct Listener {
    parts: Vec<StreamPart>,
    queue: mpsc::UnboundedSender<(Received, OwnedSemaphorePermit)>,
    room: Arc<Semaphore>,
    dropped: Arc<AtomicU64>,
}

pub struct Subscription {
    pub joined: Vec<Joined>,
    queue: mpsc::UnboundedReceiver<(Received, OwnedSemaphorePermit)>,
    dropped: Arc<AtomicU64>,
}

pub enum Heard {
    Message(Received),
    /// This many found no room.
    Dropped(u64),
}

impl Peer {
    pub fn start(entry_points: Vec<EntryPoint>, tls: rustls::ClientConfig) -> Peer {
        let (overlay, inbox) = Overlay::start(Config {
            node_id: NodeId::random(),
            endpoint: None,
            entry_points,
            serve_as_entry_point: false,
            tls: Arc::new(tls),
            memory: Memory::MIN,
            sockets_max: SOCKETS_MAX,
        });
        let listeners = Arc::<Mutex<_>>::default();
        tokio::spawn(hand_out(inbox, listeners.clone()));
        Peer { shared: Arc::new(Shared { overlay, users: Mutex::default() }), listeners, recent: Mutex::default() }
    }

    fn join(&self, part: &StreamPart) -> Joined {
        let mut users = self.shared.users.lock();
        *users.entry(part.clone()).or_default() += 1;
        self.shared.overlay.join(part.clone());
        Joined { shared: self.shared.clone(), part: part.clone() }
    }

    pub fn join_to_publish(&self, part: &StreamPart) -> Joined {
        let (lasting, mut recent) = (self.join(part), self.recent.lock());
        recent.retain(|joined| joined.part != *part);
        recent.truncate(RECENT_MAX - 1);
        recent.push_front(lasting);
        self.join(part)
    }

    pub fn subscribe(&self, parts: Vec<StreamPart>) -> Subscription {
        let ((sender, queue), dropped) = (mpsc::unbounded_channel(), Arc::<AtomicU64>::default());
        let room = Arc::new(Semaphore::new(QUEUE_BYTES_MAX));
        self.listeners.lock().push(Listener { parts: parts.clone(), queue: sender, room, dropped: dropped.clone() });
        Subscription { joined: parts.iter().map(|part| self.join(part)).collect(), queue, dropped }
    }

    /// Sends what is queued first.
    pub async fn shut_down(&self) {
        self.shared.overlay.shutdown().await;
    }
}

async fn hand_out(mut inbox: Inbox, listeners: Arc<Mutex<Vec<Listener>>>) {
    while let Some(message) = inbox.recv().await {
        let mut listeners = listeners.lock();
        listeners.retain(|listener| !listener.queue.is_closed());
        for listener in listeners.iter().filter(|listener| listener.parts.contains(&message.part)) {
            match listener.room.clone().try_acquire_many_owned(message.bytes.len().max(MESSAGE_BYTES_MIN) as u32) {
                Ok(room) => _ = listener.queue.send((message.clone(), room)),
                Err(_) => _ = listener.dropped.fetch_add(1, Ordering::Relaxed),
            }
        }
    }
    listeners.lock().clear();
}

impl Joined {
    /// It never gives up. A provider that has just been assigned the stream is not listed at the first search.
    pub async fn find_neighbor(&self) {
        let overlay = &self.shared.overlay;
        let found = async {
            while overlay.neighbor_count(&self.part) == 0 {
                sleep(POLL).await;
            }
        };
        let searching = async {
            let mut pause = FIRST_SEARCH_PAUSE;
            loop {
                overlay.joined(&self.part).await;
                sleep(pause).await;
                self.search_again();
                pause = SEARCH_PAUSE_MAX.min(pause * 2);
            }
        };
        tokio::select! {
            biased;
            () = found => {}
            () = searching => {}
        }
    }

    pub fn search_again(&self) {
        self.shared.overlay.leave(&self.part);
        self.shared.overlay.join(self.part.clone());
    }

    /// To the neighbours of now, and of the next half minute. It waits while they have no room.
    pub async fn send(&self, message: &Bytes) -> Result<(), PublishError> {
        loop {
            match self.shared.overlay.publish_retained(&self.part, message.clone()) {
                Err(PublishError::Congested) => sleep(POLL).await,
                outcome => return outcome,
            }
        }
    }
}

impl Drop for Joined {
    fn drop(&mut self) {
        let mut users = self.shared.users.lock();
        match users.get_mut(&self.part) {
            Some(count @ 2..) => *count -= 1,
            _ => {
                users.remove(&self.part);
                self.shared.overlay.leave(&self.part);
            }
        }
    }
}

impl Subscription {
    /// `None` once the peer has shut down. Cancelling it loses nothing.
    pub async fn next(&mut self) -> Option<Heard> {
        match self.dropped.swap(0, Ordering::Relaxed) {
            0 => self.queue.recv().await.map(|(message, _)| Heard::Message(message)),
            count => Some(Heard::Dropped(count)),
        }
    }
}
