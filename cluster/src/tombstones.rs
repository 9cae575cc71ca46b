//! The commands that carry tombstones from one copy of a history to another.

use pombal_proto::archive::{Erase, Outcome, TombstoneRecord, command::Kind, purge::Right};

use crate::limits::UNMATCHED_TOMBSTONES_MAX;

pub fn erase(tombstones: Vec<TombstoneRecord>) -> Erase {
    Erase { tombstones, unmatched_max: UNMATCHED_TOMBSTONES_MAX, start_at: Vec::new() }
}

/// What is left to do after `outcome`, where a position has more rows than one command looks at.
pub fn remainder(erase: Erase, outcome: Outcome) -> Option<Erase> {
    let unfinished = erase.tombstones.into_iter().zip(outcome.go_on_at).filter(|(_, start)| !start.is_empty());
    let (tombstones, start_at): (Vec<_>, Vec<_>) = unfinished.unzip();
    (!tombstones.is_empty()).then_some(Erase { tombstones, start_at, unmatched_max: erase.unmatched_max })
}

/// The tombstones that a command would leave.
pub fn tombstones_in(command: &Kind) -> Vec<TombstoneRecord> {
    let purge = match command {
        Kind::Erase(erase) => return erase.tombstones.clone(),
        Kind::Purge(purge) => purge,
        _ => return Vec::new(),
    };
    let author = match &purge.right {
        Some(Right::Everything(_)) => Default::default(),
        Some(Right::SignedBy(signer)) if !signer.is_empty() => signer.clone(),
        _ => return Vec::new(),
    };
    let tombstones = purge.targets.iter().map(|target| TombstoneRecord {
        stream_id: purge.stream_id.clone(),
        partition: purge.partition,
        timestamp: target.timestamp,
        sequence: target.sequence,
        author: author.clone(),
        is_unmatched: true,
    });
    tombstones.collect()
}
