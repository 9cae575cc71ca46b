//! When each permission was last changed, from the registry's events.
//!
//! If a permission has not changed since a row arrived, today's answer about it is also the answer for that time.

use std::collections::HashMap;

use pombal_chain::{LogQuery, Registry, Subject, Unreachable};
use pombal_proto::{StreamId, archive::BlockRange, keccak256};

use crate::streams::Streams;

/// At 100 blocks a call, about a day of Polygon.
const CALLS_MAX: usize = 500;
/// Keys and values have fixed sizes, so this is a few MiB.
const PERMISSIONS_MAX: usize = 50_000;
/// How the registry spells the public.
const PUBLIC: [u8; 20] = [0; 20];

#[derive(Default)]
pub struct PermissionChanges {
    /// The blocks that have been read.
    covered: Option<BlockRange>,
    /// The block of the last change, by the digest of a stream and a user. Without a user, of all its permissions.
    last: HashMap<[u8; 32], u64>,
}

fn digest(stream: &StreamId, user: &[u8]) -> [u8; 32] {
    keccak256(&[&keccak256(stream.as_str().as_bytes()), user].concat())
}

impl PermissionChanges {
    /// Reads whatever it lacks of these blocks. After a failure, what was read is kept for the next attempt.
    pub async fn cover(
        &mut self,
        registry: &dyn Registry,
        streams: &Streams,
        wanted: BlockRange,
    ) -> Result<(), Unreachable> {
        let mut calls = 0;
        let mut read = async |changes: &mut PermissionChanges, range| {
            calls += 1;
            if calls > CALLS_MAX || changes.last.len() > PERMISSIONS_MAX {
                return Err(Unreachable("there are too many blocks or events to read".into()));
            }
            let page = registry.events(LogQuery::Streams(range)).await?;
            for event in page.events {
                let (stream, user) = match &event.subject {
                    Subject::Permission { stream, user } => (stream, &user[..]),
                    Subject::Existence(stream) => (stream, &[][..]),
                    _ => continue,
                };
                if streams.facts(stream.as_str()).is_some() {
                    let last = changes.last.entry(digest(stream, user)).or_default();
                    *last = event.block.max(*last);
                }
            }
            Ok(page.first)
        };
        // An answer covers the newest part of its range, so both ends are filled backwards.
        let mut covered = self.covered.unwrap_or(BlockRange { first: wanted.last + 1, last: wanted.last });
        let mut last = wanted.last;
        while last > covered.last {
            last = read(self, BlockRange { first: covered.last + 1, last }).await?.saturating_sub(1);
        }
        covered.last = covered.last.max(wanted.last);
        while covered.first > wanted.first {
            self.covered = Some(covered);
            covered.first = read(self, BlockRange { first: wanted.first, last: covered.first - 1 }).await?;
        }
        self.covered = Some(covered);
        Ok(())
    }

    /// The last block in which the user's right to publish may have changed, of those that have been read.
    pub fn last_change(&self, stream: &StreamId, user: &[u8]) -> Option<u64> {
        [user, &PUBLIC, &[]].into_iter().filter_map(|user| self.last.get(&digest(stream, user)).copied()).max()
    }
}
