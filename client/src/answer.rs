//! A storage node's answer, read as far as it makes sense. Its end proves nothing: it may have been cut anywhere.

use bytes::{Buf, Bytes};
use pombal_proto::{frame, wire::StreamMessage};
use prost::Message;
use serde::Deserialize;

/// One row, as either format shows it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Line {
    pub place: Place,
    pub publisher: Vec<u8>,
    /// Empty in the `metadata` format.
    pub message: Bytes,
    /// Only the `metadata` format has this and the next.
    pub stored_at: Option<i64>,
    /// The content's bytes, unless it is unencrypted JSON.
    pub size: Option<u64>,
}

/// More than a body of real messages has. Empty frames would otherwise take twenty times its size.
fn lines_max(body_bytes: usize) -> usize {
    1024 + body_bytes / 64
}

/// A timestamp and a sequence number.
pub type Place = (i64, i64);

#[derive(Clone, Debug, Default)]
pub struct Answer {
    pub lines: Vec<Line>,
    /// The transfer ended properly, and all of it parsed.
    pub seems_whole: bool,
    /// How many were received.
    pub bytes: usize,
}

impl Answer {
    pub fn from_raw(mut body: Bytes, has_ended: bool) -> Answer {
        let bytes = body.len();
        let mut lines: Vec<Line> = Vec::new();
        while let Some(length) = body.first_chunk().map(|header| frame::message_length(*header))
            && length <= body.len() - frame::HEADER_BYTES
            && lines.len() < lines_max(bytes)
        {
            body.advance(frame::HEADER_BYTES);
            let message = body.split_to(length);
            let (place, publisher) = match StreamMessage::decode(message.clone()).ok().and_then(|it| it.id) {
                Some(id) => ((id.timestamp, id.sequence.into()), id.publisher.into()),
                // It has no place of its own to be paired by, and will be skipped as malformed.
                None => (lines.last().map_or((-1, 0), |line| line.place), Vec::new()),
            };
            lines.push(Line { place, publisher, message, ..Line::default() });
        }
        Answer { lines, seems_whole: has_ended && body.is_empty(), bytes }
    }

    pub fn from_metadata(body: &[u8], has_ended: bool) -> Answer {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Row {
            timestamp: i64,
            sequence_number: i64,
            publisher_id: String,
            stored_at: Option<i64>,
            size: Option<u64>,
        }

        let mut lines = Vec::new();
        let mut rest = body.trim_ascii();
        while let Some((b'[' | b',', after)) = rest.split_first() {
            let mut rows = serde_json::Deserializer::from_slice(after).into_iter();
            rest = after.trim_ascii_start();
            let Some(Ok(Row { timestamp, sequence_number, publisher_id, stored_at, size })) = rows.next() else {
                break;
            };
            let publisher = hex::decode(publisher_id.trim_start_matches("0x")).unwrap_or_default();
            lines.push(Line { place: (timestamp, sequence_number), publisher, message: Bytes::new(), stored_at, size });
            rest = after[rows.byte_offset()..].trim_ascii_start();
        }
        Answer { lines, seems_whole: has_ended && rest == b"]", bytes: body.len() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_of_empty_frames_is_cut_short_and_does_not_seem_whole() {
        let Answer { lines, seems_whole, .. } = Answer::from_raw(vec![0; 1 << 20].into(), true);
        assert_eq!((lines.len(), seems_whole), (17_408, false));
    }

    #[test]
    fn metadata_that_is_cut_anywhere_gives_its_whole_rows_and_does_not_seem_whole() {
        let row = |stamp| format!(r#"{{"timestamp":5,"sequenceNumber":1,"publisherId":"0xAb","size":null{stamp}}}"#);
        let body = format!("[{}, {}]", row(r#","storedAt":9"#), row(""));
        let Answer { lines, seems_whole, .. } = Answer::from_metadata(body.as_bytes(), true);
        let line = Line { place: (5, 1), publisher: vec![0xab], ..Line::default() };
        assert!(seems_whole && lines == [Line { stored_at: Some(9), ..line.clone() }, line]);
        for cut in 0..body.len() {
            let answer = Answer::from_metadata(&body.as_bytes()[..cut], true);
            assert!(!answer.seems_whole && answer.lines == lines[..body[..cut].matches('}').count()], "{cut}");
        }
        assert!(Answer::from_metadata(b"[]", true).seems_whole && !Answer::from_metadata(b"[]", false).seems_whole);
    }
}
