//! Paths and queries, read as leniently as the clients' reference server reads them, with the same error texts.

use std::borrow::Cow;

use http::Request;
use percent_encoding::percent_decode_str;
use pombal_cluster::{Filter, Position, Selection};

use super::{
    error::{ApiError, bad},
    format::Format,
    limits::LAST_COUNT_MAX,
};

#[derive(Debug, PartialEq, Eq)]
pub enum Route {
    Capabilities,
    /// `kind` is unchecked, because access is judged first.
    History {
        target: Target,
        kind: String,
    },
    Summary(Target),
    Storage(Target),
}

#[derive(Debug, PartialEq, Eq)]
pub struct Target {
    /// Exactly as sent, and not necessarily a valid id.
    pub stream: String,
    /// As sent and as signed, and not necessarily one that a stream can have.
    pub partition: i64,
}

impl Target {
    /// An impossible number stands as `u32::MAX`, which is always empty.
    pub fn stored_partition(&self) -> u32 {
        self.partition.try_into().unwrap_or(u32::MAX)
    }
}

/// The size of the URL and the headers together.
pub fn head_bytes<B>(request: &Request<B>) -> usize {
    let url_bytes = request.uri().path_and_query().map_or(0, |url| url.as_str().len());
    let header_bytes: usize = request.headers().iter().map(|(name, value)| name.as_str().len() + value.len()).sum();
    url_bytes + header_bytes
}

/// Clients write the slashes in a stream's id as `%2F`, but some proxies decode them. So a path is read from its end, and
/// all that lies between `streams` and the route's own segments is the id.
pub fn route(path: &str) -> Result<Route, ApiError> {
    let path = path.trim_start_matches('/');
    let segments: Vec<&str> = path.strip_suffix('/').unwrap_or(path).split('/').collect();
    let is = |segment: &str, name: &str| segment.eq_ignore_ascii_case(name);
    let (stream, section, partition, kind) = match segments[..] {
        [only] if is(only, "capabilities") => return Ok(Route::Capabilities),
        [_, ref stream @ .., data, partitions, partition, kind] if is(data, "data") && is(partitions, "partitions") => {
            (stream.join("/"), data, partition, Some(kind))
        }
        [_, ref stream @ .., section, partitions, partition] if is(partitions, "partitions") => {
            (stream.join("/"), section, partition, None)
        }
        _ => return Err(ApiError::NoSuchRoute),
    };
    if !is(segments[0], "streams") || stream.is_empty() || partition.is_empty() || kind == Some("") {
        return Err(ApiError::NoSuchRoute);
    }
    let target = |complaint: &str, parse: fn(&str) -> Option<i64>| {
        let stream = decode_segment(&stream)?;
        let text = decode_segment(partition)?;
        let partition = parse(&text).ok_or_else(|| bad(format!("{complaint}: {text}")))?;
        Ok(Target { stream, partition })
    };
    let complaint = r#"Path parameter "partition" not a number"#;
    match kind {
        Some(kind) => Ok(Route::History { target: target(complaint, parse_int)?, kind: decode_segment(kind)? }),
        None if is(section, "metadata") => target(complaint, parse_int).map(Route::Summary),
        None if is(section, "storage") => {
            target("Partition is not a number", |text| text.parse().ok()).map(Route::Storage)
        }
        None => Err(ApiError::NoSuchRoute),
    }
}

fn decode_segment(segment: &str) -> Result<String, ApiError> {
    let is_escape =
        |after: &str| after.as_bytes().first_chunk::<2>().is_some_and(|it| it.iter().all(u8::is_ascii_hexdigit));
    let decoded = percent_decode_str(segment).decode_utf8().ok().filter(|_| segment.split('%').skip(1).all(is_escape));
    decoded.map(Cow::into_owned).ok_or_else(|| bad(format!("Bad percent-encoding in the path: {segment}")))
}

/// JavaScript's `parseInt`: as many digits as there are, after optional space, sign and `0x`. Saturates.
fn parse_int(text: &str) -> Option<i64> {
    let text = text.trim_start_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
    let (sign, text) = text.strip_prefix('-').map_or((1, text.strip_prefix('+').unwrap_or(text)), |text| (-1, text));
    let (radix, text) = text.strip_prefix("0x").or(text.strip_prefix("0X")).map_or((10, text), |text| (16, text));
    let digits = text.chars().map_while(|c| c.to_digit(radix).map(i64::from));
    digits.reduce(|number, digit| number.saturating_mul(radix.into()).saturating_add(digit)).map(|number| sign * number)
}

