//! What a stream's on-chain metadata means. Anyone can write any text there.

use std::collections::HashMap;

use pombal_proto::{Address, StreamId, limits::PARTITIONS_MAX};
use serde_json::value::RawValue;

#[derive(Clone, Debug, PartialEq)]
pub struct Metadata {
    /// Zero if the count is invalid, so that such a stream costs nothing.
    pub partitions: u32,
    pub storage_days: Option<f64>,
    pub gate: Option<Address>,
    /// The stream whose gate also guards this one.
    pub link: Option<StreamId>,
}

/// Members are left unparsed, so that an oddity in one, such as a lone surrogate in a name, cannot hide the gate.
fn members(text: &str) -> HashMap<String, &RawValue> {
    serde_json::from_str(text).unwrap_or_default()
}

fn string(value: Option<&&RawValue>) -> Option<String> {
    // Read as bytes, which unlike a `String` may hold a lone surrogate.
    let bytes: bytes::Bytes =
        serde_json::from_str(value.map(|value| value.get()).filter(|it| it.starts_with('"'))?).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

impl Metadata {
    /// Pombo's own fields are a second JSON document, held as a string in `description`.
    pub fn parse(text: &str) -> Metadata {
        let outer = members(text);
        let partitions = match outer.get("partitions").map(|count| count.get().parse::<f64>()) {
            None => 1,
            Some(Ok(count)) if count.fract() == 0.0 && (0.0..=f64::from(PARTITIONS_MAX)).contains(&count) => {
                count as u32
            }
            Some(_) => 0,
        };
        let description = string(outer.get("description")).unwrap_or_default();
        let inner = members(&description);
        let gate = string(inner.get("g")).and_then(|gate| gate.parse().ok());
        let link = string(inner.get("ln")).and_then(|link| Some(link.parse::<StreamId>().ok()?.canonical()));
        let storage_days = outer.get("storageDays").and_then(|days| days.get().parse().ok());
        Metadata { partitions, storage_days, gate, link }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn partition_counts() {
        for (text, partitions) in [
            ("not json", 1),
            ("[]", 1),
            ("{}", 1),
            (r#"{"partitions": 12 }"#, 12),
            (r#"{"partitions":3.0,"other":1e999}"#, 3),
            (r#"{"partitions":100}"#, 100),
            (r#"{"partitions":101}"#, 0),
            (r#"{"partitions":-1}"#, 0),
            (r#"{"partitions":1.5}"#, 0),
            (r#"{"partitions":"3"}"#, 0),
            (r#"{"partitions":null}"#, 0),
        ] {
            assert_eq!(Metadata::parse(text).partitions, partitions, "{text}");
        }
    }

    #[test]
    fn only_a_number_is_a_retention_period() {
        for (days, expected) in
            [("30", Some(30.0)), ("0.5", Some(0.5)), ("\"30\"", None), ("null", None), ("[1]", None)]
        {
            assert_eq!(Metadata::parse(&format!(r#"{{"storageDays":{days}}}"#)).storage_days, expected, "{days}");
        }
    }

    #[test]
    fn gates_and_links() {
        let gate = Address([0xab; 20]);
        let parse = |inner: &str| Metadata::parse(&serde_json::json!({ "description": inner }).to_string());
        assert_eq!(parse(&format!(r#"{{"g":"{gate}"}}"#)).gate, Some(gate));
        assert_eq!(parse(&format!(r#"{{"n":"\ud83d","g":"{gate}"}}"#)).gate, Some(gate));
        assert_eq!(
            Metadata::parse(&format!(r#"{{"description":"{{\"n\":\"\ud83d\",\"g\":\"{gate}\"}}"}}"#)).gate,
            Some(gate)
        );
        assert_eq!(parse(r#"{"g":"0xab"}"#).gate, None);
        assert_eq!(parse(r#"{"ln":"0xAB/Chat-1"}"#).link.unwrap().as_str(), "0xab/Chat-1");
        assert_eq!(parse(r#"{"ln":""}"#).link, None);
        assert_eq!(Metadata::parse(&format!(r#"{{"description":{{"g":"{gate}"}}}}"#)).gate, None);
    }
}
