//! An import from a running Pombo or plain Streamr node. Each partition is copied one window of time after another.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, HashSet},
    fs,
    io::{self, Write},
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, bail, ensure};
use backon::{ExponentialBuilder, Retryable};
use futures::{StreamExt, TryStreamExt, stream};
use pombal_client::history::{
    Failure, Format, Limits, Line, OVERLAP_MILLIS, Page, Pager, Place, Source, Wanted, after,
};
use pombal_proto::{Message, StreamId, StreamPart, archive::ExportedRow, keccak256, limits::TIMESTAMP_MAX};
use serde::{Deserialize, Serialize};
use tokio::task::block_in_place;

use super::{Importer, Tally, missing::Seen, progress::Progress};

const ANSWER_BYTES_MAX: usize = 16 << 20;
const ANSWER_TIME_MAX: Duration = Duration::from_secs(3600);
/// About half a minute in all.
const RETRY: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(40))
    .with_max_delay(Duration::from_secs(5))
    .with_max_times(11);
/// The first question is retried less, so that a mistyped URL fails soon.
const FIRST_QUESTION_RETRY: ExponentialBuilder = RETRY.with_max_times(3);
const PARTITIONS_AT_ONCE: usize = 4;
const FIRST_WINDOW_MILLIS: i64 = 86_400_000;
/// A window that held fewer rows is followed by a wider one.
const WINDOW_ROWS: usize = 4096;
const WINDOW_MILLIS_MIN: i64 = 6 * OVERLAP_MILLIS;
/// Rows remembered so that the overlap does not send them twice. Past that they are only counted twice.
const REMEMBERED_ROWS_MAX: usize = 200_000;
/// A row that came here so shortly before the import may not have been readable at the node yet.
const SETTLING_MILLIS: u64 = 10_000;
const SAVE_INTERVAL: Duration = Duration::from_secs(1);

/// How far an import has got. It is kept in a file until the import is complete.
#[derive(Default, Serialize, Deserialize)]
struct State {
    source: String,
    cluster: String,
    /// For each partition, the first place that is not in yet.
    cursors: BTreeMap<String, Place>,
    /// For each partition, the last place that was passed over. A run that goes on from its cursor must report it too.
    #[serde(default)]
    crowded: BTreeMap<String, Place>,
    bytes: u64,
    tally: Tally,
}

pub struct Outcome {
    pub tally: Tally,
    /// The partitions that could not be copied, and why.
    pub failures: BTreeMap<String, String>,
    pub has_stamps: bool,
    pub seen: Seen,
}

struct Copier<'a> {
    importer: &'a Importer,
    pager: Pager,
    state: RefCell<State>,
    seen: RefCell<Seen>,
    state_file: &'a Path,
    saved_at: Cell<Instant>,
}

/// For a node that may be silent for this long.
pub fn limits(silence: Duration) -> Limits {
    Limits { bytes: ANSWER_BYTES_MAX, silence, time: ANSWER_TIME_MAX }
}

async fn retry<T, F: Future<Output = Result<T, Failure>>>(attempt: impl FnMut() -> F) -> Result<T, Failure> {
    attempt.retry(RETRY).when(Failure::is_transient).await
}

/// With its cure, where the command line has one.
fn describe(failure: &Failure) -> String {
    match failure {
        Failure::Private => {
            format!(
                "{failure}; pass a --key-file that may read it, or run the old node on loopback with signed reads off"
            )
        }
        Failure::KeyRefused(status) => format!(
            "it refuses the key of --key-file ({status}); check that this account may read the stream, and this machine's clock"
        ),
        _ => failure.to_string(),
    }
}

/// `partitions` overrides every stream's count. A stream that the catalog does not know needs it.
pub async fn run(
    importer: &Importer,
    source: Source,
    state_file: &Path,
    partitions: Option<u32>,
) -> anyhow::Result<Outcome> {
    let parts = wanted_parts(importer, partitions)?;
    let capabilities = match (|| source.capabilities()).retry(FIRST_QUESTION_RETRY).await {
        Ok(capabilities) => capabilities,
        Err(cause) => bail!("cannot read from {}: {cause}; check --from", source.url.as_str()),
    };
    let state = load_state(importer, &source, state_file).await?.into();
    let copier = Copier {
        importer,
        pager: Pager::new(source, capabilities),
        state,
        seen: RefCell::default(),
        state_file,
        saved_at: Instant::now().into(),
    };

    let surveys = stream::iter(&parts).map(async |part| (part, copier.survey(part).await));
    let mut failures = BTreeMap::new();
    let mut todo = Vec::new();
    let mut total = 0;
    for (part, survey) in surveys.buffered(PARTITIONS_AT_ONCE).collect::<Vec<_>>().await {
        match survey {
            Ok(Survey { has_expired: true, .. }) if !importer.options.may_drop_expired => {
                return Err(importer.refusal_to_lose_rows(part.stream.as_str()));
            }
            Ok(Survey { newest, bytes, .. }) => {
                todo.push((part, newest));
                total += bytes;
            }
            Err(failure) => _ = failures.insert(part.to_string(), describe(&failure)),
        }
    }

    copier.save()?;
    let progress = Progress::start(copier.state.borrow().bytes, total);
    let copies =
        stream::iter(todo).map(async |(part, newest)| anyhow::Ok((part, copier.copy(part, newest, &progress).await?)));
    let copied = copies.buffer_unordered(PARTITIONS_AT_ONCE).try_collect::<Vec<_>>().await;
    copier.save()?;
    let copied = copied?;
    let mut tally = copier.end_run(&copied)?;
    failures.extend(copied.into_iter().filter_map(|(part, failure)| Some((part.to_string(), describe(&failure?)))));
    let has_stamps = copier.pager.has_metadata();
    parts.iter().for_each(|part| _ = tally.stream(part.stream.as_str()));
    Ok(Outcome { tally, failures, has_stamps, seen: copier.seen.take() })
}

