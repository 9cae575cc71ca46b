//! Fills an empty store from the bucket's backup. No large payload is copied: they are all cold afterwards.

use std::{io, path::Path, sync::Arc};

use futures::{StreamExt, TryStreamExt, stream};
use pombal_proto::archive::{
    LogEntry, ObjectChange,
    bucket_checkpoint::File,
    command::Kind,
    log_entry::Payload,
    object_change::{self, Ids},
};
use tokio::io::AsyncWriteExt;

use super::{
    client::Bucket,
    history::{Backup, file_name},
    parts::PartsReader,
};
use crate::{files::blocking, store::Store};

const DOWNLOADS_AT_ONCE: usize = 8;
const DROPS_AT_ONCE: u32 = 1024;

pub async fn load(bucket: &Arc<Bucket>, backup: &Backup, store: &Arc<Store>) -> io::Result<()> {
    let checkpoint = store.empty_checkpoint();
    tokio::fs::create_dir(&checkpoint.path).await?;
    let downloads: Vec<_> = backup
        .checkpoint
        .files
        .iter()
        .map(|file| download(bucket, backup.generation, file, &checkpoint.path))
        .collect();
    stream::iter(downloads).buffer_unordered(DOWNLOADS_AT_ONCE).try_collect::<()>().await?;
    let rows = store.clone();
    blocking(move || rows.install_without_payloads(&checkpoint)).await?;

    let whole = backup.whole();
    let downloads: Vec<_> = backup
        .changes
        .iter()
        .chain(&backup.stranded)
        .map(|&name| bucket.get_changes(backup.generation, name))
        .collect();
    let mut all_changes = stream::iter(downloads).buffered(DOWNLOADS_AT_ONCE);
    while let Some(changes) = all_changes.try_next().await? {
        let rows = store.clone();
        blocking(move || replay(&rows, changes.entries, whole)).await?;
    }
    let rows = store.clone();
    blocking(move || make_cold(&rows)).await
}

async fn download(bucket: &Arc<Bucket>, generation: u64, file: &File, folder: &Path) -> io::Result<()> {
    let mut copy = tokio::fs::File::create_new(crate::files::place_in(folder, &file.name)?).await?;
    let mut parts = PartsReader::new(bucket.clone(), file_name(generation, file.id), file.bytes);
    while let Some(part) = parts.next().await? {
        copy.write_all(&part).await?;
    }
    copy.flush().await?;
    copy.sync_all().await
}

/// Rows stop at `whole`, so that they show one moment. Erasures, blocks and what says where payloads lie go on to the end.
fn replay(store: &Store, mut entries: Vec<LogEntry>, whole: u64) -> io::Result<()> {
    let applied = store.database().log_index();
    entries.retain(|entry| entry.id.is_some_and(|id| id.index > applied));
    for entry in entries.iter_mut().filter(|entry| entry.id.is_some_and(|id| id.index > whole)) {
        if let Some(Payload::Command(command)) = &mut entry.payload
            && let Some(Kind::Append(append)) = &mut command.kind
        {
            append.rows.clear();
        }
    }
    store.apply(entries).map(drop)
}

fn make_cold(store: &Store) -> io::Result<()> {
    let apply = |kind| store.apply_outside_log(Kind::Objects(ObjectChange { kind: Some(kind) }));
    // Only a row whose bytes were replaced in the last seconds can be in no object.
    while apply(object_change::Kind::DropUnshipped(DROPS_AT_ONCE))?.has_more {}
    let view = store.payload_view();
    let mut after = 0;
    while let objects @ [.., (last, _)] = &view.objects(after)?[..] {
        after = *last;
        let ids: Vec<_> = objects.iter().filter(|(_, object)| !object.is_released).map(|(id, _)| *id).collect();
        if !ids.is_empty() {
            apply(object_change::Kind::Find(Ids { ids: ids.clone() }))?;
            apply(object_change::Kind::Release(Ids { ids }))?;
        }
    }
    Ok(())
}
