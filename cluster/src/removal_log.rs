//! The leader's log line for each command that takes rows away, or blocks. It never says who asked.

use std::collections::BTreeSet;

use pombal_proto::archive::{Block, Outcome, command::Kind};

pub enum Removal {
    Purge { stream: String, partition: u32, targets: usize },
    Erase { first_stream: String, streams: usize, tombstones: usize },
    Expiry { stream: String, before: u64 },
    Refusal,
    Block(Block),
}

impl Removal {
    pub fn of(command: &Kind) -> Option<Removal> {
        Some(match command {
            Kind::Purge(purge) => Removal::Purge {
                stream: purge.stream_id.clone(),
                partition: purge.partition,
                targets: purge.targets.len(),
            },
            Kind::Erase(erase) => Removal::Erase {
                first_stream: erase.tombstones.first()?.stream_id.clone(),
                streams: BTreeSet::from_iter(erase.tombstones.iter().map(|it| &it.stream_id)).len(),
                tombstones: erase.tombstones.len(),
            },
            Kind::Expire(expire) => Removal::Expiry { stream: expire.stream_id.clone(), before: expire.before },
            Kind::Judge(_) | Kind::Resolve(_) => Removal::Refusal,
            Kind::Block(block) => Removal::Block(block.clone()),
            _ => return None,
        })
    }

    pub fn log(&self, &Outcome { removed_rows: rows, removed_bytes: bytes, .. }: &Outcome) {
        match self {
            Removal::Block(Block { subject, is_blocked: true }) if Block::publisher_in(subject).is_some() => {
                tracing::info!(?subject, "blocked a publisher")
            }
            Removal::Block(Block { subject, is_blocked: true }) => {
                tracing::info!(?subject, "blocked a stream or owner")
            }
            Removal::Block(Block { subject, .. }) => tracing::info!(?subject, "lifted a block"),
            Removal::Erase { first_stream, streams, tombstones } => {
                tracing::info!(stream = ?first_stream, streams, tombstones, rows, bytes, "erased rows for the operator or a merge")
            }
            // Anyone can ask for a purge, and must not be able to fill the log with it.
            _ if rows == 0 => {}
            Removal::Purge { stream, partition, targets } => {
                tracing::info!(?stream, partition, targets, rows, bytes, "purged rows for a client")
            }
            Removal::Expiry { stream, before: u64::MAX } => {
                tracing::info!(?stream, rows, bytes, "dropped the rows of a deleted stream")
            }
            Removal::Expiry { stream, before } => tracing::info!(?stream, before, rows, bytes, "expired rows"),
            Removal::Refusal => tracing::info!(rows, bytes, "removed unverified rows that the chain refuses"),
        }
    }
}
