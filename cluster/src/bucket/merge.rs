//! Gives the cluster what only the bucket's backup knows, before a backup of the cluster takes its place.
//!
//! The backup is treated like a member that has left: its tombstones, rows and blocks are added to the cluster's. That
//! also mends the rows whose objects were deleted in the history that the cluster has forgotten.

use std::{io, sync::Arc};

use pombal_proto::{
    archive::{
        Block, DumpPage, DumpRequest, RowOutcome, bucket_object::State, command::Kind, dump_request::Rows,
        object_change,
    },
    memory::Memory,
};
use pombal_store::{
    BucketError, Dump, FaultReporter, Headroom, Store,
    bucket::{self, Backup},
    files::blocking,
};

use super::keeper::Keeper;
use crate::{
    merge::{facts_of, next_append, recording},
    tombstones,
    worker::WorkError,
};

pub async fn merge(keeper: &Keeper, backup: &Backup) -> Result<(), WorkError> {
    tracing::warn!("the bucket's backup has a history that the cluster lacks; merging it in");
    let scratch = keeper.store.empty_checkpoint();
    let (folder, bucket) = (scratch.path.clone(), keeper.bucket.clone());
    let open = move || {
        std::fs::create_dir(&folder)?;
        Store::open(&folder, Memory::MIN, Headroom::default(), FaultReporter::default(), Some(bucket))
    };
    let theirs = Arc::new(blocking(open).await?);
    bucket::load(&keeper.bucket, backup, &theirs).await?;
    mark_unbacked_objects_missing(keeper, &theirs).await?;

    let mut merging = Merging { keeper, theirs: theirs.clone(), blocked: Vec::new(), added_rows: 0, erased_rows: 0 };
    // Erasures first, since the cluster is serving those rows meanwhile.
    for (tombstones, rows) in [(true, Rows::None), (false, Rows::WithoutMessages)] {
        let database = theirs.database();
        let request = DumpRequest { tombstones, audit: tombstones, rows: rows.into(), ..DumpRequest::default() };
        let mut rest = Some(blocking(move || Ok(Dump::new(database, &request))).await?);
        while let Some(mut dump) = rest {
            let (page, dump) = blocking(move || Ok((dump.next_page()?, dump))).await?;
            rest = (!page.is_last).then_some(dump);
            merging.take(page).await?;
        }
    }
    let Merging { mut blocked, added_rows, erased_rows, .. } = merging;
    blocked.sort();
    blocked.dedup();
    for subject in blocked {
        keeper.leader.propose_as_leader(Kind::Block(Block { subject, is_blocked: true })).await?;
    }
    tracing::info!(added_rows, erased_rows, "merged the bucket's backup into the cluster");
    Ok(())
}

/// An object that the backup does not need may have been deleted, or be just about to be.
async fn mark_unbacked_objects_missing(keeper: &Keeper, theirs: &Arc<Store>) -> Result<(), WorkError> {
    let view = keeper.store.payload_view();
    let mut after = 0;
    while let objects @ [.., (last, _)] = &keeper.read_view(&view, move |view| view.objects(after)).await?[..] {
        after = *last;
        let (ids, theirs) = (Vec::from_iter(objects.iter().map(|(id, _)| *id)), theirs.database());
        let doubt = move |id| Ok(theirs.object(id)?.is_none_or(|it| it.state() != State::Live).then_some(id));
        let doubtful: Vec<_> =
            blocking(move || ids.into_iter().map(doubt).filter_map(io::Result::transpose).collect()).await?;
        keeper.commit_for(&doubtful, object_change::Kind::Lose).await?;
    }
    Ok(())
}

struct Merging<'a> {
    keeper: &'a Keeper,
    theirs: Arc<Store>,
    /// They come last, or the rows of their streams would be refused.
    blocked: Vec<String>,
    added_rows: usize,
    erased_rows: u64,
}

impl Merging<'_> {
    async fn take(&mut self, page: DumpPage) -> Result<(), WorkError> {
        let DumpPage { streams, blocked, tombstones, rows, audit, .. } = page;
        let Keeper { leader, store, presence, bucket, .. } = self.keeper;
        self.blocked.extend(blocked);
        for command in [facts_of(streams), recording(audit)].into_iter().flatten() {
            leader.propose_as_leader(command).await?;
        }
        let mut next = (!tombstones.is_empty()).then(|| tombstones::erase(tombstones));
        while let Some(erase) = next {
            let outcome = leader.propose_as_leader(Kind::Erase(erase.clone())).await?;
            self.erased_rows += outcome.removed_rows;
            next = tombstones::remainder(erase, outcome);
        }
        let wanted = move |ours: &pombal_store::Database| {
            rows.into_iter().filter_map(|row| ours.wants(&row).map(|it| it.then_some(row)).transpose()).collect()
        };
        let mut waiting: Vec<_> = store.with_database(wanted).await?;
        while !waiting.is_empty() {
            if presence.disk_pressure() > 0 {
                return Err(BucketError::TooFarAhead { url: bucket.url.to_string() }.into());
            }
            let theirs = self.theirs.database();
            let append;
            (append, waiting) = blocking(move || next_append(&theirs, waiting)).await?;
            let outcome = leader.propose_as_leader(Kind::Append(append)).await?;
            self.added_rows += outcome.rows().filter(|row| *row == RowOutcome::Stored).count();
        }
        Ok(())
    }
}
