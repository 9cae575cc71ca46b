//! `pombal erase`. It counts the rows first, and erases them once the operator has agreed.

use std::collections::BTreeMap;

use anyhow::{bail, ensure};
use bytes::Bytes;
use bytesize::ByteSize;
use clap::{ArgGroup, Args};
use pombal_cluster::Operator;
use pombal_node::config::Config;
use pombal_proto::{
    StreamId,
    archive::{DumpRequest, NewRow, Target, TombstoneRecord, dump_request::Rows},
};

use crate::{
    commands::{
        audit::Reason,
        point::{Point, point, time},
        subject,
    },
    terminal::{confirm, remark, say},
};

#[derive(Args)]
#[command(group(ArgGroup::new("place").required(true)))]
pub struct Erase {
    #[arg(group = "place")]
    stream: Option<StreamId>,
    /// Also in the other streams of its channel
    #[arg(long, conflicts_with = "everywhere")]
    channel: bool,
    /// In every stream
    #[arg(long, group = "place", requires = "publisher")]
    everywhere: bool,
    /// Only in this partition
    #[arg(long, short)]
    partition: Option<u32>,
    /// Only the row here: a timestamp in milliseconds, and a sequence number unless it is 0
    #[arg(long, value_name = "TS[:SEQ]", value_parser = point, conflicts_with_all = ["from", "to"])]
    at: Option<Point>,
    /// Only the rows from here on: a timestamp in milliseconds, or a time like 2026-09-10T00:00:00Z
    #[arg(long, value_name = "TIME", value_parser = point)]
    from: Option<Point>,
    /// Only the rows up to and including this
    #[arg(long, value_name = "TIME", value_parser = point)]
    to: Option<Point>,
    /// Only the rows that this id published or signed
    #[arg(long, value_name = "0x…", value_parser = subject::publisher)]
    publisher: Option<Bytes>,
    #[command(flatten)]
    reason: Reason,
    /// Do not ask first
    #[arg(long)]
    yes: bool,
}

/// The rows of one stream that the command covers.
struct Covered {
    rows: u64,
    bytes: u64,
    oldest: u64,
    newest: u64,
}

impl Erase {
    fn covers(&self, &NewRow { partition, timestamp, sequence, .. }: &NewRow) -> bool {
        let position = |point: Point, sequence| (point.target().timestamp, point.sequence.unwrap_or(sequence));
        self.partition.is_none_or(|wanted| wanted == partition)
            && self.at.is_none_or(|at| at.target() == Target { timestamp, sequence })
            && self.from.is_none_or(|from| position(from, 0) <= (timestamp, sequence))
            && self.to.is_none_or(|to| (timestamp, sequence) <= position(to, u32::MAX))
    }

    /// Counts the rows that it covers, by stream. With `is_for_real` it erases them too. No ids stand for all streams.
    async fn pass(
        &self,
        operator: &Operator,
        stream_ids: Vec<String>,
        is_for_real: bool,
    ) -> anyhow::Result<BTreeMap<String, Covered>> {
        let request = DumpRequest { stream_ids, rows: Rows::WithoutMessages.into(), ..Default::default() };
        let (_, mut pages) = operator.dump(request).await?;
        let mut streams = BTreeMap::new();
        let mut previous = None;
        while let Some(mut page) = pages.next().await? {
            page.rows
                .retain(|row| self.covers(row) && self.publisher.as_ref().is_none_or(|id| subject::is_by(row, id)));
            for row in &page.rows {
                let none = Covered { rows: 0, bytes: 0, oldest: u64::MAX, newest: 0 };
                let covered = streams.entry(row.stream_id.clone()).or_insert(none);
                covered.rows += 1;
                covered.bytes += row.index.as_ref().map_or(0, |index| u64::from(index.message_bytes));
                covered.oldest = covered.oldest.min(row.timestamp);
                covered.newest = covered.newest.max(row.timestamp);
            }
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
        Ok(streams)
    }

    /// None for `--everywhere`.
    async fn streams(&self, operator: &Operator) -> anyhow::Result<Vec<String>> {
        let Some(stream) = self.stream.as_ref().map(|id| id.canonical().to_string()) else { return Ok(Vec::new()) };
        let inventory = operator.inventory().await?;
        match subject::channel(&inventory, &stream) {
            channel if self.channel => channel,
            _ if inventory.stream(&stream).is_some() => Ok(vec![stream]),
            Ok(_) => bail!("this provider holds no stream {stream:?}; for the channel of that name, pass --channel"),
            Err(_) => bail!("this provider holds no stream {stream:?}; see `pombal streams`"),
        }
    }

    /// What narrows the erasure, in words that follow "rows".
    fn conditions(&self) -> String {
        let conditions = [
            self.partition.map(|partition| format!(" in partition {partition}")),
            self.at.map(|at| format!(" at {at}")),
            self.from.map(|from| format!(" from {from}")),
            self.to.map(|to| format!(" to {to}")),
            self.publisher.as_ref().map(|id| format!(" by 0x{}", hex::encode(id))),
        ];
        conditions.into_iter().flatten().collect()
    }

    pub async fn run(self, config: Config) -> anyhow::Result<()> {
        // Such a bound would take in all of the past, or all of the future.
        if let Some(cause) = self.from.into_iter().chain(self.to).find_map(Point::wrong_unit) {
            bail!("nothing was erased, since {cause}");
        }
        let is_in_order = self.from.zip(self.to).is_none_or(|(from, to)| from.timestamp <= to.timestamp);
        ensure!(is_in_order, "nothing was erased, since --from is later than --to");
        let operator = config.operator()?;
        let streams = self.streams(&operator).await?;
        let names = if streams.is_empty() { "any stream".to_owned() } else { streams.join(", ") };
        let covered = self.pass(&operator, streams, false).await?;
        if covered.is_empty() {
            let cause = self.at.and_then(Point::wrong_unit).map(|cause| format!(": {cause}")).unwrap_or_default();
            return say(format!("Nothing was erased. There is no row{} in {names}{cause}.", self.conditions()));
        }
        for (stream, &Covered { rows, bytes, oldest, newest }) in &covered {
            let (size, oldest, newest) = (ByteSize(bytes), time(oldest), time(newest));
            remark(format!("This erases {rows} rows of {stream} for good: {size}, dated {oldest} to {newest}."));
        }
        confirm("erase", self.yes)?;
        let total = |covered: &BTreeMap<_, Covered>| covered.values().map(|it| it.rows).sum::<u64>();
        let shown: Vec<_> = covered.keys().cloned().collect();
        let detail = format!("{} rows{} in {}", total(&covered), self.conditions(), shown.join(", "));
        self.reason.record(&operator, "erase", &detail).await?;
        let count = total(&self.pass(&operator, shown, true).await?);
        say(format!("Erased {count} rows. They leave the disks within erasure.within, or now with `pombal compact`."))
    }
}
