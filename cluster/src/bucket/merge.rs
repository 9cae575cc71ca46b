//! Gives the cluster what only the bucket's backup knows, before a backup of the cluster takes its place.
//!
//! The backup is treated like a member that has left: its tombstones, rows and blocks are added to the cluster's. That
//! also mends the rows whose objects were deleted in the history that the cluster has forgotten.

use std::{io, sync::Arc};

use pombal_proto::{
    archive::{NewRow, Outcome, bucket_object::State, command::Kind, object_change},
    memory::Memory,
};
use pombal_store::{
    BucketError, FaultReporter, Headroom, Store,
    bucket::{self, Backup},
    files::blocking,
};

use super::context::BucketContext;
use crate::{
    merge::{Destination, Merge, Merged},
    worker::WorkError,
};

pub async fn merge(context: &BucketContext, backup: &Backup) -> Result<(), WorkError> {
    tracing::warn!("the bucket's backup has a history that the cluster lacks; merging it in");
    let scratch = context.store.empty_checkpoint();
    let (folder, bucket) = (scratch.path.clone(), context.bucket.clone());
    let open = move || {
        std::fs::create_dir(&folder)?;
        Store::open(&folder, Memory::MIN, Headroom::default(), FaultReporter::default(), Some(bucket))
    };
    let theirs = Arc::new(blocking(open).await?);
    bucket::load(&context.bucket, backup, &theirs).await?;
    mark_unbacked_objects_missing(context, &theirs).await?;

    let (mut merge, mut destination) = (Merge::new(theirs, None), OwnCluster(context));
    let Merged { added_rows, refused_rows, erased_rows } = loop {
        if let Some(merged) = merge.step(&mut destination).await? {
            break merged;
        }
    };
    tracing::info!(added_rows, refused_rows, erased_rows, "merged the bucket's backup into the cluster");
    Ok(())
}

/// An object that the backup does not need may have been deleted, or be just about to be.
async fn mark_unbacked_objects_missing(context: &BucketContext, theirs: &Arc<Store>) -> Result<(), WorkError> {
    let view = context.store.payload_view();
    let mut after = 0;
    while let objects @ [.., (last, _)] = &context.read_view(&view, move |view| view.objects(after)).await?[..] {
        after = *last;
        let (ids, theirs) = (Vec::from_iter(objects.iter().map(|(id, _)| *id)), theirs.database());
        let doubt = move |id| Ok(theirs.object(id)?.is_none_or(|it| it.state() != State::Live).then_some(id));
        let doubtful: Vec<_> =
            blocking(move || ids.into_iter().map(doubt).filter_map(io::Result::transpose).collect()).await?;
        context.commit_for(&doubtful, object_change::Kind::Lose).await?;
    }
    Ok(())
}

/// The cluster that this member leads.
struct OwnCluster<'a>(&'a BucketContext);

impl Destination for OwnCluster<'_> {
    async fn wants(&mut self, rows: Vec<NewRow>) -> Result<Vec<bool>, WorkError> {
        Ok(self.0.store.with_database(move |ours| ours.wants(&rows)).await?)
    }

    async fn commit(&mut self, command: Kind) -> Result<Outcome, WorkError> {
        let BucketContext { leader, presence, bucket, .. } = self.0;
        if matches!(command, Kind::Append(_)) && presence.disk_pressure() > 0 {
            return Err(BucketError::TooFarAhead { url: bucket.url.to_string() }.into());
        }
        Ok(leader.propose_as_leader(command).await?)
    }
}
