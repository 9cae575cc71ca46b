//! Commands that a new leader has overwritten in this member's log.
//!
//! In plain Raft such entries were never committed. But if an old data folder has been put back elsewhere, this member may
//! be the last holder of one that was, and not know it. Rows and erasures do no harm if they come twice or late, so they
//! are proposed again either way.

use std::collections::VecDeque;

use pombal_proto::archive::command::Kind;
use tokio::sync::watch;

/// A member learns of a commit with the next message, so the entries in doubt are the first and are few.
const BYTES_MAX: usize = 8 << 20;

#[derive(Default)]
pub struct Overwritten(watch::Sender<VecDeque<Kind>>);

impl Overwritten {
    /// Returns whether there is room for more.
    pub fn keep<'a>(&self, commands: impl Iterator<Item = &'a Kind>) -> bool {
        let wanted = commands.filter(|command| matches!(command, Kind::Append(_) | Kind::Purge(_) | Kind::Erase(_)));
        let has_room = || self.0.borrow().iter().map(Kind::encoded_len).sum::<usize>() < BYTES_MAX;
        if has_room() {
            self.0.send_modify(|waiting| waiting.extend(wanted.cloned()));
        }
        has_room()
    }

    /// Waits until there is one.
    pub async fn oldest(&self) -> Option<Kind> {
        self.0.subscribe().wait_for(|waiting| !waiting.is_empty()).await.ok()?.front().cloned()
    }

    pub fn remove_oldest(&self) {
        self.0.send_modify(|waiting| drop(waiting.pop_front()));
    }
}
