//! Compares the bucket's listing with what the cluster believes is there.
//!
//! Staging accounts for every write that a leader begins. This is for the rest: a write that arrived after it was given
//! up, a replaced cluster's last uploads, objects that someone has removed, and those that a move has yet to copy.

use std::{collections::HashSet, io, sync::Arc, time::Duration};

use futures::{StreamExt, TryStreamExt, stream};
use pombal_proto::archive::{bucket_object::State, object_change::Kind};
use pombal_store::{
    bucket::{SHARDS, shard_of, shard_start},
    files::blocking,
};
use tokio::time::Instant;

use super::{
    context::BucketContext,
    job::BucketJob,
    leadership::{BackupProgress, Leadership},
};
use crate::worker::{WorkError, Worked};

const INTERVAL: Duration = Duration::from_secs(86_400);
/// While objects are missing, or strays cannot be deleted yet.
const UNSETTLED_INTERVAL: Duration = Duration::from_secs(600);
/// Each holds the ids of its objects in memory.
const SHARDS_AT_ONCE: usize = 4;
const COPIES_AT_ONCE: usize = 2;

/// Returns whether it has left nothing undone.
pub async fn survey(context: &BucketContext, leadership: &Leadership) -> Result<bool, WorkError> {
    let shards: Vec<_> = (0..SHARDS).map(|shard| survey_shard(context, shard)).collect();
    let strays: Vec<u64> = stream::iter(shards).buffer_unordered(SHARDS_AT_ONCE).try_concat().await?;
    // While an object is missing, a stray may be the only holder of its payloads.
    let may_delete = leadership.backup.lock().checkpoint.is_some() && context.totals().missing_objects == 0;
    if may_delete && !strays.is_empty() {
        context.confirm(leadership).await?;
        context.bucket.delete_objects(&strays).await?;
        tracing::info!(objects = strays.len(), "deleted objects that no row names");
    }
    let (bucket, began_at) = (context.bucket.clone(), leadership.began_at);
    blocking(move || bucket.remove_unfinished_writes(began_at)).await?;
    survey_history(context, leadership).await?;
    Ok(may_delete)
}

/// Each with whether it is noted as missing. No view is kept for long, since a scrub would close it.
async fn live_objects(context: &BucketContext, shard: u64) -> io::Result<Vec<(u64, bool)>> {
    let mut live = Vec::new();
    let mut after = shard_start(shard).saturating_sub(1);
    while shard_of(after) <= shard
        && let objects @ [.., (last, _)] =
            &context.read_view(&context.store.payload_view(), move |view| view.objects(after)).await?[..]
    {
        let wanted = objects.iter().filter(|(id, object)| shard_of(*id) == shard && object.state() == State::Live);
        live.extend(wanted.map(|(id, object)| (*id, object.is_missing)));
        after = *last;
    }
    Ok(live)
}

/// Returns the objects that the cluster does not know.
async fn survey_shard(context: &BucketContext, shard: u64) -> Result<Vec<u64>, WorkError> {
    // What was live before the listing must be in it, and what is in it was staged before the listing ended.
    let live = live_objects(context, shard).await?;
    let listed: HashSet<u64> = context.bucket.list_objects(shard).try_collect().await?;
    let (absent, present): (Vec<_>, Vec<_>) = live.into_iter().partition(|(id, _)| !listed.contains(id));
    let mut found: Vec<_> = present.into_iter().filter_map(|(id, is_missing)| is_missing.then_some(id)).collect();

    let copy = async |(id, is_missing)| context.bucket.copy_from_previous(id).await.map(|has| (id, is_missing, has));
    let mut copies = stream::iter(absent.into_iter().map(copy).collect::<Vec<_>>()).buffer_unordered(COPIES_AT_ONCE);
    let mut lost = Vec::new();
    while let Some(outcome) = copies.try_next().await? {
        match outcome {
            (id, true, true) => found.push(id),
            (id, false, false) => lost.push(id),
            _ => {}
        }
    }
    context.commit_for(&found, Kind::Find).await?;
    context.commit_for(&lost, Kind::Lose).await?;

    context.confirm_leadership().await?;
    let strays = move |database: &pombal_store::Database| {
        listed
            .into_iter()
            .map(|id| Ok(database.object(id)?.is_none().then_some(id)))
            .filter_map(io::Result::transpose)
            .collect()
    };
    Ok(context.store.with_database(strays).await?)
}

/// Has a new checkpoint written if the backup has lost a part, or has parts that it does not need.
async fn survey_history(context: &BucketContext, leadership: &Leadership) -> Result<(), WorkError> {
    let Ok(_not_writing) = leadership.writing_checkpoint.try_lock() else { return Ok(()) };
    let BackupProgress { checkpoint: Some(checkpoint), number, written, .. } = leadership.backup.lock().clone() else {
        return Ok(());
    };
    let generation = leadership.claim.generation;
    let history = context.bucket.history().await?;
    let mut backup = leadership.backup.lock();
    if backup.number != number {
        return Ok(());
    }
    if history.holds(generation, &checkpoint, written) {
        backup.has_leftovers |= history.superseded_by(generation, &checkpoint).iter().any(|names| !names.is_empty());
    } else {
        tracing::warn!("the bucket has lost a part of its backup, so that starts from a new checkpoint");
        *backup = backup.restarted_at(context.applied().index);
    }
    Ok(())
}

pub struct SurveyBucket {
    context: Arc<BucketContext>,
}

impl SurveyBucket {
    pub fn new(context: Arc<BucketContext>) -> SurveyBucket {
        SurveyBucket { context }
    }
}

impl BucketJob for SurveyBucket {
    const NAME: &'static str = "survey bucket";
    const RETRY_PAUSE: Duration = Duration::from_secs(5);

    async fn step(&mut self) -> Result<Worked, WorkError> {
        let Some(leadership) = self.context.state.leadership() else { return Ok(Worked::Nothing) };
        // Strays cannot be deleted before there is a backup, but a move need not wait for one.
        let is_ready = leadership.backup.lock().checkpoint.is_some() || self.context.bucket.previous().is_some();
        if !is_ready || Instant::now() < *leadership.next_survey.lock() {
            return Ok(Worked::Nothing);
        }
        *leadership.next_survey.lock() = Instant::now() + INTERVAL;
        match survey(&self.context, &leadership).await {
            Ok(true) => {}
            Ok(false) => leadership.survey_within(UNSETTLED_INTERVAL),
            Err(error) => {
                leadership.survey_within(Duration::ZERO);
                return Err(error);
            }
        }
        Ok(Worked::Done)
    }
}
