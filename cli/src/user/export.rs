//! `pombal channel export`.

use std::{
    io::BufWriter,
    path::{Path, PathBuf},
};

use anyhow::Context;
use clap::Args;
use pombal_client::{AllRows, Client, Row};
use pombal_proto::{
    archive::ExportedRow,
    export::{Record, Writer},
};
use serde_json::json;
use tempfile::NamedTempFile;
use tokio::task::block_in_place;

use super::channel_id::ChannelId;
use super::session::{Session, open_channel};
use crate::terminal::say_json;

#[derive(Args)]
pub struct Export {
    id: ChannelId,
    /// Write every row to this file instead, as it was signed: files too, and still encrypted
    #[arg(long, value_name = "FILE")]
    archive: Option<PathBuf>,
}

impl Export {
    pub async fn run(self, session: &Session, client: &Client) -> anyhow::Result<()> {
        let channel = open_channel(client, &self.id).await?;
        let Some(path) = self.archive else {
            let mut all = channel.all_messages().await?;
            while let Some(messages) = all.next().await? {
                block_in_place(|| messages.iter().try_for_each(say_json))?;
            }
            return all.ensure_whole();
        };
        if path.exists() {
            session.confirm(&format!("{path:?} exists, and will be replaced."))?;
        }
        let mut all = channel.all_rows().await?;
        let rows = write_archive(&mut all, &path).await.with_context(|| format!("{path:?} was not written"))?;
        session.print(format!("Wrote {rows} rows to {path:?}"), &json!({ "rows": rows }))?;
        all.ensure_whole()
    }
}

/// The file appears only once it is whole.
async fn write_archive(all: &mut AllRows, path: &Path) -> anyhow::Result<usize> {
    let draft = NamedTempFile::new_in(std::path::absolute(path)?.parent().unwrap_or(path))?;
    let (mut writer, mut count) = (Writer::new(BufWriter::new(draft.as_file()))?, 0);
    while let Some(rows) = all.next().await? {
        count += rows.len();
        let exported = |Row { message, stored_at, .. }| {
            Record::Row(ExportedRow {
                message: message.bytes,
                stored_at: stored_at.map(u64::cast_signed),
                unverified: false,
            })
        };
        block_in_place(|| rows.into_iter().try_for_each(|row| writer.write(exported(row))))?;
    }
    block_in_place(|| writer.finish()?.get_ref().sync_all())?;
    draft.persist(path)?;
    Ok(count)
}
