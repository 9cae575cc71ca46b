//! The objects that hold large payloads. Each payload is a block of its own, bound to its hash, so that any run of them
//! can be fetched and checked alone.

use std::io;

use futures::{StreamExt, TryStreamExt, future, stream::BoxStream};
use pombal_proto::archive::object_change::Slot;
use tokio::sync::OwnedSemaphorePermit;

use super::{
    client::Bucket,
    error::BucketError,
    seal::{Key, OVERHEAD_BYTES},
};
use crate::{key::RowKey, location::Remote};

const FOLDER: &str = "objects";

/// Objects are filed by the first digit of their ids, so that they can be listed a share at a time.
pub const SHARDS: u64 = 16;

pub fn shard_of(id: u64) -> u64 {
    id >> 60
}

/// The lowest id that it can have.
pub fn shard_start(shard: u64) -> u64 {
    shard << 60
}

pub(super) fn object_name(id: u64) -> String {
    format!("{FOLDER}/{:x}/{id:016x}", shard_of(id))
}

/// An object that is being put together in memory.
pub struct ObjectDraft {
    id: u64,
    key: Key,
    sealed: Vec<u8>,
    slots: Vec<Slot>,
    _memory: OwnedSemaphorePermit,
}

impl ObjectDraft {
    /// Refuses bytes that are not the row's, since the members will free their copies on the strength of this one.
    pub fn add(
        &mut self,
        row_key: &RowKey,
        payload: &pombal_proto::archive::LargePayload,
        bytes: &[u8],
    ) -> io::Result<()> {
        let Remote { hash, .. } = Remote::from(payload);
        if blake3::hash(bytes) != hash[..] {
            return Err(io::Error::other("a large message is not the one that its row names"));
        }
        let offset = self.sealed.len() as u64;
        self.key.seal(bytes, &hash, &mut self.sealed);
        self.slots.push(Slot { row_key: row_key.to_vec().into(), hash, offset, bytes: bytes.len() as u32 });
        Ok(())
    }
}

impl Bucket {
    /// Waits until there is memory for `bytes`.
    pub(super) async fn upload_memory(&self, bytes: usize) -> OwnedSemaphorePermit {
        let permit = self.uploads.clone().acquire_many_owned(bytes.min(2 * self.object_bytes) as u32).await;
        permit.expect("the semaphore is never closed")
    }

    /// For `count` payloads of `bytes` in all.
    pub async fn draft_object(&self, id: u64, count: usize, bytes: usize) -> ObjectDraft {
        let memory = self.upload_memory(bytes).await;
        let sealed = Vec::with_capacity(bytes + count * OVERHEAD_BYTES);
        ObjectDraft { id, key: self.keys.of(&object_name(id)), sealed, slots: Vec::new(), _memory: memory }
    }

    /// Returns where each payload lies in it.
    pub async fn put_object(&self, draft: ObjectDraft) -> Result<Vec<Slot>, BucketError> {
        self.put_sealed(&object_name(draft.id), draft.sealed).await?;
        Ok(draft.slots)
    }

    pub async fn delete_objects(&self, ids: &[u64]) -> Result<(), BucketError> {
        self.delete(ids.iter().copied().map(object_name).collect()).await
    }

    pub fn list_objects(&self, shard: u64) -> BoxStream<'static, Result<u64, BucketError>> {
        let id_of = |name: String| u64::from_str_radix(name.rsplit_once('/')?.1, 16).ok();
        self.list(&format!("{FOLDER}/{shard:x}")).try_filter_map(move |name| future::ready(Ok(id_of(name)))).boxed()
    }

    /// Copies an object from the bucket that the provider is moving from, and returns whether that has it.
    pub async fn copy_from_previous(&self, id: u64) -> Result<bool, BucketError> {
        let Some(previous) = &self.previous else { return Ok(false) };
        let _memory = self.upload_memory(self.object_bytes).await;
        let name = object_name(id);
        match previous.get_sealed(&name).await {
            Err(BucketError::Missing { .. }) => Ok(false),
            sealed => self.put_sealed(&name, sealed?).await.map(|_| true),
        }
    }
}
