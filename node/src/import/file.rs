//! An import from an export. The whole file is checked before anything is written.

use std::{
    fs::File,
    io::{self, BufReader, Seek},
    path::Path,
};

use anyhow::{Context, anyhow};
use futures::{StreamExt, stream};
use pombal_proto::{
    Message,
    archive::{ExportedRow, Grave},
    export::{Reader, Record, Unreadable},
};
use tokio::task::block_in_place;

use super::{Importer, Tally, progress::Progress};

const BATCH_BYTES: u64 = 1 << 20;
const BATCHES_AT_ONCE: usize = 4;

#[derive(Default)]
struct Batch {
    graves: Vec<Grave>,
    rows: Vec<ExportedRow>,
    bytes: u64,
}

/// `-` is standard input.
pub async fn run(importer: &Importer, path: &Path) -> anyhow::Result<Tally> {
    let mut file = block_in_place(|| open(path))?;
    let unreadable = |cause: Unreadable| anyhow!("nothing was imported from {path:?}: {cause}");
    let (length, losing) = block_in_place(|| check(importer, &file)).map_err(unreadable)?;
    if let Some(stream) = losing.filter(|_| !importer.options.may_drop_expired) {
        return Err(importer.refusal_to_lose_rows(&stream));
    }

    file.rewind()?;
    let (progress, mut tally) = (Progress::start(0, length), Tally::default());
    let mut reader = Some(Reader::new(BufReader::new(file))?);
    let batches = std::iter::from_fn(|| block_in_place(|| next_batch(importer, &mut reader)).transpose());
    // A tombstone removes a row that has overtaken it, so the order does not matter.
    let mut stored = stream::iter(batches).map(async |batch| store(importer, batch?).await).buffered(BATCHES_AT_ONCE);
    while let Some((part, bytes)) = stored.next().await.transpose()? {
        tally.absorb(part);
        progress.advance(bytes);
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

/// The file's length, and a stream that would lose rows to retention.
fn check(importer: &Importer, file: &File) -> Result<(u64, Option<String>), Unreadable> {
    let (mut reader, mut losing) = (Reader::new(BufReader::new(file))?, None);
    while let Some(record) = reader.read()? {
        if let (None, Record::Row(row)) = (&losing, record)
            && let Ok(Message { part, timestamp, .. }) = Message::parse(row.message)
            && importer.wants(part.stream.as_str())
            && timestamp < importer.cutoff(part.stream.as_str())
        {
            losing = Some(part.stream.to_string());
        }
    }
    Ok((reader.offset(), losing))
}

fn next_batch(importer: &Importer, unread: &mut Option<Reader<BufReader<File>>>) -> anyhow::Result<Option<Batch>> {
    let Some(mut reader) = unread.take() else { return Ok(None) };
    let (mut batch, start) = (Batch::default(), reader.offset());
    let is_wanted = |row: &ExportedRow| {
        importer.options.streams.is_empty()
            || Message::parse(row.message.clone()).is_ok_and(|message| importer.wants(message.part.stream.as_str()))
    };
    while batch.bytes < BATCH_BYTES {
        match reader.read().context("the file has changed since it was checked")? {
            None => return Ok(Some(batch)),
            Some(Record::Row(row)) => batch.rows.extend(Some(row).filter(is_wanted)),
            Some(Record::Tombstone(grave)) => {
                batch.graves.extend(Some(grave).filter(|it| importer.wants(&it.stream_id)))
            }
        }
        batch.bytes = reader.offset() - start;
    }
    *unread = Some(reader);
    Ok(Some(batch))
}

async fn store(importer: &Importer, Batch { graves, rows, bytes }: Batch) -> anyhow::Result<(Tally, u64)> {
    if !importer.options.is_dry_run {
        importer.operator.erase(graves.clone()).await?;
    }
    let mut tally = importer.store(rows, None).await?;
    graves.iter().for_each(|grave| tally.stream(&grave.stream_id).tombstones += 1);
    Ok((tally, bytes))
}
