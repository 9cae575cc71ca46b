//! Makes a new cluster of one stopped member, after the disks of a majority have been lost.

use std::{collections::BTreeMap, io, path::Path};

use openraft::{BasicNode, EntryPayload, RaftLogReader, storage::RaftLogStorage};
use pombal_proto::{
    Address,
    archive::{Succeed, command::Kind},
    memory::Memory,
};
use pombal_store::{Database, Headroom, Store, files::blocking};

use crate::{
    error::{Fault, FaultLatch},
    id::Id,
    raft::{self, Command, Entry, LogId, Membership, Vote},
    storage::Storage,
};

/// Returns the new cluster's id. If it is interrupted, it can be run again.
pub async fn recover(data_dir: &Path, provider: Address, address: String) -> Result<Id, Fault> {
    let incomplete = || Fault::Incomplete { folder: data_dir.to_owned(), part: "rows" };
    if !Store::generations(data_dir).is_ok_and(|generations| !generations.is_empty()) {
        return Err(incomplete());
    }
    let latch = FaultLatch::new(data_dir);
    let storage = Storage::open(data_dir, provider, Memory::MIN, Headroom::default(), None, &latch).await?;
    let cluster_id = Id::random();
    let is_founded = found_cluster(storage, cluster_id, address, Vec::new()).await;
    is_founded.map_err(|error| Fault::at_start(data_dir, &error))?.then_some(cluster_id).ok_or_else(incomplete)
}

/// Makes what is stored a new cluster, with this member as its only voter. Returns false if nothing is stored.
///
/// Members that are left over from the `predecessors` will merge what they know into it.
pub async fn found_cluster(
    storage: Storage,
    cluster_id: Id,
    address: String,
    predecessors: Vec<u64>,
) -> io::Result<bool> {
    let Storage { folder, store, .. } = &storage;
    let mut log = storage.log.clone();
    let applied = store.progress(|progress| progress.applied).map(raft::log_id_from_pb);
    let Some(last) = log.get_log_state().await?.last_log_id.max(applied) else { return Ok(false) };
    // First, so that rows which the old cluster never agreed to cannot be taken for its own.
    let member_id = folder.identity().member_id;
    let identity = folder.clone();
    blocking(move || identity.replace_cluster_id(cluster_id)).await?;
    let predecessors = [predecessors, folder.identity().former_cluster_ids].concat();

    // Uncommitted entries too: some may have been committed without this member's hearing of it.
    storage.apply_log(u64::MAX).await?;

    let alone = Membership::new(vec![[member_id].into()], BTreeMap::from([(member_id, BasicNode { addr: address })]));
    let log_id = LogId::new(last.leader_id, last.index + 1);
    let succeed = Command { kind: Kind::Succeed(Succeed { cluster_ids: predecessors }), origin: cluster_id.0 };
    let payloads = [EntryPayload::Normal(succeed), EntryPayload::Membership(alone.map_err(io::Error::other)?)];
    let entries = payloads.map(|payload| raft::entry_to_pb(Entry { log_id, payload }));
    let rows = store.clone();
    blocking(move || rows.apply(entries.into())).await?;
    store.with_database(Database::flush).await?;
    // A restored member has no vote, and must not stand in a term that its rows have seen.
    if log.read_vote().await?.is_none_or(|vote| vote.leader_id.term < last.leader_id.term) {
        log.save_vote(&Vote::new(last.leader_id.term + 1, member_id)).await?;
    }
    log.purge(log_id).await?;
    Ok(true)
}
