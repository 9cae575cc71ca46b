//! JSON as JavaScript writes it.

use std::borrow::Cow;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

pub type Object = Map<String, Value>;

/// Half of a surrogate pair is read as U+FFFD. JavaScript writes one wherever it has cut a text inside an emoji.
pub fn parse<T: DeserializeOwned>(text: &str) -> Option<T> {
    serde_json::from_str(&without_lone_surrogates(text)).ok()
}

/// The UTF-16 unit of the `\uXXXX` that starts at `at`.
fn escaped_unit(text: &str, at: usize) -> Option<u16> {
    u16::from_str_radix(text.get(at..at + 6)?.strip_prefix("\\u")?, 16).ok()
}

fn without_lone_surrogates(text: &str) -> Cow<'_, str> {
    let mut mended = Cow::Borrowed(text);
    let mut next = 0;
    while let Some(offset) = text.as_bytes().get(next..).and_then(|rest| rest.iter().position(|&byte| byte == b'\\')) {
        let at = next + offset;
        next = at + 2;
        match (escaped_unit(text, at), escaped_unit(text, at + 6)) {
            (Some(0xd800..=0xdbff), Some(0xdc00..=0xdfff)) => next = at + 12,
            (Some(0xd800..=0xdfff), _) => mended.to_mut().replace_range(at..at + 6, "\\ufffd"),
            _ => {}
        }
    }
    mended
}

/// A time or a count, which JavaScript keeps as a double. Anything else counts as zero.
pub fn number(value: Option<&Value>) -> f64 {
    value.and_then(Value::as_f64).unwrap_or(0.0)
}

/// Anything but an object counts as an empty one.
pub fn object(value: Option<&Value>) -> Object {
    value.and_then(Value::as_object).cloned().unwrap_or_default()
}

/// Anything but an array counts as an empty one.
pub fn array(value: Option<&Value>) -> &[Value] {
    value.and_then(Value::as_array).map_or(&[], Vec::as_slice)
}

/// The object under `key`, which is made if there is none.
pub fn object_at<'a>(parent: &'a mut Object, key: &str) -> &'a mut Object {
    let value = parent.entry(key).or_insert(Value::Null);
    if !value.is_object() {
        *value = Object::new().into();
    }
    value.as_object_mut().expect("it has just been made one")
}

/// The array under `key`, which is made if there is none.
pub fn array_at<'a>(parent: &'a mut Object, key: &str) -> &'a mut Vec<Value> {
    let value = parent.entry(key).or_insert(Value::Null);
    if !value.is_array() {
        *value = Value::Array(Vec::new());
    }
    value.as_array_mut().expect("it has just been made one")
}

/// As `0x` and lower-case hex.
pub fn to_hex(bytes: &[u8]) -> String {
    format!("0x{}", hex::encode(bytes))
}

/// With or without `0x`.
pub fn from_hex(text: &str) -> Option<Vec<u8>> {
    hex::decode(text.strip_prefix("0x").unwrap_or(text)).ok()
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn any_utf16_text_reads_as_its_lossy_form(units in vec(select(&[0x5c, 0x75, 0x64, 0xe9, 0xd83d, 0xdd4a][..]), 0..12)) {
            let write = |unit: &u16| match *unit {
                0x5c => "\\\\".to_owned(),
                0xd800.. => format!("\\u{unit:04x}"),
                _ => String::from_utf16_lossy(&[*unit]),
            };
            let text = format!("\"{}\"", units.iter().map(write).collect::<String>());
            prop_assert_eq!(parse::<String>(&text), Some(String::from_utf16_lossy(&units)));
        }

        #[test]
        fn no_text_makes_it_panic(text in r#"[\\ud83é"+]{0,24}"#) {
            parse::<Value>(&text);
        }
    }
}