struct Parameters<'a>(&'a str);

impl Parameters<'_> {
    /// A repeated parameter is its values joined by commas.
    fn get(&self, name: &str) -> Option<String> {
        let values = form_urlencoded::parse(self.0.as_bytes()).filter(|(key, _)| key == name);
        values.map(|(_, value)| value.into_owned()).reduce(|all, next| all + "," + &next)
    }

    fn number(&self, name: &str) -> Result<Option<i64>, ApiError> {
        let parse = |text: String| {
            parse_int(&text).ok_or_else(|| bad(format!(r#"Query parameter "{name}" not a number: {text}"#)))
        };
        self.get(name).map(parse).transpose()
    }
}

pub fn history(kind: &str, query: &str) -> Result<(Format, Selection), ApiError> {
    let parameters = Parameters(query);
    let format = match parameters.get("format").as_deref() {
        None | Some("object") => Format::Object,
        Some("raw") => Format::Raw,
        Some("metadata") => Format::Metadata,
        Some(other) => return Err(bad(format!(r#"Query parameter "format" is invalid: {other}"#))),
    };
    let selection = match kind {
        "last" => last(&parameters)?,
        "from" | "range" => range(&parameters, kind == "range")?,
        _ => return Err(bad("Unknown resend type")),
    };
    Ok((format, selection))
}

fn range(parameters: &Parameters<'_>, has_end: bool) -> Result<Selection, ApiError> {
    if has_end && (parameters.get("fromOffset").is_some() || parameters.get("toOffset").is_some()) {
        return Err(bad(
            r#"Query parameters "fromOffset" and "toOffset" are no longer supported. Please use "fromTimestamp" and "toTimestamp"."#,
        ));
    }
    let from =
        parameters.number("fromTimestamp")?.ok_or_else(|| bad(r#"Query parameter "fromTimestamp" required."#))?;
    let no_end = r#"Query parameter "toTimestamp" required as well. To request all messages since a timestamp, use the endpoint /streams/:id/data/partitions/:partition/from"#;
    let to = if has_end { parameters.number("toTimestamp")?.ok_or_else(|| bad(no_end))? } else { i64::MAX };

    let publisher = parameters.get("publisherId");
    let chain_id = parameters.get("msgChainId").filter(|id| has_end && !id.is_empty());
    if has_end && publisher.as_ref().is_some_and(|id| !id.is_empty()) != chain_id.is_some() {
        return Err(bad(r#"Invalid combination of "publisherId" and "msgChainId""#));
    }
    let filter = Filter { publisher: publisher.as_deref().map(publisher_id).transpose()?, chain_id };

    let from_sequence = parameters.number("fromSequenceNumber")?.unwrap_or(0);
    let to_sequence = if has_end { parameters.number("toSequenceNumber")? } else { None };
    let from = position(from, from_sequence).unwrap_or(Position::FIRST);
    Ok(end(to, to_sequence).map_or(NOTHING, |to| Selection::Range { from, to, filter }))
}

fn last(parameters: &Parameters<'_>) -> Result<Selection, ApiError> {
    let count = parameters.number("count")?.unwrap_or(1).clamp(0, LAST_COUNT_MAX as i64) as usize;
    let to = match (parameters.number("toTimestamp")?, parameters.number("toSequenceNumber")?) {
        (Some(timestamp), sequence) => end(timestamp, sequence),
        (None, None) => Some(Position::LAST),
        (None, Some(_)) => return Err(bad(r#"Query parameter "toSequenceNumber" needs "toTimestamp""#)),
    };
    Ok(to.map_or(NOTHING, |to| Selection::Last { count, to }))
}

const NOTHING: Selection = Selection::Last { count: 0, to: Position::FIRST };

/// Rows have no negative numbers, so a bound that has one moves inwards to the nearest place where a row can be.
fn end(timestamp: i64, sequence: Option<i64>) -> Option<Position> {
    match sequence.unwrap_or(i64::MAX) {
        ..0 => position(timestamp.saturating_sub(1), i64::MAX),
        sequence => position(timestamp, sequence),
    }
}

fn position(timestamp: i64, sequence: i64) -> Option<Position> {
    Some(Position { timestamp: timestamp.try_into().ok()?, sequence: sequence.clamp(0, u32::MAX.into()) as u32 })
}

fn publisher_id(text: &str) -> Result<Vec<u8>, ApiError> {
    match text.strip_prefix("0x").filter(|digits| !digits.is_empty() && digits.bytes().all(|b| b.is_ascii_hexdigit())) {
        // An odd number of digits is allowed and matches nobody, as the empty id does.
        Some(digits) => Ok(hex::decode(digits).unwrap_or_default()),
        None => Err(bad(format!(r#"Query parameter "publisherId" not valid: {text}"#))),
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};

    use super::*;

    #[test]
    fn integers_are_read_as_javascript_reads_them() {
        for (text, number) in
            [("12abc", 12), ("1.9", 1), ("1e3", 1), ("0x10", 16), ("007", 7), ("-3", -3), (" \t+4", 4)]
        {
            assert_eq!(parse_int(text), Some(number), "{text}");
        }
        assert_eq!(parse_int(&"9".repeat(40)), Some(i64::MAX));
        for text in ["", "abc", "-", "0x", "--1", "-+1", ".5", "٣"] {
            assert_eq!(parse_int(text), None, "{text}");
        }
    }

    #[test]
    fn paths() {
        let target = |partition| Target { stream: "0xAB/a+b".into(), partition };
        let last = |partition| Ok(Route::History { target: target(partition), kind: "last".into() });
        assert_eq!(route("/streams/0xAB%2Fa+b/data/partitions/007/last"), last(7));
        assert_eq!(route("//Streams/0xAB%2fa+b/DATA/Partitions/-1/last/"), last(-1));
        assert_eq!(route("/streams/0xAB%2Fa+b/metadata/partitions/1x"), Ok(Route::Summary(target(1))));
        assert_eq!(route("/streams/0xAB%2Fa+b/storage/partitions/1"), Ok(Route::Storage(target(1))));
        assert_eq!(route("/Capabilities/"), Ok(Route::Capabilities));
        for path in [
            "/",
            "/stream/a/data/partitions/0/last",
            "/streams/data/partitions/0/last",
            "/streams/a/data/partitions//last",
            "/streams/a/data/partitions/0/last/more",
            "/streams//data/partitions/0/last",
            "/streams/a/data/partitions/0",
        ] {
            assert_eq!(route(path), Err(ApiError::NoSuchRoute), "{path}");
        }
        for (path, error) in [
            ("/streams/a/data/partitions/x%20y/last", r#"Path parameter "partition" not a number: x y"#),
            ("/streams/a/storage/partitions/x", "Partition is not a number: x"),
            ("/streams/a%zz/data/partitions/0/last", "Bad percent-encoding in the path: a%zz"),
            ("/streams/a%ff/data/partitions/0/last", "Bad percent-encoding in the path: a%ff"),
        ] {
            assert_eq!(route(path), Err(bad(error)));
        }
    }

    #[test]
    fn the_first_fault_of_a_query_is_the_one_reported() {
        for (kind, query, start) in [
            ("purge", "format=RAW", r#"Query parameter "format" is invalid: RAW"#),
            ("last", "format=raw&format=raw", r#"Query parameter "format" is invalid: raw,raw"#),
            ("Last", "count=x", "Unknown resend type"),
            ("last", "count", r#"Query parameter "count" not a number: "#),
            ("range", "toOffset=1", r#"Query parameters "fromOffset" and "toOffset" are no longer"#),
            ("from", "toOffset=1", r#"Query parameter "fromTimestamp" required."#),
            ("range", "fromTimestamp=a+b", r#"Query parameter "fromTimestamp" not a number: a b"#),
            ("range", "fromTimestamp=1&publisherId=x", r#"Query parameter "toTimestamp" required as well."#),
            ("range", "fromTimestamp=1&toTimestamp=x", r#"Query parameter "toTimestamp" not a number: x"#),
            ("range", "fromTimestamp=1&toTimestamp=2&publisherId=x", "Invalid combination"),
            ("range", "fromTimestamp=1&toTimestamp=2&msgChainId=c", "Invalid combination"),
            ("range", "fromTimestamp=1&toTimestamp=2&publisherId=", r#"Query parameter "publisherId" not valid: "#),
            ("from", "fromTimestamp=1&publisherId=0xg", r#"Query parameter "publisherId" not valid: 0xg"#),
            ("from", "fromTimestamp=1&fromSequenceNumber=x", r#"Query parameter "fromSequenceNumber" not a number: x"#),
        ] {
            let error = history(kind, query).unwrap_err().to_string();
            assert!(error.starts_with(start), "{kind}?{query}: {error}");
        }
    }

    #[test]
    fn counts_and_filters() {
        for (query, count) in [("", 1), ("count=5&count=9", 5), ("count=-1", 0), ("count=10001", 10_000)] {
            assert_eq!(history("last", query), Ok((Format::Object, Selection::Last { count, to: Position::LAST })));
        }
        let before = Selection::Last { count: 2, to: Position { timestamp: 9, sequence: 3 } };
        assert_eq!(history("last", "count=2&toTimestamp=9&toSequenceNumber=3"), Ok((Format::Object, before)));
        let filter = |kind, query: &str| match history(kind, &format!("fromTimestamp=1&toTimestamp=2&{query}")) {
            Ok((_, Selection::Range { filter, .. })) => (filter.publisher, filter.chain_id),
            other => panic!("{other:?}"),
        };
        assert_eq!(
            filter("range", "publisherId=0xAb&msgChainId=chain%2F%C3%A4+1"),
            (Some(vec![0xab]), Some("chain/ä 1".into()))
        );
        assert_eq!(filter("from", "publisherId=0xabc&msgChainId=c"), (Some(vec![]), None));
        assert_eq!(filter("range", "msgChainId="), (None, None));
    }

    fn bound() -> impl Strategy<Value = (i64, i64)> {
        let number = || select(&[-i64::MAX, -2, -1, 0, 1, 2, 1 << 31, 1 << 32, i64::MAX][..]);
        (number(), number())
    }

    /// With the words of the routes, which a stream's owner is free to use.
    const ID_SEGMENTS: &[&str] = &["a", "0", "", "data", "metadata", "storage", "partitions", "last", "streams"];

    const NOISE: &[&str] =
        &["/", "%", "%2F", "%c3", "é", "+", "&", "=", "-", "0x", "9", " ", "count", "fromTimestamp=", "\0", "#"];

    proptest! {
        #![proptest_config(ProptestConfig { cases: 20_000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn bounds_compare_as_pairs_whatever_their_size_or_sign(
            from in bound(),
            to in bound(),
            row in (0..3i64, select(vec![0, 1, 2, i64::from(i32::MAX)])),
        ) {
            let query = format!(
                "fromTimestamp={}&fromSequenceNumber={}&toTimestamp={}&toSequenceNumber={}",
                from.0, from.1, to.0, to.1
            );
            let is_selected = match history("range", &query).unwrap().1 {
                Selection::Range { from, to, .. } => (from..=to).contains(&position(row.0, row.1).unwrap()),
                Selection::Last { count, .. } => count > 0,
            };
            prop_assert_eq!(is_selected, (from..=to).contains(&row));
        }

        #[test]
        fn a_proxy_that_decodes_slashes_changes_no_route(
            segments in vec(select(ID_SEGMENTS), 1..6),
            end in select(&["data/partitions/1/last", "metadata/partitions/1", "storage/partitions/1"][..]),
        ) {
            let [decoded, sent] = ["/", "%2F"].map(|slash| format!("/streams/0xab{slash}{}/{end}", segments.join(slash)));
            prop_assert_eq!(route(&decoded), Ok(route(&sent).unwrap()));
        }

        #[test]
        fn any_stream_id_survives_the_path_and_any_noise_is_survived(pieces in vec(select(NOISE), 1..8)) {
            let noise = pieces.concat();
            let encoded = percent_encoding::utf8_percent_encode(&noise, percent_encoding::NON_ALPHANUMERIC);
            let expected = Route::Summary(Target { stream: noise.clone(), partition: 3 });
            prop_assert_eq!(route(&format!("/streams/{encoded}/metadata/partitions/3")), Ok(expected));
            let _ = (route(&format!("/streams/{noise}/data/partitions/{noise}/{noise}")), history("from", &noise));
        }
    }
}
