//! Puts large payloads into objects: new ones here, and old ones again for `tend`.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use pombal_proto::archive::object_change::{Fill, Kind, Stage};
use pombal_store::{LargeRow, PayloadView, files::blocking, key};
use tokio::time::Instant;

use super::{
    context::BucketContext,
    job::{BucketJob, TICK},
    leadership::Leadership,
};
use crate::worker::{WorkError, Worked};

/// New payloads are gathered for this long, since each write is billed.
const INTERVAL: Duration = Duration::from_secs(2);
/// Large objects are held back sooner, by the memory that they may take.
const UPLOADS_AT_ONCE: usize = 8;
/// One packed object's messages are dated within this many milliseconds, so that they expire together.
const PACKED_SPAN: u64 = 86_400_000;

/// The payloads of one object.
pub struct Group {
    pub rows: Vec<LargeRow>,
    pub is_packed: bool,
}

/// Packed objects each hold one partition's payloads, in reading order. The others hold any, in the order given.
pub fn group(mut rows: Vec<LargeRow>, is_packed: bool, object_bytes: usize) -> Vec<Group> {
    if is_packed {
        rows.sort_by_key(|row| row.key);
    }
    let time = |row: &LargeRow| key::timestamp_of(&row.key).unwrap_or_default();
    let mut groups: Vec<Group> = Vec::new();
    let mut bytes = 0;
    for row in rows {
        let belongs = |first: &LargeRow| {
            key::partition_of(&first.key) == key::partition_of(&row.key) && time(&row) - time(first) < PACKED_SPAN
        };
        bytes += row.bytes();
        match groups.last_mut().filter(|it| bytes <= object_bytes as u64 && (!is_packed || belongs(&it.rows[0]))) {
            Some(group) => group.rows.push(row),
            None => {
                bytes = row.bytes();
                groups.push(Group { rows: vec![row], is_packed });
            }
        }
    }
    groups
}

/// Takes its objects off the list of those that are being written. `tend` then gives up any that was not filled.
struct Uploading<'a>(&'a BucketContext, Vec<u64>);

impl Drop for Uploading<'_> {
    fn drop(&mut self) {
        self.0.uploading.lock().retain(|id| !self.1.contains(id));
    }
}

/// The outcome of each group, in order. One that fails does not hold up the others.
pub async fn upload(
    context: &BucketContext,
    leadership: &Leadership,
    view: &PayloadView,
    groups: Vec<Group>,
) -> Result<Vec<Result<(), WorkError>>, WorkError> {
    if groups.is_empty() {
        return Ok(Vec::new());
    }
    context.confirm_before_writing(leadership).await?;
    let ids: Vec<u64> = groups.iter().map(|_| rand::random_range(1..=u64::MAX)).collect();
    context.uploading.lock().extend(&ids);
    let _uploading = Uploading(context, ids.clone());
    context.commit(Kind::Stage(Stage { ids: ids.clone(), as_of: view.log_index() })).await?;
    let uploads: Vec<_> = ids.into_iter().zip(groups).map(|(id, group)| write(context, view, id, group)).collect();
    Ok(stream::iter(uploads).buffered(UPLOADS_AT_ONCE).collect().await)
}

async fn write(
    context: &BucketContext,
    view: &PayloadView,
    id: u64,
    Group { rows, is_packed }: Group,
) -> Result<(), WorkError> {
    let bucket = &context.bucket;
    let mut draft = bucket.draft_object(id, rows.len(), rows.iter().map(LargeRow::bytes).sum::<u64>() as usize).await;
    let mut payloads = view.reader(Some(bucket.clone()), &rows);
    for row in rows {
        let bytes = payloads.next().await?.unwrap_or_default();
        draft = blocking(move || draft.add(&row.key, &row.payload, &bytes).map(|()| draft)).await?;
    }
    let slots = bucket.put_object(draft).await?;
    context.commit(Kind::Fill(Fill { id, is_packed, slots })).await
}

pub struct UploadPayloads {
    context: Arc<BucketContext>,
    next_upload: Instant,
}

impl UploadPayloads {
    pub fn new(context: Arc<BucketContext>) -> UploadPayloads {
        UploadPayloads { context, next_upload: Instant::now() }
    }
}

impl BucketJob for UploadPayloads {
    const NAME: &'static str = "upload payloads";
    const RETRY_PAUSE: Duration = TICK;

    fn pause(&self) -> Duration {
        self.next_upload.saturating_duration_since(Instant::now())
    }

    async fn step(&mut self) -> Result<Worked, WorkError> {
        let context = &*self.context;
        let leadership = context.state.leadership().filter(|_| context.totals().unshipped_bytes > 0);
        let Some(leadership) = leadership else { return Ok(Worked::Nothing) };
        self.next_upload = Instant::now() + INTERVAL;
        let view = context.store.payload_view();
        let (rows, rest) = context.read_view(&view, PayloadView::unshipped).await?;
        // What is old already, as when a bucket is first added, is uploaded once and not twice.
        let cold_before = context.cold_before().await?;
        let (old, new) = rows.into_iter().partition(|row| row.payload.received_at < cold_before);
        let [old, recent] = context.spare_recent_text(&view, old).await?;
        let mut groups = group([new, recent].concat(), false, context.bucket.object_bytes);
        groups.extend(group(old, true, context.bucket.object_bytes));
        upload(context, &leadership, &view, groups).await?.into_iter().collect::<Result<(), _>>()?;
        Ok(if rest.is_some() { Worked::More } else { Worked::Done })
    }
}
