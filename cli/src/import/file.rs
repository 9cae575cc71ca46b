//! An import from an export. The whole file is checked before anything is written.

use std::{
    collections::{HashMap, HashSet},
    fs::File,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    io::{self, BufReader, Seek},
    path::Path,
};

use anyhow::{Context, anyhow};
use futures::{StreamExt, stream};
use pombal_proto::{
    Message,
    archive::{DumpRequest, ExportedRow, NewRow, TombstoneRecord, dump_request::Rows},
    export::{Reader, Record, Unreadable},
};
use tokio::task::block_in_place;

use super::{Importer, Tally, progress::Progress};
use crate::commands::audit::Reason;

const BATCH_BYTES: u64 = 1 << 20;
const BATCHES_AT_ONCE: usize = 4;

#[derive(Default)]
struct Batch {
    tombstones: Vec<TombstoneRecord>,
    rows: Vec<ExportedRow>,
    bytes: u64,
}

/// `-` is standard input. `allow` is asked if the export would erase rows that are here or add blocks, with the number of
/// those rows and with the blocks.
pub async fn run(
    importer: &Importer,
    path: &Path,
    allow: impl FnOnce(usize, &[String]) -> anyhow::Result<()>,
) -> anyhow::Result<Tally> {
    let mut file = block_in_place(|| open(path))?;
    let unreadable = |cause: Unreadable| anyhow!("nothing was imported from {path:?}: {cause}");
    let Contents { length, losing, tombstones, blocks } =
        block_in_place(|| check(importer, &file)).map_err(unreadable)?;
    if let Some(stream) = losing.filter(|_| !importer.options.may_drop_expired) {
        return Err(importer.refusal_to_lose_rows(&stream));
    }

    let doomed = count_covered(importer, &tombstones).await?;
    if doomed > 0 || !blocks.is_empty() {
        allow(doomed, &blocks)?;
    }
    if (!tombstones.is_empty() || !blocks.is_empty()) && !importer.options.is_dry_run {
        let detail = format!("{path:?}, which erases {doomed} rows and blocks {blocks:?}");
        Reason::default().record(&importer.operator, "import", &detail).await?;
    }

    file.rewind()?;
    let progress = Progress::start(0, length);
    let mut tally = Tally::default();
    let mut reader = Some(Reader::new(BufReader::new(file))?);
    let batches = std::iter::from_fn(|| block_in_place(|| next_batch(importer, &mut reader)).transpose());
    // A tombstone removes a row that has overtaken it, so the order does not matter.
    let mut stored = stream::iter(batches).map(async |batch| store(importer, batch?).await).buffered(BATCHES_AT_ONCE);
    while let Some((part, bytes)) = stored.next().await.transpose()? {
        tally.absorb(part);
        progress.advance(bytes);
    }
    // Last, since a block would keep out the rows that its stream had by then.
    for subject in blocks.into_iter().filter(|_| !importer.options.is_dry_run) {
        importer.operator.set_blocked(subject, true).await?;
    }
    Ok(tally)
}

/// What cannot be read twice is first copied to a temporary file.
fn open(path: &Path) -> anyhow::Result<File> {
    let mut input: Box<dyn io::Read> = match path.to_str() {
        Some("-") => Box::new(io::stdin()),
        _ => match File::open(path).with_context(|| format!("cannot read {path:?}"))? {
            file if file.metadata()?.is_file() => return Ok(file),
            pipe => Box::new(pipe),
        },
    };
    let mut copy = tempfile::tempfile().context("cannot make a temporary file; check TMPDIR")?;
    io::copy(&mut input, &mut copy).with_context(|| format!("cannot copy {path:?} to a temporary file in TMPDIR"))?;
    copy.rewind()?;
    Ok(copy)
}

/// The hash of a tombstone's place and author, since there may be millions.
fn mark(stream: &str, partition: u32, timestamp: u64, sequence: u32, author: &[u8]) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one((stream, partition, timestamp, sequence, author))
}

