//! The first step for a stream that is due: asking the chain who else stores it, and telling the cluster.

use std::{sync::Arc, time::Duration};

use futures::future::join_all;
use pombal_chain::{Priority, ProviderUrls};
use pombal_proto::{
    StreamId,
    archive::{Backfill, Round, backfill_note::News},
};
use tokio::time::timeout;

use super::context::{Context, reason};
use crate::clock;

/// An owner may add any number of providers.
const SOURCES_MAX: usize = 8;
/// How long after an assignment its first round waits for the members to join. What is published before they have is
/// known only to the sources.
const JOIN_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Only to note when it was assigned.
    Acknowledge,
    Refuse(&'static str),
    /// A new round, or the rest of the last one.
    List {
        partitions: u32,
        is_new: bool,
    },
}

/// Returns the sources that are to be read now.
pub async fn take(context: Arc<Context>, stream: StreamId, step: Step) -> anyhow::Result<Vec<ProviderUrls>> {
    let backfill = context.backfill(&stream);
    let note = |news| context.note(&stream, backfill.assigned_in, news);
    let (partitions, is_new) = match step {
        Step::Acknowledge => return Ok(note(None).await.map(|()| Vec::new())?),
        Step::Refuse(why) => return Ok(note(Some(News::Obstacle(why.into()))).await.map(|()| Vec::new())?),
        Step::List { partitions, is_new } => (partitions, is_new),
    };
    let mut sources = match context.registry.other_providers(&stream, Priority::Background).await {
        Ok(sources) => sources,
        Err(cause) => {
            note(Some(News::Obstacle(reason(&format!("its providers cannot be listed: {cause}"))))).await?;
            return Err(cause.into());
        }
    };
    sources.truncate(SOURCES_MAX);

    let providers = sources.iter().map(|source| source.provider.0.to_vec().into()).collect();
    let round = match is_new {
        true => {
            let is_provisional = !sources.is_empty() && !has_settled(&context, &stream, partitions, &backfill).await;
            Round { began_at: clock::now_millis(), partitions, is_provisional, providers }
        }
        false => {
            let Backfill { round_at, partitions, is_provisional, .. } = backfill;
            Round { began_at: round_at, partitions, is_provisional, providers }
        }
    };
    note(Some(News::Round(round))).await?;
    let backfill = context.backfill(&stream);
    sources.retain(|source| backfill.unread().any(|unread| unread.provider == source.provider.0[..]));
    Ok(sources)
}

/// Whether the members have listened for long enough that the sources show all which came before.
async fn has_settled(context: &Context, stream: &StreamId, partitions: u32, backfill: &Backfill) -> bool {
    let is_first = backfill.round_at == 0 && backfill.assigned_in != 0;
    let age = context.streams.time_since_changed(stream).unwrap_or(Duration::MAX);
    let patience = JOIN_TIMEOUT.saturating_sub(age);
    let parts: Vec<_> = (0..partitions).map(|partition| stream.part(partition)).collect();
    let joins = join_all(parts.iter().map(|part| context.overlay.joined(part)));
    timeout(patience, joins).await.is_ok() && !is_first
}
