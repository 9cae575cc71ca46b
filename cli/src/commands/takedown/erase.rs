//! `pombal erase`. It counts the rows first, and erases them once the operator has agreed.

use anyhow::ensure;
use bytes::Bytes;
use bytesize::ByteSize;
use clap::Args;
use pombal_cluster::Operator;
use pombal_node::config::Config;
use pombal_proto::{
    StreamId,
    archive::{DumpRequest, NewRow, TombstoneRecord, dump_request::Rows},
};

use crate::{
    commands::client::{Point, point},
    terminal::{confirm, remark, say},
};

#[derive(Args)]
pub struct Erase {
    stream: StreamId,
    /// Only in this partition
    #[arg(long, short)]
    partition: Option<u32>,
    /// Only the row here: a timestamp in milliseconds, and a sequence number unless it is 0
    #[arg(long, value_name = "TS[:SEQ]", value_parser = point)]
    at: Option<Point>,
    /// Only the rows that this id published or signed
    #[arg(long, value_name = "0x…", value_parser = user_id)]
    publisher: Option<Bytes>,
    /// Do not ask first
    #[arg(long)]
    yes: bool,
}

fn user_id(text: &str) -> Result<Bytes, &'static str> {
    let bytes = text.trim().strip_prefix("0x").and_then(|digits| hex::decode(digits).ok());
    bytes.filter(|bytes| !bytes.is_empty()).map(Bytes::from).ok_or("write 0x and hex digits")
}

impl Erase {
    fn covers(&self, row: &NewRow) -> bool {
        let is_by = |author: &Bytes| row.index.as_ref().is_some_and(|it| it.publisher == author || it.signer == author);
        self.partition.is_none_or(|partition| partition == row.partition)
            && self.at.is_none_or(|at| {
                (at.timestamp.cast_unsigned(), at.sequence.unwrap_or(0)) == (row.timestamp, row.sequence)
            })
            && self.publisher.as_ref().is_none_or(is_by)
    }

    /// Counts the rows that it covers, and their bytes. With `is_for_real` it erases them too.
    async fn pass(&self, operator: &Operator, stream: &str, is_for_real: bool) -> anyhow::Result<(usize, u64)> {
        let request = DumpRequest {
            stream_ids: vec![stream.to_owned()],
            rows: Rows::WithoutMessages.into(),
            ..Default::default()
        };
        let (inventory, mut pages) = operator.dump(request).await?;
        ensure!(!inventory.streams.is_empty(), "this provider holds no stream {stream:?}; see `pombal streams`");
        let mut count = 0;
        let mut bytes = 0;
        let mut previous = None;
        while let Some(mut page) = pages.next().await? {
            page.rows.retain(|row| self.covers(row));
            count += page.rows.len();
            bytes +=
                page.rows.iter().flat_map(|row| &row.index).map(|index| u64::from(index.message_bytes)).sum::<u64>();
            let tombstone = |NewRow { stream_id, partition, timestamp, sequence, .. }| {
                let author = self.publisher.clone().unwrap_or_default();
                TombstoneRecord { stream_id, partition, timestamp, sequence, author, is_unmatched: false }
            };
            if is_for_real {
                // One tombstone takes every row at its place.
                let tombstones =
                    page.rows.into_iter().map(tombstone).filter(|it| previous.replace(it.clone()).as_ref() != Some(it));
                operator.erase(tombstones.collect()).await?;
            }
        }
        Ok((count, bytes))
    }

    pub async fn run(self, config: Config) -> anyhow::Result<()> {
        let operator = config.operator()?;
        let stream = self.stream.canonical().to_string();
        let (count, bytes) = self.pass(&operator, &stream, false).await?;
        if count == 0 {
            return say(format!("No row of {stream} matches."));
        }
        remark(format!("This erases {count} rows of {stream}, {} in all, for good.", ByteSize(bytes)));
        confirm("erase", self.yes)?;
        let (count, _) = self.pass(&operator, &stream, true).await?;
        say(format!("Erased {count} rows. They leave the disks within erasure.within, or now with `pombal compact`."))
    }
}
