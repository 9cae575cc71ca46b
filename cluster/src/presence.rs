//! Which other members answer, and what members tell each other outside the log.

use bytes::Bytes;
use parking_lot::Mutex;
use pombal_proto::archive::MemberSettings;
use tokio::sync::watch;

use crate::id::Id;

/// Another member, which has answered in the last 3 s.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LivePeer {
    pub id: Id,
    /// What it last passed to [`crate::Cluster::set_note`].
    pub note: Bytes,
}

/// The parts of a live peer's last answer that change too often to wake anyone.
#[derive(Clone, Debug)]
pub struct PeerReport {
    pub id: Id,
    /// Its machine's clock in milliseconds since the epoch, and when, by our monotonic clock, it showed that.
    pub clock: Option<(u64, std::time::Instant)>,
    /// What it last passed to [`crate::Cluster::set_observations`].
    pub observations: Bytes,
    /// `None` from a release that does not declare them.
    pub settings: Option<MemberSettings>,
    pub disk_pressure: u32,
}

/// What this member tells the others.
#[derive(Clone, Default)]
pub struct OwnReport {
    pub note: Bytes,
    pub observations: Bytes,
    pub disk_pressure: u32,
}

#[derive(Default)]
pub struct Presence {
    own: Mutex<OwnReport>,
    /// `None` until the others have been asked once.
    live_peers: watch::Sender<Option<Vec<LivePeer>>>,
    reports: Mutex<Vec<PeerReport>>,
}

impl Presence {
    pub fn own(&self) -> OwnReport {
        self.own.lock().clone()
    }

    pub fn update_own(&self, change: impl FnOnce(&mut OwnReport)) {
        change(&mut self.own.lock());
    }

    pub fn live_peers(&self) -> watch::Receiver<Option<Vec<LivePeer>>> {
        self.live_peers.subscribe()
    }

    pub fn is_live(&self, id: u64) -> bool {
        self.live_peers.borrow().iter().flatten().any(|peer| peer.id.0 == id)
    }

    pub fn reports(&self) -> Vec<PeerReport> {
        self.reports.lock().clone()
    }

    /// The highest among this member and those that answer.
    pub fn disk_pressure(&self) -> u32 {
        let own = self.own.lock().disk_pressure;
        self.reports.lock().iter().map(|report| report.disk_pressure).fold(own, u32::max)
    }

    pub fn set_heard(&self, live: Vec<LivePeer>, reports: Vec<PeerReport>) {
        *self.reports.lock() = reports;
        self.live_peers.send_if_modified(|known| known.replace(live) != *known);
    }
}
