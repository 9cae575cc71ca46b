//! Finds a home for a backup's cold payloads: the new cluster's bucket or, without one, its disk.
//!
//! Everything here blocks, on a thread that may wait for the current runtime.

use std::{
    io::{self, Read},
    sync::Arc,
};

use pombal_proto::archive::{
    Append, BackupManifest, Fingerprint, NewRow, ObjectChange,
    command::Kind,
    object_change::{Fill, Ids, Kind as Change, Stage},
};
use pombal_store::{BackupDir, Bucket, LargeRow, PayloadView, Store, cold_file_object};
use tokio::runtime::Handle;

use crate::id::Id;

fn apply(store: &Store, change: Change) -> io::Result<()> {
    store.apply_outside_log(Kind::Objects(ObjectChange { kind: Some(change) })).map(drop)
}

pub fn restore(store: &Arc<Store>, backups: &BackupDir, manifest: &BackupManifest, cluster_id: Id) -> io::Result<()> {
    let view = store.payload_view();
    // A cluster in format 1 claims its bucket once its format has risen.
    if let Some(bucket) = store.bucket().filter(|_| store.progress(|it| it.claim.is_some())) {
        let generation = store.progress(|progress| progress.claim.map_or(0, |claim| claim.generation));
        apply(store, Change::Claim(Handle::current().block_on(bucket.claim(generation + 1, cluster_id.0, 0))?))?;
    }
    for file in &manifest.files {
        let Some(object) = cold_file_object(&file.name) else { continue };
        let mut rows = view.contents(object)?;
        rows.retain(|row| row.payload.is_cold);
        let payloads = backups.open_file(file)?;
        match store.bucket() {
            Some(bucket) => upload(store, bucket, rows, payloads)?,
            None => keep(store, &view, rows, payloads)?,
        }
    }
    // The objects that the backup names are in the old cluster's bucket.
    let mut after = 0;
    while let objects @ [.., (last, _)] = &view.objects(after)?[..] {
        after = *last;
        let ids = Ids { ids: objects.iter().map(|(id, _)| *id).collect() };
        [Change::Abandon, Change::Lose, Change::Forget].into_iter().try_for_each(|it| apply(store, it(ids.clone())))?;
    }
    Ok(())
}

fn next_payload(payloads: &mut impl Read, row: &LargeRow) -> io::Result<Vec<u8>> {
    let mut payload = vec![0; row.bytes() as usize];
    payloads.read_exact(&mut payload).map(|()| payload)
}

fn upload(store: &Store, bucket: &Bucket, rows: Vec<LargeRow>, mut payloads: impl Read) -> io::Result<()> {
    let runtime = Handle::current();
    let id = rand::random_range(1..=u64::MAX);
    let bytes = rows.iter().map(LargeRow::bytes).sum::<u64>() as usize;
    let mut draft = runtime.block_on(bucket.draft_object(id, rows.len(), bytes));
    for row in &rows {
        draft.add(&row.key, &row.payload, &next_payload(&mut payloads, row)?)?;
    }
    let slots = runtime.block_on(bucket.put_object(draft))?;
    apply(store, Change::Stage(Stage { ids: vec![id], as_of: 0 }))?;
    apply(store, Change::Fill(Fill { id, is_packed: rows.iter().all(|row| row.payload.is_packed), slots }))?;
    apply(store, Change::Release(Ids { ids: vec![id] }))
}

fn keep(store: &Store, view: &PayloadView, rows: Vec<LargeRow>, mut payloads: impl Read) -> io::Result<()> {
    let mut append = Append::default();
    for row in &rows {
        let payload = next_payload(&mut payloads, row)?;
        let row = view.new_row(row)?;
        if row.fingerprint.as_ref().is_none_or(|it| it.hash != Fingerprint::hash_of(&payload)) {
            return Err(io::Error::other("a large message in the backup is not the one that its row names"));
        }
        append.rows.push(NewRow { place: Some(store.segments().append(0, &payload)?), is_recalled: true, ..row });
    }
    store.apply_outside_log(Kind::Append(append))?;
    store.segments().keep_logged(0..0);
    Ok(())
}
