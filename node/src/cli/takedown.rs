//! `erase` and `recheck`: the operator's ways of removing rows.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::{anyhow, ensure};
use bytes::Bytes;
use bytesize::ByteSize;
use clap::Args;
use futures::{StreamExt, stream};
use pombal_cluster::Operator;
use pombal_proto::{
    Message, StreamId,
    archive::{DumpRequest, Grave, NewRow, dump_request::Rows},
    signature,
};
use serde_json::json;

use super::{
    client::{Point, point},
    terminal::{confirm, remark, say},
};
use crate::{authority::Authority, chain::Contracts, config::Config, policy::ingest::Verdict, streams::Streams};

const QUESTIONS_AT_ONCE: usize = 8;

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

#[derive(Args)]
pub struct Recheck {
    /// Remove the rows that the chain refuses, and clear the mark on the others [default: only count them]
    #[arg(long)]
    apply: bool,
    /// Do not ask first
    #[arg(long, requires = "apply")]
    yes: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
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
        let (mut count, mut bytes, mut previous) = (0, 0, None);
        while let Some(mut page) = pages.next().await? {
            page.rows.retain(|row| self.covers(row));
            count += page.rows.len();
            bytes +=
                page.rows.iter().flat_map(|row| &row.index).map(|index| u64::from(index.message_bytes)).sum::<u64>();
            let grave = |NewRow { stream_id, partition, timestamp, sequence, .. }| {
                let author = self.publisher.clone().unwrap_or_default();
                Grave { stream_id, partition, timestamp, sequence, author, is_unmatched: false }
            };
            if is_for_real {
                // One grave takes every row at its place.
                let graves =
                    page.rows.into_iter().map(grave).filter(|it| previous.replace(it.clone()).as_ref() != Some(it));
                operator.erase(graves.collect()).await?;
            }
        }
        Ok((count, bytes))
    }

    pub async fn run(self, config: Config) -> anyhow::Result<()> {
        let (operator, stream) = (config.operator()?, self.stream.canonical().to_string());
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

/// Rows that the chain accepts, that it refuses, and that it could not be asked about.
type Counts = BTreeMap<String, [u64; 3]>;

impl Recheck {
    pub async fn run(self, config: Config) -> anyhow::Result<()> {
        let (operator, streams) = (config.operator()?, Streams::default());
        for listing in operator.inventory().await?.streams {
            if let (Ok(id), Some(facts)) = (listing.stream_id.parse(), listing.entry.and_then(|entry| entry.facts)) {
                streams.learn(id, facts);
            }
        }
        let contracts = Contracts::new(config.real_chain()?, config.read_key()?.address())?;
        let authority = Authority::new(Arc::new(contracts), streams, Duration::ZERO);

        let mut counts = pass(&operator, &authority, None).await?;
        let total = |counts: &Counts, kind: usize| counts.values().map(|it| it[kind]).sum::<u64>();
        if self.apply {
            if total(&counts, 1) > 0 {
                remark(format!(
                    "This removes {} unverified rows whose publishers the chain refuses today.",
                    total(&counts, 1)
                ));
                confirm("remove", self.yes)?;
            }
            counts = pass(&operator, &authority, Some(&counts)).await?;
        }
        if self.json {
            let object = |(id, [accepted, refused, undecided]): (_, &[u64; 3])| json!({ "id": id, "accepted": accepted, "refused": refused, "undecided": undecided });
            say(json!({ "applied": self.apply, "streams": counts.iter().map(object).collect::<Vec<_>>() }))?;
        } else {
            for (id, [accepted, refused, undecided]) in &counts {
                say(format!("{id}: {accepted} accepted, {refused} refused, {undecided} undecided"))?;
            }
            say(match (counts.is_empty(), self.apply) {
                (true, _) => "There is no unverified row.",
                (false, true) => "The refused rows are removed.",
                (false, false) => "Nothing was changed; pass --apply to remove the refused rows.",
            })?;
        }
        ensure!(total(&counts, 2) == 0, "the chain gave no answer on {} rows; check chain.rpc_urls", total(&counts, 2));
        Ok(())
    }
}

/// With `agreed` it acts on the verdicts, and removes no more from a stream than was shown.
async fn pass(operator: &Operator, authority: &Authority, agreed: Option<&Counts>) -> anyhow::Result<Counts> {
    let request = DumpRequest { rows: Rows::Unverified.into(), ..Default::default() };
    let ((inventory, mut pages), mut counts) = (operator.dump(request).await?, Counts::new());
    let judge = async |row: NewRow| {
        let message = Message::parse(row.message.clone())?;
        let signed = signature::verify(&message).map_err(|cause| anyhow!("a stored row is damaged: {cause}"))?;
        anyhow::Ok((authority.judge_arrival(&message, &signed).await, row))
    };
    while let Some(page) = pages.next().await? {
        let (mut judged, mut verdicts) = (stream::iter(page.rows).map(judge).buffered(QUESTIONS_AT_ONCE), Vec::new());
        while let Some((verdict, row)) = judged.next().await.transpose()? {
            let kind = match verdict {
                Verdict::Store => 0,
                Verdict::Refuse(_) => 1,
                Verdict::StoreUnverified => 2,
            };
            let counted = counts.entry(row.stream_id.clone()).or_default();
            counted[kind] += 1;
            let is_agreed = agreed.is_none_or(|agreed| counted[1] <= agreed.get(&row.stream_id).map_or(0, |it| it[1]));
            ensure!(is_agreed, "the chain now refuses more rows than were shown; run this again");
            verdicts.extend((kind < 2).then_some((row, kind == 0)));
        }
        if agreed.is_some() && !verdicts.is_empty() {
            operator.resolve(&inventory, &verdicts).await?;
        }
    }
    Ok(counts)
}