fn wanted_parts(importer: &Importer, partitions: Option<u32>) -> anyhow::Result<Vec<StreamPart>> {
    let facts = |id: &str| importer.facts(id).filter(|facts| facts.exists);
    let mut streams = importer.options.streams.clone();
    if streams.is_empty() {
        let listed = importer.inventory.streams.iter().map(|listing| listing.stream_id.as_str());
        streams.extend(
            listed.filter(|id| facts(id).is_some_and(|it| it.assigned)).filter_map(|id| id.parse::<StreamId>().ok()),
        );
        if let Some(gap) = importer.search_gap.as_ref().filter(|_| streams.is_empty()) {
            bail!("no stream is known yet, since {gap}; see `pombal doctor`, or pass --stream");
        }
        ensure!(
            !streams.is_empty(),
            "no stream is assigned to this provider yet; see `pombal streams`, or pass --stream"
        );
    }
    let mut parts = Vec::new();
    for stream in streams {
        let Some(count) = partitions.or(facts(stream.as_str()).map(|facts| facts.partitions)) else {
            bail!("{stream} has never been assigned to this provider; assign it, or pass --partitions");
        };
        parts.extend((0..count).map(|partition| stream.part(partition)));
    }
    Ok(parts)
}

async fn load_state(importer: &Importer, source: &Source, file: &Path) -> anyhow::Result<State> {
    let cluster = importer.operator.status().await?.cluster_id.map(|id| id.to_string()).unwrap_or_default();
    let fresh = State { source: source.url.as_str().to_owned(), cluster, ..State::default() };
    let saved: State = match fs::read(file) {
        _ if importer.options.is_dry_run => return Ok(fresh),
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(fresh),
        bytes => serde_json::from_slice(&bytes?)
            .with_context(|| format!("{file:?} is no import's state; remove it, or pass --state"))?,
    };
    if (&saved.source, &saved.cluster) != (&fresh.source, &fresh.cluster) {
        return Ok(fresh);
    }
    let _ = writeln!(io::stderr(), "Going on from {file:?}. Remove it to read everything again.");
    Ok(saved)
}

struct Survey {
    newest: Option<i64>,
    bytes: u64,
    has_expired: bool,
}

