//! Brings history in, from another node or from an export.
//!
//! An import checks signatures only: those who were members once have their rows kept. It may be run again at any time,
//! since a row that is there stays one row, and one that has been erased stays out.

mod answer;
mod assignments;
pub mod file;
pub mod node;
mod pairing;
mod progress;
mod source;
mod tally;

use pombal_cluster::{Inventory, Operator};
use pombal_proto::{
    Message, StreamId,
    archive::{ExportedRow, NewRow, RowOutcome, StreamFacts},
    signature,
};

pub use self::tally::{Skip, Tally};
use crate::{
    clock,
    config::Config,
    policy::{ingest::Candidate, retention::Retention},
};

pub struct Options {
    /// An empty list stands for all.
    pub streams: Vec<StreamId>,
    pub is_dry_run: bool,
    pub may_drop_expired: bool,
}

/// The cluster's side of an import.
pub struct Importer {
    operator: Operator,
    inventory: Inventory,
    /// If there is one, `inventory` may lack streams that are assigned to us.
    pub search_gap: Option<String>,
    retention: Retention,
    started_at: u64,
    options: Options,
}

/// A row's place, and either the row to send or why it is left out.
type Judged = (Skip, Result<NewRow, &'static str>);

impl Importer {
    pub async fn new(config: &Config, options: Options) -> anyhow::Result<Importer> {
        let operator = config.operator()?;
        // Before the inventory, so that a search which ends between the two is not taken to be in it.
        let search_gap = assignments::search_gap(&operator).await?;
        let (inventory, retention) = (operator.inventory().await?, config.window.retention);
        let named = options.streams.clone();
        let mut importer =
            Importer { operator, inventory, search_gap, retention, started_at: clock::now_millis(), options };
        importer.look_up(config, named).await?;
        Ok(importer)
    }

    /// Whether it is to copy all assigned streams, and the cluster does not know them all yet.
    pub fn may_lack_streams(&self) -> bool {
        self.options.streams.is_empty() && self.search_gap.is_some()
    }

    fn wants(&self, stream: &str) -> bool {
        self.options.streams.is_empty() || self.options.streams.iter().any(|named| named.as_str() == stream)
    }

    /// `None` for a stream that the chain has never tied to this provider.
    fn facts(&self, stream: &str) -> Option<&StreamFacts> {
        self.inventory.stream(stream)?.entry.as_ref()?.facts.as_ref()
    }

    fn storage_days(&self, stream: &str) -> Option<f64> {
        self.facts(stream)?.storage_days
    }

    /// Rows dated before this would go at the next retention run.
    fn cutoff(&self, stream: &str) -> u64 {
        self.retention.cutoff(stream, self.storage_days(stream), self.started_at)
    }

    fn refusal_to_lose_rows(&self, stream: &str) -> anyhow::Error {
        let days = self.retention.days(stream, self.storage_days(stream));
        anyhow::anyhow!(
            "nothing was imported: {stream} has rows older than the {days} days that it would be kept here; raise \
             retention.max_days and retention.default_days, or pass --drop-expired"
        )
    }

    /// Streams whose rows nobody can read until the chain has tied them to this provider.
    pub fn unassigned<'a>(&self, tally: &'a Tally) -> Vec<&'a String> {
        tally.streams.keys().filter(|id| id.parse::<StreamId>().is_ok() && self.facts(id).is_none()).collect()
    }

    /// `origin` is the stream and partition that the rows were asked for in, if they were.
    async fn store(&self, rows: Vec<ExportedRow>, origin: Option<(StreamId, u32)>) -> anyhow::Result<Tally> {
        let judged: Vec<Judged> =
            tokio::task::spawn_blocking(move || rows.into_iter().map(|row| judge(row, origin.as_ref())).collect())
                .await?;
        let (mut tally, mut sent, mut places) = (Tally::default(), Vec::new(), Vec::new());
        for (place, verdict) in judged {
            match verdict {
                Err(reason) => tally.skip(place, reason),
                Ok(row) if row.timestamp < self.cutoff(&row.stream_id) => tally.skip(place, "expired"),
                Ok(row) => {
                    places.push((place, row.message.len() as u64));
                    sent.push(row);
                }
            }
        }
        let outcomes = match self.options.is_dry_run {
            true => vec![RowOutcome::Stored; sent.len()],
            false => self.operator.import(sent).await?,
        };
        for ((place, bytes), outcome) in places.into_iter().zip(outcomes) {
            match outcome {
                RowOutcome::Stored | RowOutcome::Replaced => tally.stream(&place.stream).add_stored(bytes),
                RowOutcome::Duplicate => tally.stream(&place.stream).present += 1,
                RowOutcome::Erased => tally.skip(place, "erased"),
                RowOutcome::Expired => tally.skip(place, "expired"),
                RowOutcome::Blocked => tally.skip(place, "blocked"),
                RowOutcome::Invalid => tally.skip(place, "malformed"),
            }
        }
        Ok(tally)
    }
}

fn judge(ExportedRow { message, stored_at, unverified }: ExportedRow, origin: Option<&(StreamId, u32)>) -> Judged {
    let (stream, partition) =
        origin.map_or(("(unknown)".to_owned(), 0), |(id, partition)| (id.to_string(), *partition));
    let Ok(message) = Message::parse(message) else {
        return (Skip { stream, partition, ..Skip::default() }, Err("malformed"));
    };
    let Message { ref part, timestamp, sequence, .. } = message;
    let place = Skip { stream: part.stream.to_string(), partition: part.partition, timestamp, sequence, reason: "" };
    if origin.is_some_and(|(id, partition)| (id, *partition) != (&part.stream, part.partition)) {
        return (Skip { stream, partition, ..place }, Err("misplaced"));
    }
    let Some(kind) = message.content().map(|content| content.kind()) else { return (place, Err("not_content")) };
    let Ok(signed) = signature::verify(&message) else { return (place, Err("invalid_signature")) };
    let mut row = Candidate { message, signed, kind, arrived_at: 0 }.to_row(unverified);
    row.index.get_or_insert_default().stored_at = stored_at;
    (place, Ok(row))
}
