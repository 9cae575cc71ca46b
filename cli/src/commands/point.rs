//! A place in a partition's history, as people type and read it.

use std::{
    fmt,
    time::{Duration, UNIX_EPOCH},
};

use pombal_node::clock;
use pombal_proto::{archive::Target, limits::TIMESTAMP_MAX};

/// The first millisecond of the year 10000.
const UNWRITABLE_TIME: u64 = 253_402_300_800_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Point {
    pub timestamp: i64,
    pub sequence: Option<u32>,
}

pub fn point(text: &str) -> Result<Point, &'static str> {
    if let Ok(time) = humantime::parse_rfc3339_weak(text.trim()) {
        return Ok(Point { timestamp: clock::millis(time).cast_signed(), sequence: None });
    }
    let (timestamp, sequence) = text.split_once(':').map_or((text, None), |(first, second)| (first, Some(second)));
    let timestamp = timestamp.trim().parse().ok().filter(|it| (0..=TIMESTAMP_MAX).contains(it));
    match (timestamp, sequence.map(|it| it.trim().parse()).transpose()) {
        (Some(timestamp), Ok(sequence)) => Ok(Point { timestamp, sequence }),
        _ => Err("write milliseconds since 1970, as in 1789000000000 or 1789000000000:2, \
                  or a time in UTC, as in 2026-09-10T00:26:40Z"),
    }
}

/// For a time at which no sequence number makes sense.
pub fn timestamp(text: &str) -> Result<u64, &'static str> {
    match point(text)? {
        Point { timestamp, sequence: None } => Ok(timestamp.cast_unsigned()),
        _ => Err("write a time, without a sequence number"),
    }
}

/// In UTC.
pub fn time(millis: u64) -> String {
    match millis {
        ..UNWRITABLE_TIME => humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_millis(millis)).to_string(),
        _ => format!("{millis} ms"),
    }
}

impl Point {
    /// The one position that it names.
    pub fn target(self) -> Target {
        Target { timestamp: self.timestamp.cast_unsigned(), sequence: self.sequence.unwrap_or(0) }
    }

    /// Says so, if it has as many digits as a recent time in another unit.
    pub fn wrong_unit(self) -> Option<String> {
        let unit = match self.timestamp.checked_ilog10()? + 1 {
            10 => "seconds",
            16 => "microseconds",
            _ => return None,
        };
        Some(format!("{} looks like {unit}, and timestamps are in milliseconds", self.timestamp))
    }
}

impl fmt::Display for Point {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.timestamp)?;
        self.sequence.map_or(Ok(()), |sequence| write!(f, ":{sequence}"))
    }
}

#[test]
fn a_point_is_milliseconds_or_a_time_in_utc() {
    let at = |sequence| Ok(Point { timestamp: 1_789_000_000_000, sequence });
    assert_eq!(point(" 1789000000000 : 2"), at(Some(2)));
    for text in ["1789000000000", "2026-09-10T00:26:40Z", "2026-09-10 00:26:40", &time(1_789_000_000_000)] {
        assert_eq!(point(text), at(None), "{text}");
    }
    for text in ["2026-09-10", "2026-09-10T02:26:40+02:00", "-1", "1789000000.5", ""] {
        assert!(point(text).is_err(), "{text}");
    }
    let units = ["0", "1789000000", "1789000000000", "1789000000000000"].map(|text| point(text).unwrap().wrong_unit());
    assert_eq!(units.map(|unit| unit.is_some()), [false, true, false, true]);
    assert_eq!(time(u64::MAX), format!("{} ms", u64::MAX));
}
