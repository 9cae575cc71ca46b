//! `pombal export`.

use std::{
    fs::File,
    io::{self, BufWriter, IsTerminal, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, bail, ensure};
use clap::Args;
use pombal_cluster::Pages;
use pombal_node::{clock, config::Config};
use pombal_proto::{
    StreamId,
    archive::{DumpRequest, ExportedRow, dump_request::Rows},
    export::{Record, Writer},
};
use tokio::task::block_in_place;

use super::audit::Reason;
use crate::terminal::remark;

#[derive(Args)]
pub struct Export {
    /// A new file, or - for standard output
    #[arg(default_value = "-")]
    file: PathBuf,
    /// Only this stream; may be repeated
    #[arg(long = "stream", value_name = "ID")]
    streams: Vec<StreamId>,
    /// Leave the rows out: for `pombal restore --erasures`
    #[arg(long)]
    tombstones_only: bool,
    #[command(flatten)]
    reason: Reason,
}

impl Export {
    pub async fn run(self, config: Config) -> anyhow::Result<()> {
        let file = &self.file;
        let is_piped = self.file == Path::new("-");
        ensure!(!is_piped || !io::stdout().is_terminal(), "an export is binary; name a file, or pipe it");
        ensure!(!file.is_file(), "{file:?} exists already; name a new file");
        let stream_ids: Vec<_> = self.streams.iter().map(|id| id.canonical().to_string()).collect();
        let rows = if self.tombstones_only { Rows::None } else { Rows::Whole };
        let request =
            DumpRequest { stream_ids: stream_ids.clone(), tombstones: true, rows: rows.into(), ..Default::default() };
        let operator = config.operator()?;
        if !self.tombstones_only {
            let names = if stream_ids.is_empty() { "all streams".to_owned() } else { stream_ids.join(", ") };
            self.reason.record(&operator, "export", &format!("to {file:?}: {names}")).await?;
        }
        let started_at = clock::now_millis();
        let (inventory, pages) = operator.dump(request).await?;
        if let Some(unknown) = stream_ids.iter().find(|id| inventory.stream(id).is_none()) {
            bail!("this provider holds no stream {unknown:?}; see `pombal streams`");
        }

        // Blocks are the provider's own affair, and no part of one stream's history.
        let mut first = Vec::new();
        if stream_ids.is_empty() {
            first.push(Record::CompleteAt(started_at));
            first.extend(inventory.blocked.iter().cloned().map(Record::Blocked));
        }
        let unwritable = || format!("cannot write {file:?}");
        let (rows, tombstones) = if is_piped {
            write(first, pages, io::stdout()).await?
        } else if file.exists() {
            write(first, pages, File::options().write(true).open(file).with_context(unwritable)?).await?
        } else {
            // It gets its name only when it is whole.
            let folder = std::path::absolute(file)?.with_file_name("");
            let mut draft = tempfile::NamedTempFile::new_in(folder).with_context(unwritable)?;
            let counts = write(first, pages, &mut draft).await?;
            draft.as_file().sync_all().with_context(unwritable)?;
            draft.persist_noclobber(file).with_context(unwritable)?;
            counts
        };
        remark(format!("Exported {rows} rows and {tombstones} tombstones of {} streams.", inventory.streams.len()));
        Ok(())
    }
}

/// Returns the numbers of rows and of tombstones.
async fn write(first: Vec<Record>, mut pages: Pages, out: impl Write) -> anyhow::Result<(usize, usize)> {
    // Not an `io::Error`, which a closed pipe would turn into a success.
    let unwritten = |cause: io::Error| anyhow::anyhow!("the export is incomplete: {cause}");
    let mut writer = Writer::new(BufWriter::new(out)).map_err(unwritten)?;
    block_in_place(|| first.into_iter().try_for_each(|record| writer.write(record))).map_err(unwritten)?;
    let mut rows = 0;
    let mut tombstones = 0;
    while let Some(page) = pages.next().await? {
        (rows, tombstones) = (rows + page.rows.len(), tombstones + page.tombstones.len());
        let exported = page.rows.into_iter().map(|row| {
            let index = row.index.unwrap_or_default();
            Record::Row(ExportedRow { message: row.message, stored_at: index.stored_at, unverified: index.unverified })
        });
        let mut records = page.tombstones.into_iter().map(Record::Tombstone).chain(exported);
        block_in_place(|| records.try_for_each(|record| writer.write(record))).map_err(unwritten)?;
    }
    writer.finish().map_err(unwritten)?;
    Ok((rows, tombstones))
}