struct Contents {
    length: u64,
    /// A stream that would lose rows to retention.
    losing: Option<String>,
    /// The marks of each stream's tombstones.
    tombstones: HashMap<String, HashSet<u64>>,
    /// The streams and owners that it blocks and the cluster does not. None if only some streams are wanted.
    blocks: Vec<String>,
}

async fn count_covered(importer: &Importer, tombstones: &HashMap<String, HashSet<u64>>) -> anyhow::Result<usize> {
    let has_rows =
        |id: &&String| importer.inventory.stream(id).is_some_and(|it| it.totals.unwrap_or_default().rows > 0);
    let mut count = 0;
    for stream in tombstones.keys().filter(has_rows) {
        let request =
            DumpRequest { stream_ids: vec![stream.clone()], rows: Rows::WithoutMessages.into(), ..Default::default() };
        let (_, mut pages) = importer.operator.dump(request).await?;
        while let Some(page) = pages.next().await? {
            let is_covered = |row: &&NewRow| {
                let mut authors = row.index.iter().flat_map(|index| [&[][..], &index.signer, &index.publisher]);
                authors.any(|author| {
                    tombstones[stream].contains(&mark(stream, row.partition, row.timestamp, row.sequence, author))
                })
            };
            count += page.rows.iter().filter(is_covered).count();
        }
    }
    Ok(count)
}

fn check(importer: &Importer, file: &File) -> Result<Contents, Unreadable> {
    let mut tombstones = HashMap::<_, HashSet<_>>::new();
    let mut reader = Reader::new(BufReader::new(file))?;
    let mut losing = None;
    let mut blocks = Vec::new();
    while let Some(record) = reader.read()? {
        if let Record::Tombstone(TombstoneRecord { stream_id, partition, timestamp, sequence, author, .. }) = &record
            && importer.wants(stream_id)
        {
            tombstones
                .entry(stream_id.clone())
                .or_default()
                .insert(mark(stream_id, *partition, *timestamp, *sequence, author));
        } else if let Record::Blocked(subject) = &record {
            let is_new = importer.options.streams.is_empty() && !importer.inventory.blocked.contains(subject);
            blocks.extend(is_new.then(|| subject.clone()));
        } else if let (None, Record::Row(row)) = (&losing, record)
            && let Ok(Message { part, timestamp, .. }) = Message::parse(row.message)
            && importer.wants(part.stream.as_str())
            && timestamp < importer.cutoff(part.stream.as_str())
        {
            losing = Some(part.stream.to_string());
        }
    }
    Ok(Contents { length: reader.offset(), losing, tombstones, blocks })
}

fn next_batch(importer: &Importer, unread: &mut Option<Reader<BufReader<File>>>) -> anyhow::Result<Option<Batch>> {
    let Some(mut reader) = unread.take() else { return Ok(None) };
    let mut batch = Batch::default();
    let start = reader.offset();
    let is_wanted = |row: &ExportedRow| {
        importer.options.streams.is_empty()
            || Message::parse(row.message.clone()).is_ok_and(|message| importer.wants(message.part.stream.as_str()))
    };
    while batch.bytes < BATCH_BYTES {
        match reader.read().context("the file has changed since it was checked")? {
            None => return Ok(Some(batch)),
            Some(Record::Row(row)) => batch.rows.extend(Some(row).filter(is_wanted)),
            Some(Record::Blocked(_) | Record::CompleteAt(_)) => {}
            Some(Record::Tombstone(tombstone)) => {
                batch.tombstones.extend(Some(tombstone).filter(|it| importer.wants(&it.stream_id)))
            }
        }
        batch.bytes = reader.offset() - start;
    }
    *unread = Some(reader);
    Ok(Some(batch))
}

async fn store(importer: &Importer, Batch { tombstones, rows, bytes }: Batch) -> anyhow::Result<(Tally, u64)> {
    if !importer.options.is_dry_run {
        importer.operator.erase(tombstones.clone()).await?;
    }
    let mut tally = importer.store(rows, None).await?;
    tombstones.iter().for_each(|tombstone| tally.stream(&tombstone.stream_id).tombstones += 1);
    Ok((tally, bytes))
}
