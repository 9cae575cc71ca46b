//! The settings that delete, drop or open something, and what holds where members differ in them.
//!
//! One member's slip must do no harm, so all go by the most careful value: the one that keeps most and opens least.

use std::time::Duration;

use bytesize::ByteSize;
use pombal_proto::archive::MemberSettings;

use super::{ingest::Window, quota::Quotas, retention::Retention};

/// The values in force.
#[derive(Clone, Copy, Debug)]
pub struct Rules {
    pub window: Window,
    pub quotas: Quotas,
    pub signed_reads: bool,
    pub serve_stale: bool,
    /// How long the chain's word on a reader is kept.
    pub access_ttl: Duration,
}

impl Rules {
    fn of(settings: &MemberSettings) -> Rules {
        let &MemberSettings {
            default_days,
            max_days,
            stream_bytes,
            owner_bytes,
            stream_partitions,
            owner_partitions,
            ..
        } = settings;
        let retention =
            Retention { default_days, max_days, deleted_grace: Duration::from_millis(settings.deleted_grace) };
        Rules {
            window: Window { max_ahead: Duration::from_millis(settings.max_ahead), retention },
            quotas: Quotas { stream_bytes, owner_bytes, stream_partitions, owner_partitions },
            signed_reads: settings.signed_reads,
            serve_stale: settings.serve_stale,
            access_ttl: Duration::from_millis(settings.access_ttl),
        }
    }

    pub fn most_careful<'a>(own: &MemberSettings, others: impl Iterator<Item = &'a MemberSettings>) -> Rules {
        others.map(Rules::of).fold(Rules::of(own), Rules::with)
    }

    fn with(self, other: Rules) -> Rules {
        let (ours, theirs) = (self.window.retention, other.window.retention);
        let retention = Retention {
            default_days: ours.default_days.max(theirs.default_days),
            max_days: ours.max_days.max(theirs.max_days),
            deleted_grace: ours.deleted_grace.max(theirs.deleted_grace),
        };
        Rules {
            window: Window { max_ahead: self.window.max_ahead.max(other.window.max_ahead), retention },
            quotas: Quotas {
                stream_bytes: self.quotas.stream_bytes.max(other.quotas.stream_bytes),
                owner_bytes: self.quotas.owner_bytes.max(other.quotas.owner_bytes),
                stream_partitions: self.quotas.stream_partitions.max(other.quotas.stream_partitions),
                owner_partitions: self.quotas.owner_partitions.max(other.quotas.owner_partitions),
            },
            signed_reads: self.signed_reads || other.signed_reads,
            serve_stale: self.serve_stale && other.serve_stale,
            access_ttl: self.access_ttl.min(other.access_ttl),
        }
    }
}

/// Between two chains there is no careful choice.
pub fn is_same_chain(one: &MemberSettings, other: &MemberSettings) -> bool {
    (one.chain_id, &one.stream_registry, &one.storage_registry)
        == (other.chain_id, &other.stream_registry, &other.storage_registry)
}

/// Each setting's name, and its value in words.
fn describe(settings: &MemberSettings) -> [(&'static str, String); 18] {
    let time = |millis| humantime::format_duration(Duration::from_millis(millis)).to_string();
    let size =
        |bytes| if bytes == u64::MAX { "unlimited".to_owned() } else { format!("{} ({bytes} bytes)", ByteSize(bytes)) };
    let count = |count| if count == u32::MAX { "unlimited".to_owned() } else { format!("{count}") };
    let address = |bytes| format!("0x{}", hex::encode(bytes));
    [
        ("retention.default_days", settings.default_days.to_string()),
        ("retention.max_days", settings.max_days.to_string()),
        ("retention.deleted_grace", time(settings.deleted_grace)),
        ("ingest.max_ahead", time(settings.max_ahead)),
        ("quota.stream_bytes", size(settings.stream_bytes)),
        ("quota.owner_bytes", size(settings.owner_bytes)),
        ("quota.stream_partitions", count(settings.stream_partitions)),
        ("quota.owner_partitions", count(settings.owner_partitions)),
        ("disk.reserve", settings.disk_reserve.map_or("the default".to_owned(), size)),
        ("api.signed_reads", settings.signed_reads.to_string()),
        ("api.serve_stale", settings.serve_stale.to_string()),
        ("chain.access_ttl", time(settings.access_ttl)),
        ("erasure.within", time(settings.erase_within)),
        ("bucket.url", if settings.bucket_url.is_empty() { "not set".to_owned() } else { settings.bucket_url.clone() }),
        ("bucket.cold_after", settings.cold_after.map_or("never".to_owned(), time)),
        ("chain.chain_id", settings.chain_id.to_string()),
        ("chain.stream_registry", address(&settings.stream_registry)),
        ("chain.storage_registry", address(&settings.storage_registry)),
    ]
}

/// A sentence for each setting in which the named members differ.
pub fn differences(members: &[(&str, &MemberSettings)]) -> Vec<String> {
    let described: Vec<_> = members.iter().map(|(name, settings)| (*name, describe(settings))).collect();
    let Some((_, first)) = described.first() else { return Vec::new() };
    let difference = |(place, (key, _)): (usize, &(&str, String))| {
        let mut groups: Vec<(&String, Vec<&str>)> = Vec::new();
        for (name, values) in &described {
            match groups.iter_mut().find(|(value, _)| **value == values[place].1) {
                Some((_, names)) => names.push(name),
                None => groups.push((&values[place].1, vec![name])),
            }
        }
        let sides: Vec<_> = groups.iter().map(|(value, names)| format!("{value} on {}", names.join(" and "))).collect();
        (sides.len() > 1).then(|| format!("{key} is {}", sides.join(", but ")))
    };
    first.iter().enumerate().filter_map(difference).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every field is named, so that a new setting cannot be left out here.
    fn settings(number: u32, flag: bool) -> MemberSettings {
        let large = u64::from(number);
        MemberSettings {
            default_days: number,
            max_days: number,
            deleted_grace: large,
            max_ahead: large,
            stream_bytes: large,
            owner_bytes: large,
            stream_partitions: number,
            owner_partitions: number,
            signed_reads: flag,
            serve_stale: !flag,
            access_ttl: 100 - large,
            erase_within: 100 - large,
            disk_reserve: Some(large),
            bucket_url: format!("s3://{number}"),
            cold_after: Some(large),
            chain_id: large,
            stream_registry: vec![number as u8].into(),
            storage_registry: vec![number as u8].into(),
        }
    }

    #[test]
    fn the_value_that_keeps_most_and_opens_least_wins_whoever_has_it() {
        let (careless, careful) = (settings(1, false), settings(9, true));
        let expected = format!("{:?}", Rules::of(&careful));
        assert_eq!(format!("{:?}", Rules::most_careful(&careless, [&careful, &careless].into_iter())), expected);
        assert_eq!(format!("{:?}", Rules::most_careful(&careful, [&careless, &careless].into_iter())), expected);
    }

    #[test]
    fn each_difference_names_the_setting_and_the_members() {
        let (one, other) = (settings(1, false), settings(9, true));
        let found = differences(&[("a", &one), ("b", &other), ("c", &one)]);
        assert_eq!(found.len(), describe(&one).len());
        assert_eq!(found[0], "retention.default_days is 1 on a and c, but 9 on b");
        assert_eq!(differences(&[("a", &one), ("b", &one)]), [""; 0]);
    }
}
