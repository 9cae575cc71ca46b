//! Puts fetched rows through ingest's checks, and commits those that pass.
//!
//! Unlike a live message, such a row can be had again. So it is never spooled, and never stored unverified: the fetch stops,
//! and is tried later.

use std::{sync::Arc, time::Duration};

use anyhow::{Context as _, bail};
use bytes::Bytes;
use futures::future::join_all;
use pombal_client::history::Line;
use pombal_proto::{
    Message, StreamPart,
    archive::{NewRow, RowOutcome},
};
use tokio::time::timeout;

use super::context::Context;
use crate::{
    access::Authorship,
    clock,
    policy::ingest::{Refusal, Verdict, check_locally, label_of},
};

const ROWS_AT_ONCE: usize = 256;
/// The rows take memory that other streams are waiting for.
const CHAIN_TIMEOUT: Duration = Duration::from_secs(60);

/// What the checks that need no chain make of a row.
enum Checked {
    Passed(Box<(NewRow, Authorship)>),
    /// We have it, or have erased it.
    Known(RowOutcome),
    Refused(Refusal),
    /// The stream may not grow now, so the row is left for later.
    NoRoom(Refusal),
}

fn count(outcome: &'static str) {
    metrics::counter!("pombal_backfill_messages_total", "outcome" => outcome).increment(1);
}

/// For each row, whether it is a valid message of this partition.
pub async fn admit(context: &Arc<Context>, part: &StreamPart, rows: &[Line]) -> anyhow::Result<Vec<bool>> {
    let mut are_valid = Vec::with_capacity(rows.len());
    for batch in rows.chunks(ROWS_AT_ONCE) {
        let messages: Vec<_> = batch.iter().map(|row| row.message.clone()).collect();
        let core = context.cores.acquire().await;
        let (shared, part) = (context.clone(), part.clone());
        let checked = tokio::task::spawn_blocking(move || check_all(&shared, &part, &messages)).await??;
        drop(core);
        // All of them end, so that those which fit are kept even if one stops the fetch.
        for outcome in join_all(checked.into_iter().map(|checked| store(context, checked))).await {
            are_valid.push(outcome?);
        }
    }
    Ok(are_valid)
}

/// This verifies signatures, and reads the disk.
fn check_all(context: &Context, part: &StreamPart, messages: &[Bytes]) -> anyhow::Result<Vec<Checked>> {
    let facts = context.streams.facts(part.stream.as_str()).filter(|facts| facts.assigned);
    let facts = facts.context("the stream is no longer assigned to us")?;
    let window = context.rules.rules().window;
    let mut new_bytes = 0;
    let check = |bytes: &Bytes| {
        // A copy, or the log would keep the whole page in memory for the sake of one row.
        let message = Message::parse(Bytes::copy_from_slice(bytes)).map_err(|_| Refusal::Malformed)?;
        if message.part != *part {
            return Err(Refusal::InvalidPartition);
        }
        if context.cluster.blocking_holds(&message) {
            return Ok(Checked::Known(RowOutcome::Duplicate));
        }
        let candidate = check_locally(message, Some(&facts), clock::now_millis(), &window)?;
        let mut row = candidate.to_row(false);
        // Neither the source's word nor this moment is a receipt of ours.
        row.index.get_or_insert_default().stored_at = None;
        if context.quota_guard.is_author_blocked(&row) {
            return Err(Refusal::Blocked);
        }
        if context.cluster.blocking_has_erased(&row) {
            return Ok(Checked::Known(RowOutcome::Erased));
        }
        new_bytes += row.message.len() as u64;
        Ok(match context.quota_guard.admit(&part.stream, new_bytes) {
            Ok(()) => Checked::Passed(Box::new((row, Authorship::of(&candidate.message, &candidate.signed)))),
            Err(refusal) => Checked::NoRoom(refusal),
        })
    };
    Ok(messages.iter().map(check).map(|checked| checked.unwrap_or_else(Checked::Refused)).collect())
}

/// Whether the row is valid.
async fn store(context: &Context, checked: Checked) -> anyhow::Result<bool> {
    let outcome = match checked {
        Checked::Known(outcome) => Ok(outcome),
        Checked::Refused(refusal) => Err(refusal),
        Checked::NoRoom(refusal) => bail!("its messages are refused here as {}", refusal.label()),
        Checked::Passed(passed) => {
            let (row, author) = *passed;
            match timeout(CHAIN_TIMEOUT, context.checker.judge_fetched(&author)).await {
                Ok(Verdict::Store) => Ok(context.cluster.commit(row).await?),
                Ok(Verdict::Refuse(refusal)) => Err(refusal),
                Ok(Verdict::StoreUnverified) | Err(_) => bail!("the chain has not said who may publish its messages"),
            }
        }
    };
    count(outcome.map_or_else(Refusal::label, label_of));
    Ok(matches!(outcome, Ok(RowOutcome::Stored | RowOutcome::Replaced | RowOutcome::Duplicate | RowOutcome::Erased)))
}
