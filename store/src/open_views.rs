//! The views of one database that are open. Each keeps erased rows on disk, so a scrub must be able to find and close it.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

pub trait Closable: Send + Sync {
    /// It shows at least this much of the log.
    fn log_index(&self) -> u64;

    fn is_open(&self) -> bool;

    fn close(&self);
}

/// Its calls block for as long as one of the views is being read.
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

    pub fn close_before(&self, index: u64) {
        self.before(index).iter().for_each(|view| view.close());
    }
}
