//! Reads a list of large payloads in order, wherever each lies.

use std::{collections::VecDeque, io, sync::Arc};

use bytes::Bytes;

use crate::{
    bucket::{Bucket, ColdReader},
    files::blocking,
    location::Location,
    segments::Segments,
    view::ClosableView,
};

/// What keeps the local payloads from being freed.
#[derive(Clone)]
pub(crate) enum Holder {
    View(Arc<ClosableView>),
    /// The caller holds the checkpoint.
    Checkpoint(Arc<Segments>),
}

pub struct PayloadReader {
    holder: Holder,
    locations: VecDeque<Location>,
    cold: ColdReader,
}

impl PayloadReader {
    pub(crate) fn new(holder: Holder, bucket: Option<Arc<Bucket>>, locations: Vec<Location>) -> PayloadReader {
        let remote = |location: &Location| if let Location::Cold(it) = location { Some(it.clone()) } else { None };
        let cold = ColdReader::new(bucket, locations.iter().filter_map(remote).collect());
        PayloadReader { holder, locations: locations.into(), cold }
    }

    /// `None` after the last.
    pub async fn next(&mut self) -> io::Result<Option<Bytes>> {
        let holder = self.holder.clone();
        match self.locations.pop_front() {
            None => Ok(None),
            Some(Location::Cold(_)) => Ok(self.cold.next().await?),
            Some(Location::Local(place)) => {
                let read = move || match holder {
                    Holder::View(lease) => lease.read(|view| view.database().segments()?.read(&place)),
                    Holder::Checkpoint(segments) => segments.read(&place),
                };
                blocking(read).await.map(Some)
            }
        }
    }
}
