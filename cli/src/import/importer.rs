//! The cluster's side of an import: which streams it is about, and what becomes of each row.

use futures::{StreamExt, stream};
use pombal_chain::Priority;
use pombal_cluster::{Inventory, Operator};
use pombal_node::{
    agreed::rules_of_cluster,
    clock,
    config::Config,
    facts,
    observations::{self, describe_gap},
    policy::{
        ingest::{Candidate, Refusal, label_of},
        retention::Retention,
    },
};
use pombal_proto::{
    Message, StreamId,
    archive::{ExportedRow, NewRow, RowOutcome, StreamFacts, StreamUpdate},
    signature,
};

use super::tally::{Skip, Tally};

const READINGS_AT_ONCE: usize = 100;

pub struct Options {
    /// An empty list stands for all.
    pub streams: Vec<StreamId>,
    pub is_dry_run: bool,
    pub may_drop_expired: bool,
}

pub struct Importer {
    pub operator: Operator,
    pub(super) inventory: Inventory,
    /// If there is one, `inventory` may lack streams that are assigned to us.
    pub search_gap: Option<String>,
    retention: Retention,
    pub(super) started_at: u64,
    pub(super) options: Options,
}

/// A row's place, and either the row to send or why it is left out.
type Judged = (Skip, Result<NewRow, &'static str>);

impl Importer {
    pub async fn new(config: &Config, options: Options) -> anyhow::Result<Importer> {
        let operator = config.operator()?;
        // Before the inventory, so that a search which ends between the two is not taken to be in it.
        let status = operator.status().await?;
        let search_gap = observations::of_search(&status).as_ref().and_then(describe_gap);
        let inventory = operator.inventory().await?;
        let retention = rules_of_cluster(config, &status).window.retention;
        let named = options.streams.clone();
        let mut importer =
            Importer { operator, inventory, search_gap, retention, started_at: clock::now_millis(), options };
        importer.look_up(config, named).await?;
        Ok(importer)
    }

    /// Asks the chain about those of these streams that the catalog lacks, and adds the ones that are assigned to us. A
    /// stream that the chain gives no answer on stays unknown, which the import then reports.
    pub async fn look_up(&mut self, config: &Config, streams: Vec<StreamId>) -> anyhow::Result<()> {
        let unknown: Vec<_> = streams.into_iter().filter(|id| self.facts(id.as_str()).is_none()).collect();
        let Some(chain) = config.chain.as_ref().filter(|_| !unknown.is_empty()) else { return Ok(()) };
        let contracts = chain.contracts(config.read_key()?.address())?;
        let read = async |id: StreamId| {
            let facts = facts::read(&contracts, &id, Priority::Background).await.ok().filter(|facts| facts.assigned)?;
            Some(StreamUpdate { stream_id: id.to_string(), facts: Some(facts) })
        };
        let readings: Vec<_> = stream::iter(unknown).map(read).buffer_unordered(READINGS_AT_ONCE).collect().await;
        let assigned: Vec<_> = readings.into_iter().flatten().collect();
        if !assigned.is_empty() {
            // Even in a dry run: any reader's request would have the same effect.
            self.operator.update_catalog(assigned).await?;
            self.inventory = self.operator.inventory().await?;
        }
        Ok(())
    }

    /// Whether it is to copy all assigned streams, and the cluster does not know them all yet.
    pub fn may_lack_streams(&self) -> bool {
        self.options.streams.is_empty() && self.search_gap.is_some()
    }

    pub(super) fn wants(&self, stream: &str) -> bool {
        self.options.streams.is_empty() || self.options.streams.iter().any(|named| named.as_str() == stream)
    }

    /// `None` for a stream that the chain has never tied to this provider.
    pub(super) fn facts(&self, stream: &str) -> Option<&StreamFacts> {
        self.inventory.stream(stream)?.entry.as_ref()?.facts.as_ref()
    }

    fn storage_days(&self, stream: &str) -> Option<f64> {
        self.facts(stream)?.storage_days
    }

    /// Rows dated before this would go at the next retention run.
    pub(super) fn cutoff(&self, stream: &str) -> u64 {
        self.retention.cutoff(stream, self.storage_days(stream), self.started_at)
    }

    pub(super) fn refusal_to_lose_rows(&self, stream: &str) -> anyhow::Error {
        let days = self.retention.days(stream, self.storage_days(stream));
        anyhow::anyhow!(
            "nothing was imported: {stream} has rows older than the {days} days that it would be kept here; raise \
             retention.max_days and retention.default_days, or pass --drop-expired"
        )
    }

    /// Streams that are not assigned to this provider.
    pub fn unassigned<'a>(&self, tally: &'a Tally) -> Vec<&'a String> {
        let is_assigned = |id: &str| self.facts(id).is_some_and(|facts| facts.assigned);
        let ids = tally.streams.keys().filter(|id| id.contains('/'));
        ids.filter(|id| !is_assigned(id)).collect()
    }

    /// `origin` is the stream and partition that the rows were asked for in, if they were.
    pub(super) async fn store(&self, rows: Vec<ExportedRow>, origin: Option<(StreamId, u32)>) -> anyhow::Result<Tally> {
        let judged: Vec<Judged> =
            tokio::task::spawn_blocking(move || rows.into_iter().map(|row| judge(row, origin.as_ref())).collect())
                .await?;
        let mut tally = Tally::default();
        let mut sent = Vec::new();
        let mut places = Vec::new();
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
                refused => tally.skip(place, label_of(refused)),
            }
        }
        Ok(tally)
    }
}

fn judge(ExportedRow { message, stored_at, unverified }: ExportedRow, origin: Option<&(StreamId, u32)>) -> Judged {
    let (stream, partition) =
        origin.map_or(("(unknown)".to_owned(), 0), |(id, partition)| (id.to_string(), *partition));
    let Ok(message) = Message::parse(message) else {
        return (Skip { stream, partition, ..Skip::default() }, Err(Refusal::Malformed.label()));
    };
    let Message { ref part, timestamp, sequence, .. } = message;
    let place = Skip { stream: part.stream.to_string(), partition: part.partition, timestamp, sequence, reason: "" };
    if origin.is_some_and(|(id, partition)| (id, *partition) != (&part.stream, part.partition)) {
        return (Skip { stream, partition, ..place }, Err("misplaced"));
    }
    let Some(kind) = message.content().map(|content| content.kind()) else {
        return (place, Err(Refusal::NotContent.label()));
    };
    let Ok(signed) = signature::verify(&message) else { return (place, Err(Refusal::InvalidSignature.label())) };
    let mut row = Candidate { message, signed, kind, arrived_at: 0 }.to_row(unverified);
    row.index.get_or_insert_default().stored_at = stored_at;
    (place, Ok(row))
}
