//! How much of the provider one stream or one owner may take. Anyone can assign a stream to us, and fill it.

use std::collections::HashMap;

use pombal_proto::{StreamId, archive::Tenants};

use super::ingest::Refusal;

/// At this pressure every new row is refused.
pub const PRESSURE_MAX: u32 = 16;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Quotas {
    pub stream_bytes: u64,
    pub owner_bytes: u64,
    pub stream_partitions: u32,
    pub owner_partitions: u32,
}

/// What is stored now, as it bears on one stream.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub stream_bytes: u64,
    pub owner_bytes: u64,
    pub largest_stream_bytes: u64,
    pub disk_pressure: u32,
}

/// What bears on one stream of all the others' bytes.
#[derive(Default)]
pub struct Totals {
    by_owner: HashMap<String, u64>,
    largest_stream_bytes: u64,
}

impl Totals {
    /// Give each stream with what it takes of its quota.
    pub fn of<'a>(streams: impl Iterator<Item = (&'a StreamId, u64)>) -> Totals {
        let mut totals = Totals::default();
        for (stream, bytes) in streams.filter(|(_, bytes)| *bytes > 0) {
            *totals.by_owner.entry(stream.owner().to_owned()).or_default() += bytes;
            totals.largest_stream_bytes = totals.largest_stream_bytes.max(bytes);
        }
        totals
    }

    pub fn usage(&self, stream: &StreamId, stream_bytes: u64, disk_pressure: u32) -> Usage {
        let owner_bytes = self.by_owner.get(stream.owner()).copied().unwrap_or(0);
        Usage { stream_bytes, owner_bytes, largest_stream_bytes: self.largest_stream_bytes, disk_pressure }
    }
}

impl Quotas {
    /// With what the operator has set for this stream and for its owner.
    pub fn for_stream(self, stream: &StreamId, tenants: &Tenants) -> Quotas {
        Quotas {
            stream_bytes: tenants.quota_bytes(stream.as_str()).unwrap_or(self.stream_bytes),
            owner_bytes: tenants.quota_bytes(stream.owner()).unwrap_or(self.owner_bytes),
            ..self
        }
    }

    /// Under pressure the largest streams are refused first: at the first step those over half the size of the largest,
    /// then those over a quarter, and so on.
    pub fn admit(&self, usage: Usage, message_bytes: u64) -> Result<(), Refusal> {
        let Usage { stream_bytes, owner_bytes, largest_stream_bytes, disk_pressure } = usage;
        if stream_bytes + message_bytes > self.stream_bytes || owner_bytes + message_bytes > self.owner_bytes {
            return Err(Refusal::OverQuota);
        }
        match disk_pressure {
            0 => Ok(()),
            1..PRESSURE_MAX if stream_bytes < largest_stream_bytes >> disk_pressure => Ok(()),
            _ => Err(Refusal::DiskReserve),
        }
    }

    /// How many of its partitions each stream gets. Give each with its number in the catalog, if it has one yet, and the
    /// partitions that it has. Older streams go first, so that a new one displaces none.
    pub fn share_partitions<'a>(
        &self,
        mut wanted: Vec<(Option<u64>, &'a StreamId, u32)>,
    ) -> HashMap<&'a StreamId, u32> {
        wanted.sort_unstable_by_key(|&(number, stream, _)| (number.unwrap_or(u64::MAX), stream));
        let mut room = HashMap::new();
        let share = |(_, stream, wanted): (_, &'a StreamId, u32)| {
            let room = room.entry(stream.owner()).or_insert(self.owner_partitions);
            let given = wanted.min(self.stream_partitions).min(*room);
            *room -= given;
            (stream, given)
        };
        wanted.into_iter().map(share).collect()
    }
}

/// Without a setting: room for the log and a compaction, but never a large part of a small disk.
pub fn reserve(setting: Option<u64>, disk_bytes: u64) -> u64 {
    setting.unwrap_or((disk_bytes / 5).min(2 << 30))
}

/// The member with the least room decides for all, so one reserve that is set far too high would drop every message. It
/// is held to the largest that another voter's setting gives.
pub fn agreed_reserve(own: Option<u64>, others: &[Option<u64>], disk_bytes: u64) -> u64 {
    let largest = others.iter().map(|&setting| reserve(setting, disk_bytes)).max();
    reserve(own, disk_bytes).min(largest.unwrap_or(u64::MAX))
}

/// The half of the reserve that no new row may take. Compactions are sized to fit it, even where the reserve is turned off.
pub fn headroom(setting: Option<u64>, disk_bytes: u64) -> u64 {
    reserve(setting.filter(|&bytes| bytes > 0), disk_bytes) / 2
}

/// Zero while the reserve is untouched, and [`PRESSURE_MAX`] once only its [`headroom`] is left.
pub fn pressure(free_bytes: u64, reserve: u64) -> u32 {
    let step = (reserve / 2 / u64::from(PRESSURE_MAX)).max(1);
    reserve.saturating_sub(free_bytes).div_ceil(step).min(PRESSURE_MAX.into()) as u32
}

#[cfg(test)]
mod tests {
    use super::{Refusal::*, *};

    const QUOTAS: Quotas =
        Quotas { stream_bytes: 1000, owner_bytes: 2000, stream_partitions: 10, owner_partitions: 25 };

    #[test]
    fn bytes() {
        for (stream_bytes, owner_bytes, disk_pressure, expected) in [
            (990, 1990, 0, Ok(())),
            (991, 991, 0, Err(OverQuota)),
            (0, 1991, 0, Err(OverQuota)),
            (400, 400, 1, Err(DiskReserve)),
            (399, 399, 1, Ok(())),
            (399, 399, 2, Err(DiskReserve)),
            (0, 0, 9, Ok(())),
            (0, 0, PRESSURE_MAX, Err(DiskReserve)),
        ] {
            let usage = Usage { stream_bytes, owner_bytes, largest_stream_bytes: 800, disk_pressure };
            assert_eq!(QUOTAS.admit(usage, 10), expected, "{usage:?}");
        }
    }

    #[test]
    fn partitions_go_to_an_owners_older_streams() {
        let streams = ["a/1", "a/2", "b/1", "a/3", "a/4"].map(|id| id.parse::<StreamId>().unwrap());
        let wanted = [(Some(1), 100), (Some(2), 9), (Some(3), 3), (Some(4), 10), (None, 1)];
        let wanted = streams.iter().zip(wanted).rev().map(|(id, (number, partitions))| (number, id, partitions));
        let shares = QUOTAS.share_partitions(wanted.collect());
        assert_eq!(streams.each_ref().map(|id| shares[id]), [10, 9, 3, 6, 0]);
    }

    #[test]
    fn pressure_rises_as_the_reserve_goes() {
        assert_eq!([9999, 6400, 6399, 4800, 3200, 0].map(|free| pressure(free, 6400)), [0, 0, 1, 8, 16, 16]);
        assert_eq!(pressure(0, 0), 0);
        assert_eq!([reserve(None, 1 << 40), reserve(None, 1000), reserve(Some(0), 1000)], [2 << 30, 200, 0]);
        assert_eq!([None, Some(0), Some(60)].map(|setting| headroom(setting, 1000)), [100, 100, 30]);
        let others = [&[][..], &[None, Some(50)], &[Some(900)]];
        assert_eq!(others.map(|others| agreed_reserve(Some(800), others, 1000)), [800, 200, 800]);
    }
}
