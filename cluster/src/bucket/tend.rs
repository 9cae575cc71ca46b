//! Moves objects on through their life: packs old payloads, has the members free theirs, rewrites, and deletes.
//!
//! Each unit of work does a bounded share of every step, so that a long packing holds up no erasure.

use std::{collections::HashMap, sync::Arc, time::Duration};

use pombal_proto::archive::{
    Append, BucketObject, NewRow, bucket_object::State, command::Kind, object_change::Kind as Change,
};
use pombal_store::{BATCH_BYTES, BucketError, PayloadView, is_sparse, key::RowKey};
use tokio::time::Instant;

use super::{
    context::{BucketContext, Tiering},
    job::BucketJob,
    leadership::Leadership,
    report::bucket_error,
    upload::{Group, group, upload},
};
use crate::{
    limits::PROPOSAL_BYTES,
    worker::{WorkError, Worked},
};

/// For each step of one unit of work.
const OBJECTS_MAX: usize = 512;
/// Payloads are packed in rounds, so that a file's chunks come due together and land side by side.
const PACK_INTERVAL_MAX: Duration = Duration::from_secs(3600);
const PACK_INTERVAL_MIN: Duration = Duration::from_secs(1);
/// For an object that cannot be read. The others go on meanwhile.
const REWRITE_RETRY_PAUSE: Duration = Duration::from_secs(20);
/// A write that was given up may still arrive, but not later than this.
const LATE_WRITE_MAX: Duration = Duration::from_secs(90);

pub struct TendObjects {
    context: Arc<BucketContext>,
    /// The last change after which no object needed attention.
    settled_at: Option<u64>,
    /// The row from which a round of packing, or of recalling, goes on.
    round: Option<RowKey>,
    last_round: Option<Instant>,
    /// Objects that could not be rewritten: why, and when.
    unreadable: HashMap<u64, (BucketError, Instant)>,
}

#[derive(Default)]
struct ObjectTasks {
    abandon: Vec<u64>,
    release: Vec<u64>,
    /// With the index at which each died, or zero if an erasure cannot wait for readers.
    delete: Vec<(u64, u64)>,
    rewrite: Vec<(u64, bool)>,
    rewrite_bytes: u64,
    /// How many objects need attention, now or later.
    count: usize,
    /// No object holds what was erased up to this index.
    scrubbed: u64,
}

impl TendObjects {
    pub fn new(context: Arc<BucketContext>) -> TendObjects {
        let unreadable = HashMap::new();
        TendObjects { context, settled_at: None, round: None, last_round: None, unreadable }
    }

    async fn find_tasks(&mut self, leadership: &Leadership, view: &PayloadView) -> Result<ObjectTasks, WorkError> {
        let context = self.context.clone();
        let restorable = leadership.backup.lock().restorable();
        // Objects are rewritten when the leader has scrubbed its own disk, so that one rewrite serves many erasures.
        let scrubbed = context.scrubbed().await?;
        let mut tasks = ObjectTasks { scrubbed: view.log_index(), ..ObjectTasks::default() };
        let mut unreadable = HashMap::new();
        let mut after = 0;
        while let objects @ [.., (last, _)] =
            &context.read_view(view, move |it| it.objects_needing_attention(after)).await?[..]
        {
            after = *last;
            for &(id, object) in objects {
                let failure = self.unreadable.get(&id).filter(|_| object.state() == State::Live && !object.is_missing);
                unreadable.extend(failure.map(|failure| (id, failure.clone())));
                if failure.is_some_and(|(_, at)| at.elapsed() < REWRITE_RETRY_PAUSE) {
                    tasks.count(&object);
                } else {
                    self.add_chore(&mut tasks, id, &object, [restorable, scrubbed]);
                }
            }
        }
        self.unreadable = unreadable;
        Ok(tasks)
    }