impl Copier<'_> {
    fn save(&self) -> anyhow::Result<()> {
        let file = self.state_file;
        if !self.importer.options.is_dry_run {
            let text = serde_json::to_vec(&*self.state.borrow())?;
            let write = || pombal_client::files::replace(file, &text);
            block_in_place(write).with_context(|| format!("cannot write {file:?}; name another place with --state"))?;
        }
        self.saved_at.set(Instant::now());
        Ok(())
    }

    /// The next run counts from zero. It reads the finished partitions again, since the node may have more by then.
    fn end_run(&self, copied: &[(&StreamPart, Option<Failure>)]) -> anyhow::Result<Tally> {
        let mut state = self.state.borrow_mut();
        for (part, _) in copied.iter().filter(|(_, failure)| matches!(failure, None | Some(Failure::Crowded(_)))) {
            state.cursors.remove(&part.to_string());
            state.crowded.remove(&part.to_string());
        }
        state.bytes = 0;
        let (tally, is_complete) = (std::mem::take(&mut state.tally), state.cursors.is_empty());
        drop(state);
        let file = self.state_file;
        match is_complete && !self.importer.options.is_dry_run {
            true => fs::remove_file(file).with_context(|| format!("cannot remove {file:?}"))?,
            false => self.save()?,
        }
        Ok(tally)
    }

    async fn survey(&self, part: &StreamPart) -> Result<Survey, Failure> {
        let source = &self.pager.source;
        let newest = retry(|| source.newest(part)).await?;
        let expired_until = self.importer.cutoff(part.stream.as_str()).cast_signed() - 1;
        let has_any_expired = async || {
            let raw = source.range(part, (0, 0), expired_until, Format::Raw).await?;
            Ok(!raw.lines.is_empty() || self.read(part, (0, 0), expired_until, true).await?.next.is_some())
        };
        let has_expired = expired_until >= 0 && retry(has_any_expired).await?;
        // It is good only for showing progress, so a failure does not matter.
        let summary = if newest.is_some() { source.summary(part).await.unwrap_or_default() } else { None };
        Ok(Survey { newest, bytes: summary.map_or(0, |summary| summary.total_bytes), has_expired })
    }

    async fn read(&self, part: &StreamPart, from: Place, to: i64, is_lenient: bool) -> Result<Page, Failure> {
        self.pager.page(part, (from, to), Wanted::StampedMessages, is_lenient).await
    }

    /// Returns how the source failed, if it did. An error is the cluster's, and ends the whole import.
    async fn copy(
        &self,
        part: &StreamPart,
        newest: Option<i64>,
        progress: &Progress,
    ) -> anyhow::Result<Option<Failure>> {
        let mut from = self.state.borrow().cursors.get(&part.to_string()).copied().unwrap_or_default();
        // What is published from now on reaches us live. Without an end, a busy partition would never be done.
        let end = newest.unwrap_or(0).clamp(self.importer.started_at.cast_signed(), TIMESTAMP_MAX) + OVERLAP_MILLIS;
        // After a resumed start, a row of a clock that ran ahead may have been shown only to the earlier run.
        let first_compared = if from == (0, 0) { 0 } else { from.0.saturating_add(OVERLAP_MILLIS).cast_unsigned() };
        let mut done_until = from.0.max(self.importer.cutoff(part.stream.as_str()).cast_signed());
        let mut width = if newest.is_some() { FIRST_WINDOW_MILLIS } else { end };
        let mut rows_in_window = 0;
        let mut recent = HashSet::new();
        let window_end = |start: i64, width| start.saturating_add(width).min(end);
        let mut to = window_end(done_until, width);
        while from.0 <= end {
            let attempts = Cell::new(0);
            let attempt = || self.read(part, from, to, attempts.replace(attempts.get() + 1) >= 2);
            let mut tally = Tally::default();
            let mut bytes = 0;
            match retry(attempt).await {
                Err(Failure::Crowded(place)) => {
                    self.state.borrow_mut().crowded.insert(part.to_string(), place);
                    from = after(place);
                }
                Err(failure) => return Ok(Some(failure)),
                Ok(Page { rows, next: Some(next), .. }) => {
                    for row in &rows {
                        if let Ok(message) = Message::parse(row.message.clone()) {
                            self.seen.borrow_mut().add(part, row.place, &message.publisher);
                        }
                    }
                    let new = rows.into_iter().filter(|row| recent.insert((row.place.0, keccak256(&row.message))));
                    let exported =
                        |Line { message, stored_at, .. }| ExportedRow { message, stored_at, unverified: false };
                    let new: Vec<_> = block_in_place(|| new.map(exported).collect());
                    bytes = new.iter().map(|row| row.message.len() as u64).sum();
                    (from, rows_in_window) = (next, rows_in_window + new.len());
                    let is_crowded = recent.len() > REMEMBERED_ROWS_MAX;
                    recent.retain(|&(timestamp, _)| !is_crowded && timestamp >= from.0 - OVERLAP_MILLIS);
                    // The node goes on preparing an answer that we have stopped reading.
                    if bytes > ANSWER_BYTES_MAX as u64 / 2 {
                        width = (width / 4).max(WINDOW_MILLIS_MIN);
                        to = to.min(window_end(done_until.max(from.0), width));
                    }
                    tally = self.importer.store(new, Some((part.stream.clone(), part.partition))).await?;
                }
                Ok(_) => {
                    if std::mem::take(&mut rows_in_window) < WINDOW_ROWS {
                        width = width.saturating_mul(4);
                    }
                    (done_until, from) = (to, (if to == end { end + 1 } else { to - OVERLAP_MILLIS }, 0));
                    to = window_end(done_until, width);
                }
            }
            progress.advance(bytes);
            self.record(part, from, tally, bytes)?;
        }
        let crowded = self.state.borrow().crowded.get(&part.to_string()).copied();
        if crowded.is_none() {
            self.seen
                .borrow_mut()
                .finish(part, first_compared..self.importer.started_at.saturating_sub(SETTLING_MILLIS));
        }
        Ok(crowded.map(Failure::Crowded))
    }

    fn record(&self, part: &StreamPart, cursor: Place, tally: Tally, bytes: u64) -> anyhow::Result<()> {
        let mut state = self.state.borrow_mut();
        state.tally.absorb(tally);
        state.bytes += bytes;
        state.cursors.insert(part.to_string(), cursor);
        drop(state);
        if self.saved_at.get().elapsed() >= SAVE_INTERVAL { self.save() } else { Ok(()) }
    }
}
