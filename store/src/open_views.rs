//! The views of one database that are open. Each keeps erased rows on disk, so a scrub must be able to find and close it.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;

pub trait Closable: Send + Sync {
    /// It shows at least this much of the log.
    fn log_index(&self) -> u64;

    /// This does not block.
    fn is_open(&self) -> bool;

    fn age(&self) -> Duration;

    fn close(&self);
}

/// Closing a view blocks for as long as it is being read.
#[derive(Default)]
pub struct OpenViews(Mutex<Vec<Weak<dyn Closable>>>);

impl OpenViews {
    pub fn add(&self, view: Weak<dyn Closable>) {
        let mut views = self.0.lock();
        // Dropped ones are cleared out only when the list is full, which keeps adding cheap.
        if views.len() == views.capacity() {
            views.retain(|view| view.strong_count() > 0);
            let live = views.len();
            views.reserve(live);
        }
        views.push(view);
    }

    fn before(&self, index: u64) -> Vec<Arc<dyn Closable>> {
        let views: Vec<_> = self.0.lock().iter().filter_map(Weak::upgrade).collect();
        views.into_iter().filter(|view| view.log_index() < index).collect()
    }

    pub fn has_before(&self, index: u64) -> bool {
        self.before(index).iter().any(|view| view.is_open())
    }

    /// The lowest log index that an open one may show.
    pub fn oldest(&self) -> u64 {
        let views = self.before(u64::MAX);
        views.iter().filter(|view| view.is_open()).map(|view| view.log_index()).min().unwrap_or(u64::MAX)
    }

    pub fn close_older_than(&self, age: Duration) {
        self.before(u64::MAX).iter().filter(|view| view.age() > age).for_each(|view| view.close());
    }

    pub fn close_before(&self, index: u64) {
        self.before(index).iter().for_each(|view| view.close());
    }
}