    fn add_chore(&self, tasks: &mut ObjectTasks, id: u64, object: &BucketObject, [restorable, scrubbed]: [u64; 2]) {
        fn add<T>(list: &mut Vec<T>, item: T) {
            list.extend((list.len() < OBJECTS_MAX).then_some(item));
        }
        tasks.count(object);
        let holds_erased = (1..=scrubbed).contains(&object.stale_since);
        // Packing empties sparse objects anyway, so they are not rewritten during a round of it.
        let wants_rewrite = holds_erased || (is_sparse(object) && self.round.is_none());
        let is_shipped = object.since <= restorable;
        match object.state() {
            State::Staged if !self.context.uploading.lock().contains(&id) => add(&mut tasks.abandon, id),
            State::Dead if is_shipped => add(&mut tasks.delete, (id, if holds_erased { 0 } else { object.since })),
            State::Live if object.is_missing => {}
            State::Live if wants_rewrite && tasks.rewrite_bytes < BATCH_BYTES => {
                tasks.rewrite_bytes += object.live_bytes;
                add(&mut tasks.rewrite, (id, object.is_packed));
            }
            State::Live if is_shipped && object.is_packed && !object.is_released => add(&mut tasks.release, id),
            _ => {}
        }
    }

    /// Returns whether it did any.
    async fn do_chores(
        &mut self,
        leadership: &Leadership,
        view: &PayloadView,
        tasks: ObjectTasks,
    ) -> Result<bool, WorkError> {
        let context = self.context.clone();
        let ObjectTasks { abandon, mut release, delete, rewrite, .. } = tasks;
        context.commit_for(&abandon, Change::Abandon).await?;
        if !abandon.is_empty() {
            leadership.survey_within(LATE_WRITE_MAX);
        }
        let hellos = if release.is_empty() && delete.is_empty() { Vec::new() } else { context.hellos().await };

        let seen = hellos.iter().map(|hello| hello.bucket.as_ref().map_or(0, |bucket| bucket.claim_seen));
        let voters = context.node.membership().membership().voter_ids().count();
        let can_all_read = 2 * (hellos.len() + 1) > voters && seen.into_iter().all(|id| id == leadership.claim.id);
        if !can_all_read || !matches!(context.tiering(), Tiering::After(_)) {
            release.clear();
        }
        context.commit_for(&release, Change::Release).await?;

        let oldest_view = hellos.iter().map(|hello| hello.oldest_view).fold(context.store.oldest_view(), u64::min);
        let delete: Vec<_> = delete.into_iter().filter(|&(_, since)| since <= oldest_view).map(|(id, _)| id).collect();
        if !delete.is_empty() {
            context.confirm(leadership).await?;
            context.bucket.delete_objects(&delete).await?;
            context.commit_for(&delete, Change::Forget).await?;
        }
        let has_rewritten = self.rewrite(leadership, view, rewrite).await?;
        Ok(has_rewritten || [abandon, release, delete].iter().any(|ids| !ids.is_empty()))
    }

    /// Each into one new object, so that one which cannot be read holds up no other. Returns whether any was.
    async fn rewrite(
        &mut self,
        leadership: &Leadership,
        view: &PayloadView,
        objects: Vec<(u64, bool)>,
    ) -> Result<bool, WorkError> {
        let context = self.context.clone();
        let mut groups = Vec::new();
        for &(id, is_packed) in &objects {
            groups.push(Group { rows: context.read_view(view, move |view| view.contents(id)).await?, is_packed });
        }
        let mut has_rewritten = false;
        for ((id, _), outcome) in objects.into_iter().zip(upload(&context, leadership, view, groups).await?) {
            match outcome.as_ref().map_err(bucket_error) {
                Err(Some(error @ (BucketError::Missing { .. } | BucketError::Damaged { .. }))) => {
                    self.unreadable.insert(id, (error.clone(), Instant::now()));
                    leadership.survey_within(REWRITE_RETRY_PAUSE);
                }
                _ => has_rewritten = outcome.map(|()| true)?,
            }
        }
        Ok(has_rewritten)
    }

