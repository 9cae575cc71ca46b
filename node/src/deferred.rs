//! The partitions in which another member is to propose before this one. The listener sets them, and ingest reads them.

use std::{collections::HashSet, sync::Arc};

use parking_lot::RwLock;
use pombal_proto::StreamPart;

#[derive(Clone, Default)]
pub struct Deferred(Arc<RwLock<HashSet<StreamPart>>>);

impl Deferred {
    pub fn contains(&self, part: &StreamPart) -> bool {
        self.0.read().contains(part)
    }

    pub fn set(&self, part: &StreamPart, is_deferred: bool) {
        let mut parts = self.0.write();
        if is_deferred {
            parts.insert(part.clone())
        } else {
            parts.remove(part)
        };
    }
}
