//! A client's purge and the operator's erasure: each removes rows, and leaves a tombstone that keeps them out.

use std::io;

use bytes::Bytes;
use pombal_proto::{
    StreamId,
    archive::{Erase, Outcome, Purge, PurgeOutcome, RowIndex, Tombstone, purge::Right},
};

use super::Changes;
use crate::{
    families::{INDEX, TOMBSTONES, UNMATCHED},
    key::{self, Position},
    limits::ROWS_EXAMINED_PER_COMMAND_MAX,
};

/// Set in the serial numbers of admins' unmatched tombstones, which are counted apart from authors'.
const ADMIN_SERIAL: u64 = 1 << 63;

/// What to erase at one position.
struct Removal<'a> {
    stream: &'a str,
    partition: u32,
    position: Position,
    /// Whose rows go. It is empty for everyone's, and `None` for nobody's.
    author: Option<&'a [u8]>,
    /// Without it, the tombstone is never evicted.
    unmatched_max: Option<u32>,
    /// A message that is dated later cannot be on its way.
    latest: Option<u64>,
    start_at: Option<&'a Bytes>,
}

impl Changes<'_> {
    pub(super) fn purge(&mut self, purge: &Purge, outcome: &mut Outcome) -> io::Result<()> {
        let author = match &purge.right {
            Some(Right::Everything(_)) => Some(&[][..]),
            Some(Right::SignedBy(signer)) => Some(&signer[..]).filter(|signer| !signer.is_empty()),
            None => None,
        };
        let removals = purge.targets.iter().enumerate().map(|(number, target)| Removal {
            stream: &purge.stream_id,
            partition: purge.partition,
            position: Position { timestamp: target.timestamp, sequence: target.sequence },
            author,
            unmatched_max: Some(purge.unmatched_max),
            latest: purge.latest,
            start_at: purge.start_at.get(number),
        });
        self.remove_all(removals, outcome)
    }

    pub(super) fn erase(&mut self, erase: &Erase, outcome: &mut Outcome) -> io::Result<()> {
        let removals = erase.tombstones.iter().enumerate().map(|(number, tombstone)| Removal {
            stream: &tombstone.stream_id,
            partition: tombstone.partition,
            position: Position { timestamp: tombstone.timestamp, sequence: tombstone.sequence },
            author: Some(&tombstone.author),
            unmatched_max: tombstone.is_unmatched.then_some(erase.unmatched_max),
            latest: None,
            start_at: erase.start_at.get(number),
        });
        self.remove_all(removals, outcome)
    }

    /// Anyone can put any number of rows at one position. So a command stops early, and tells its sender where to go on.
    fn remove_all<'a>(&mut self, removals: impl Iterator<Item = Removal<'a>>, outcome: &mut Outcome) -> io::Result<()> {
        let mut budget = if self.is_first_format() { usize::MAX } else { ROWS_EXAMINED_PER_COMMAND_MAX };
        for mut removal in removals {
            if self.is_first_format() {
                let is_by_author = removal.author.is_some_and(|author| !author.is_empty());
                let unmatched_max = removal.unmatched_max.filter(|_| is_by_author);
                removal = Removal { unmatched_max, latest: None, start_at: None, ..removal };
            }
            // The first row is enough to tell a forbidden target from one that is not found.
            budget = budget.max(1);
            let (result, go_on_at) = self.remove_at(removal, &mut budget)?;
            outcome.push_targets(result);
            outcome.go_on_at.push(go_on_at);
        }
        Ok(())
    }

    /// Also returns the digest of the first row that it did not get to, or nothing.
    fn remove_at(&mut self, removal: Removal<'_>, budget: &mut usize) -> io::Result<(PurgeOutcome, Bytes)> {
        let Removal { stream, partition, position, author, unmatched_max, latest, start_at } = removal;
        let Ok(id) = stream.parse::<StreamId>() else { return Ok((PurgeOutcome::NotFound, Bytes::new())) };
        let entry = self.stream(id.clone());
        let can_return = position.timestamp >= entry.expired_before;
        let partition = key::partition(entry.number, partition);

        let mut has_erased = false;
        let mut has_others = false;
        let mut go_on_at = Bytes::new();
        let first = key::row(partition, position, start_at.and_then(|it| it[..].try_into().ok()).unwrap_or_default());
        let (_, last) = key::span(partition, position, position);
        let database = self.database;
        for item in database.walk(INDEX, &first, &key::after(&last)) {
            let key = key::parse(&item?.0)?;
            let Some(left) = budget.checked_sub(1) else {
                go_on_at = Bytes::copy_from_slice(&key::digest_of(&key));
                break;
            };
            *budget = left;
            // An earlier target of this purge may have taken it.
            let Some(index) = self.get::<RowIndex>(INDEX, &key)? else { continue };
            match author {
                Some(author) if key::covers(author, &index) => {
                    self.remove_row(&key, &index)?;
                    has_erased = true;
                }
                Some(_) => has_others = true,
                None => return Ok((PurgeOutcome::Forbidden, Bytes::new())),
            }
        }

        // Even if nothing matched: the message may still be on its way.
        let may_arrive = latest.is_none_or(|latest| position.timestamp <= latest);
        let mut had_erased = false;
        if let Some(author) = author.filter(|_| can_return && (has_erased || may_arrive)) {
            let tombstone = key::tombstone(partition, position, author);
            let old = self.get::<Tombstone>(TOMBSTONES, &tombstone)?;
            had_erased = old.is_some_and(|old| old.unmatched_serial.is_none());
            match unmatched_max.filter(|_| !has_erased) {
                None => self.put(TOMBSTONES, &tombstone, &Tombstone::default()),
                Some(max) if old.is_none() => self.add_unmatched(id, tombstone, author.is_empty(), max.into())?,
                Some(_) => {}
            }
            self.add_to_totals(partition, 0, 0);
        }
        let result = match (has_erased, has_others && !had_erased) {
            (true, _) => PurgeOutcome::Deleted,
            (false, true) => PurgeOutcome::Forbidden,
            (false, false) => PurgeOutcome::NotFound,
        };
        Ok((result, go_on_at))
    }

    /// Any key can ask to erase what it never wrote, and anyone is the admin of their own stream. So these are capped for
    /// each stream, oldest out first.
    fn add_unmatched(&mut self, id: StreamId, tombstone: Vec<u8>, is_admins: bool, max: u64) -> io::Result<()> {
        let entry = self.stream(id);
        let number = entry.number;
        let (first, next, kind) = match is_admins {
            true => (&mut entry.admin_unmatched_first, &mut entry.admin_unmatched_next, ADMIN_SERIAL),
            false => (&mut entry.unmatched_first, &mut entry.unmatched_next, 0),
        };
        let serial = kind | *next;
        *next += 1;
        let evicted = *first..next.saturating_sub(max);
        *first = evicted.start.max(evicted.end);

        let slot = |serial: u64| [number.to_be_bytes(), serial.to_be_bytes()].concat();
        self.put(TOMBSTONES, &tombstone, &Tombstone { unmatched_serial: Some(serial) });
        self.put(UNMATCHED, &slot(serial), &tombstone);
        for serial in evicted.map(|serial| kind | serial) {
            let Some(oldest) = self.get::<Vec<u8>>(UNMATCHED, &slot(serial))? else { continue };
            if self.get(TOMBSTONES, &oldest)? == Some(Tombstone { unmatched_serial: Some(serial) }) {
                self.delete(TOMBSTONES, &oldest);
            }
            self.delete(UNMATCHED, &slot(serial));
        }
        Ok(())
    }
}