    /// Returns whether the round has more to do.
    async fn go_on_with_round(&mut self, leadership: &Leadership) -> Result<bool, WorkError> {
        let context = self.context.clone();
        let (totals, tiering) = (context.totals(), context.tiering());
        let interval = match tiering {
            // After a restore, payloads are cold before they are packed.
            Tiering::After(age) if totals.bytes > 0 => (age / 8).clamp(PACK_INTERVAL_MIN, PACK_INTERVAL_MAX),
            Tiering::Never if totals.cold_bytes > 0 => REWRITE_RETRY_PAUSE,
            _ => {
                self.round = None;
                return Ok(false);
            }
        };
        let since = self.last_round.map_or(Duration::MAX, |at| at.elapsed());
        let is_hurried = async || {
            let may_hurry = since >= PACK_INTERVAL_MIN && totals.bytes > totals.cold_bytes && tiering != Tiering::Never;
            std::io::Result::Ok(may_hurry && context.is_short_of_space().await?)
        };
        if self.round.is_none() && since < interval && !is_hurried().await? {
            return Ok(false);
        }
        let start = self.round.take().unwrap_or([0; _]);
        self.last_round = Some(Instant::now());
        let view = context.store.payload_view();
        if tiering == Tiering::Never {
            let (rows, rest) = context.read_view(&view, move |view| view.cold(&start)).await?;
            self.round = rest;
            recall(&context, &view, rows).await?;
        } else {
            let cold_before = context.cold_before().await?;
            let (rows, rest) = context.read_view(&view, move |view| view.unpacked(&start, cold_before)).await?;
            // Before it can fail, so that the rest of the round goes on without these.
            self.round = rest;
            let [rows, _] = context.spare_recent_text(&view, rows).await?;
            let groups = group(rows, true, context.bucket.object_bytes);
            upload(&context, leadership, &view, groups).await?.into_iter().collect::<Result<(), _>>()?;
        }
        Ok(self.round.is_some())
    }
}

impl ObjectTasks {
    fn count(&mut self, object: &BucketObject) {
        self.count += 1;
        if object.stale_since > 0 && !object.is_missing {
            self.scrubbed = self.scrubbed.min(object.stale_since - 1);
        }
    }
}

/// Sends cold payloads through the log again, so that every member keeps them.
async fn recall(
    context: &BucketContext,
    view: &PayloadView,
    rows: Vec<pombal_store::LargeRow>,
) -> Result<(), WorkError> {
    let mut payloads = view.reader(Some(context.bucket.clone()), &rows);
    let mut append = Append::default();
    let mut bytes = 0;
    let count = rows.len();
    for (number, row) in (1..).zip(rows) {
        let message = payloads.next().await?.unwrap_or_default();
        let row =
            NewRow { message, is_recalled: true, ..context.read_view(view, move |view| view.new_row(&row)).await? };
        bytes += prost::Message::encoded_len(&row) + 8;
        append.rows.push(row);
        if bytes >= PROPOSAL_BYTES || number == count {
            if context.presence.disk_pressure() > 0 {
                return Err(BucketError::NoRoom.into());
            }
            context.leader.propose_as_leader(Kind::Append(std::mem::take(&mut append))).await?;
            bytes = 0;
        }
    }
    Ok(())
}

impl BucketJob for TendObjects {
    const NAME: &'static str = "tend objects";
    const RETRY_PAUSE: Duration = Duration::from_secs(2);

    async fn step(&mut self) -> Result<Worked, WorkError> {
        let context = self.context.clone();
        let Some(leadership) = context.state.leadership() else {
            self.unreadable.clear();
            return Ok(Worked::Nothing);
        };
        let applied = context.applied();
        let mut has_worked = false;
        if self.settled_at == Some(applied.changed_at) {
            leadership.backup.lock().objects_scrubbed = applied.index;
        } else {
            let view = context.store.payload_view();
            let tasks = self.find_tasks(&leadership, &view).await?;
            self.settled_at = (tasks.count == 0).then_some(applied.changed_at);
            leadership.backup.lock().objects_scrubbed = tasks.scrubbed;
            has_worked = self.do_chores(&leadership, &view, tasks).await?;
        }
        has_worked |= self.go_on_with_round(&leadership).await?;
        match self.unreadable.values().next() {
            _ if has_worked => Ok(Worked::More),
            Some((error, _)) => Err(error.clone().into()),
            None => Ok(Worked::Nothing),
        }
    }
}
