//! Takes signed requests out of headers and bodies.

use http::HeaderMap;
use pombal_proto::request::{Envelope, HEADERS, Rejection, TARGETS_MAX};
use serde_json::Value;

use super::error::{ApiError, bad};

/// The most that JavaScript can hold exactly, and so sign.
const INTEGER_MAX: f64 = pombal_proto::limits::TIMESTAMP_MAX as f64;

pub fn from_headers(headers: &HeaderMap) -> Result<Envelope, Rejection> {
    // Browsers send header values as Latin-1.
    let text = |name| Some(headers.get(name)?.as_bytes().iter().copied().map(char::from).collect::<String>());
    let [Some(user), Some(issued_at), Some(nonce), Some(signature)] = HEADERS.map(text) else {
        return Err(Rejection::Incomplete);
    };
    Ok(Envelope { user, issued_at: issued_at.trim().parse().map_err(|_| Rejection::Incomplete)?, nonce, signature })
}

/// The body of a `purge` or a `stored`.
pub struct TargetList {
    /// Each timestamp and sequence number.
    pub numbers: Vec<(i64, i64)>,
    /// Each target as sent. Its other keys are not signed, and are echoed. As text, which can be a hundredth the size.
    pub objects: Vec<String>,
    /// A fault here is reported after any in the targets.
    pub envelope: Result<Envelope, Rejection>,
}

pub fn no_targets() -> ApiError {
    bad(format!("Body must carry 1-{TARGETS_MAX} targets of {{timestamp, sequenceNumber}}"))
}

pub fn from_body(bytes: &[u8]) -> Result<TargetList, ApiError> {
    if bytes.is_empty() {
        return Err(no_targets());
    }
    let body: Value = serde_json::from_slice(bytes).map_err(|cause| bad(format!("Body is not JSON: {cause}")))?;
    let integer =
        |value: &Value| value.as_f64().filter(|it| it.fract() == 0.0 && it.abs() <= INTEGER_MAX).map(|it| it as i64);
    let target = |target: &Value| {
        let numbers = (integer(&target["timestamp"])?, integer(&target["sequenceNumber"]).filter(|it| *it >= 0)?);
        Some((numbers, target.to_string()))
    };
    let targets = body["targets"].as_array().filter(|targets| (1..=TARGETS_MAX).contains(&targets.len()));
    let (numbers, objects) = targets.and_then(|targets| targets.iter().map(target).collect()).ok_or_else(no_targets)?;
    let text = |key: &str| body[key].as_str().map(str::to_owned);
    let envelope = match (text("user"), body["issuedAt"].as_f64(), text("nonce"), text("signature")) {
        (Some(user), Some(issued_at), Some(nonce), Some(signature)) => {
            Ok(Envelope { user, issued_at, nonce, signature })
        }
        _ => Err(Rejection::Incomplete),
    };
    Ok(TargetList { numbers, objects, envelope })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn targets_are_whole_numbers() {
        let parse = |targets: &str| from_body(format!(r#"{{"issuedAt":"1","targets":{targets}}}"#).as_bytes());
        let list = parse(r#"[{"timestamp":-5.0,"sequenceNumber":1e1,"id":"x"}]"#).unwrap();
        assert_eq!(list.numbers, [(-5, 10)]);
        assert!(list.objects[0].contains(r#""id":"x""#));
        assert_eq!(list.envelope.unwrap_err(), Rejection::Incomplete);

        let many = |count| format!("[{}]", vec![r#"{"timestamp":1,"sequenceNumber":0}"#; count].join(","));
        assert!(parse(&many(TARGETS_MAX)).is_ok());
        for targets in [
            &many(0),
            &many(TARGETS_MAX + 1),
            "null",
            "[1]",
            r#"[{"timestamp":1}]"#,
            r#"[{"timestamp":"1","sequenceNumber":0}]"#,
            r#"[{"timestamp":1.5,"sequenceNumber":0}]"#,
            r#"[{"timestamp":1e30,"sequenceNumber":0}]"#,
            r#"[{"timestamp":1,"sequenceNumber":-1}]"#,
        ] {
            assert_eq!(parse(targets).err(), Some(no_targets()), "{targets}");
        }
    }
}
