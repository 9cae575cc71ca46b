//! Makes a new cluster of one stopped member, after the disks of a majority have been lost.

use std::{collections::BTreeMap, io, path::Path, pin::pin};

use futures::{TryStreamExt, stream::TryChunksError};
use openraft::{BasicNode, EntryPayload, RaftLogReader, storage::RaftLogStorage};
use pombal_proto::{Address, memory::Memory};
use pombal_store::{Database, Store, files::blocking};

use crate::{
    error::{Fault, FaultLatch},
    id::Id,
    raft::{self, Entry, LogId, Membership, Vote},
    storage::Storage,
};

const ENTRIES_PER_WRITE: usize = 8;

/// Returns the new cluster's id. If it is interrupted, it can be run again.
pub async fn recover(data_dir: &Path, provider: Address, address: String) -> Result<Id, Fault> {
    let incomplete = || Fault::Incomplete { folder: data_dir.to_owned(), part: "rows" };
    if !Store::generations(data_dir).is_ok_and(|generations| !generations.is_empty()) {
        return Err(incomplete());
    }
    let storage = Storage::open(data_dir, provider, Memory::MIN, &FaultLatch::new(data_dir)).await?;
    found_cluster(storage, address).await.map_err(|error| Fault::at_start(data_dir, &error))?.ok_or_else(incomplete)
}

/// Makes what is stored a new cluster, with this member as its only voter. `None` if nothing is stored.
pub async fn found_cluster(Storage { folder, mut log, store }: Storage, address: String) -> io::Result<Option<Id>> {
    let apply = async |entries: Vec<Entry>| {
        let store = store.clone();
        blocking(move || store.apply(entries.into_iter().map(raft::entry_to_pb).collect())).await
    };
    let applied = store.progress(|progress| progress.applied).map(raft::log_id_from_pb);
    let Some(last) = log.get_log_state().await?.last_log_id.max(applied) else { return Ok(None) };
    // First, so that rows which the old cluster never agreed to cannot be taken for its own.
    let cluster_id = Id::random();
    let member_id = folder.identity().member_id;
    let identity = folder.clone();
    blocking(move || identity.set_cluster_id(cluster_id)).await?;

    // Uncommitted entries too: some may have been committed without this member's hearing of it.
    let mut reader = log.clone();
    let entries = reader.entries_stream(applied.map_or(0, |id| id.index + 1)..).await;
    let mut batches = pin!(entries.try_chunks(ENTRIES_PER_WRITE).map_err(|TryChunksError(_, error)| error));
    while let Some(batch) = batches.try_next().await? {
        apply(batch).await?;
    }

    let alone = Membership::new(vec![[member_id].into()], BTreeMap::from([(member_id, BasicNode { addr: address })]));
    let log_id = LogId::new(last.leader_id, last.index + 1);
    let entry = Entry { log_id, payload: EntryPayload::Membership(alone.map_err(io::Error::other)?) };
    apply(vec![entry]).await?;
    store.with_database(Database::flush).await?;
    // A restored member has no vote, and must not stand in a term that its rows have seen.
    if log.read_vote().await?.is_none_or(|vote| vote.leader_id.term < last.leader_id.term) {
        log.save_vote(&Vote::new(last.leader_id.term + 1, member_id)).await?;
    }
    log.purge(log_id).await?;
    Ok(Some(cluster_id))
}
