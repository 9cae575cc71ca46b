//! The three shapes in which rows are served.

use std::io;

use pombal_cluster::Row;
use pombal_proto::{Message, archive::ContentKind, frame};
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Format {
    /// The received bytes, each after its length.
    Raw,
    /// A JSON array of messages.
    Object,
    /// A JSON array of what the index knows.
    Metadata,
}

impl Format {
    pub fn content_type(self) -> &'static str {
        match self {
            Format::Raw => "application/octet-stream",
            Format::Object | Format::Metadata => "application/json",
        }
    }
}

/// Turns the pages of one response into its bytes.
pub struct Encoder {
    format: Format,
    has_rows: bool,
}

impl Encoder {
    pub fn new(format: Format) -> Encoder {
        Encoder { format, has_rows: false }
    }

    /// Fails only if a stored message is damaged.
    pub fn page(&mut self, rows: &[Row], is_last: bool) -> io::Result<Vec<u8>> {
        let message_bytes: usize = rows.iter().map(|row| frame::HEADER_BYTES + row.message.len()).sum();
        let mut out = Vec::with_capacity(match self.format {
            Format::Raw => message_bytes,
            Format::Object => 2 * message_bytes + 64 * rows.len(),
            Format::Metadata => 160 * rows.len(),
        });
        for row in rows {
            if self.format != Format::Raw {
                out.push(if std::mem::replace(&mut self.has_rows, true) { b',' } else { b'[' });
            }
            match self.format {
                Format::Raw => frame::write(&mut out, &row.message),
                Format::Object => write_object(&mut out, row)?,
                Format::Metadata => write_metadata(&mut out, row)?,
            }
        }
        if is_last && self.format != Format::Raw {
            out.extend_from_slice(if self.has_rows { b"]" } else { b"[]" });
        }
        Ok(out)
    }
}

fn write_object(out: &mut Vec<u8>, row: &Row) -> io::Result<()> {
    let message = Message::parse(row.message.clone()).map_err(io::Error::other)?;
    let content = message.content().ok_or_else(|| io::Error::other("a stored message has no content"))?;
    write_value(out, r#"{"streamId":"#, message.part.stream.as_str())?;
    write_value(out, r#","streamPartition":"#, message.part.partition)?;
    out.push(b',');
    write_position_and_publisher(out, row)?;
    write_value(out, r#","msgChainId":"#, &message.chain_id)?;
    write_value(out, r#","messageType":0,"contentType":"#, content.content_type)?;
    write_value(out, r#","encryptionType":"#, content.encryption)?;
    out.extend_from_slice(br#","content":"#);
    match row.index.content_kind() {
        ContentKind::Json => out.extend_from_slice(content.text().as_bytes()),
        // No row may break the page that it is in.
        ContentKind::BrokenJson => write_value(out, "", content.text())?,
        ContentKind::Opaque => write_hex(out, "\"", &content.data)?,
    }
    write_hex(out, r#","signature":""#, &message.signature)?;
    if let Some(key_id) = &content.key_id {
        write_value(out, r#","groupKeyId":"#, key_id)?;
    }
    write_end(out, row)
}

fn write_metadata(out: &mut Vec<u8>, row: &Row) -> io::Result<()> {
    out.push(b'{');
    write_position_and_publisher(out, row)?;
    let size = (row.index.content_kind() == ContentKind::Opaque).then_some(row.index.content_bytes);
    write_value(out, r#","size":"#, size)?;
    write_end(out, row)
}

fn write_position_and_publisher(out: &mut Vec<u8>, row: &Row) -> io::Result<()> {
    write_value(out, r#""timestamp":"#, row.position.timestamp)?;
    write_value(out, r#","sequenceNumber":"#, row.position.sequence)?;
    write_hex(out, r#","publisherId":"0x"#, &row.index.publisher)
}

/// An unknown receipt time is left out: clients would take a zero for a real one.
fn write_end(out: &mut Vec<u8>, row: &Row) -> io::Result<()> {
    if let Some(stored_at) = row.index.stored_at {
        write_value(out, r#","storedAt":"#, stored_at)?;
    }
    out.push(b'}');
    Ok(())
}

fn write_value(out: &mut Vec<u8>, lead: &str, value: impl Serialize) -> io::Result<()> {
    out.extend_from_slice(lead.as_bytes());
    Ok(serde_json::to_writer(out, &value)?)
}

/// `lead` opens the string.
fn write_hex(out: &mut Vec<u8>, lead: &str, bytes: &[u8]) -> io::Result<()> {
    out.extend_from_slice(lead.as_bytes());
    let start = out.len();
    out.resize(start + 2 * bytes.len(), 0);
    const_hex::encode_to_slice(bytes, &mut out[start..]).map_err(io::Error::other)?;
    out.push(b'"');
    Ok(())
}

#[cfg(test)]
mod tests {
    use pombal_cluster::Position;
    use pombal_proto::signature;
    use serde_json::Value;

    use super::*;
    use crate::policy::ingest::Candidate;

    fn row(name: &str, stored_at: Option<i64>) -> Row {
        let vectors: Value = serde_json::from_str(include_str!("../../../tests/vectors/messages.json")).unwrap();
        let case = vectors["messages"].as_array().unwrap().iter().find(|case| case["name"] == name).unwrap();
        let message = Message::parse(hex::decode(case["bytesHex"].as_str().unwrap()).unwrap().into()).unwrap();
        let (signed, kind) = (signature::verify(&message).unwrap(), message.content().unwrap().kind());
        let new = Candidate { message, signed, kind, arrived_at: 0 }.to_row(false);
        let index = pombal_proto::archive::RowIndex { stored_at, ..new.index.unwrap() };
        Row { position: Position { timestamp: new.timestamp, sequence: new.sequence }, index, message: new.message }
    }

    /// One row a page, between empty pages: where pages end must make no difference.
    fn encode(format: Format, rows: &[Row]) -> Vec<u8> {
        let mut encoder = Encoder::new(format);
        let mut pages = vec![encoder.page(&[], false).unwrap()];
        pages.extend(rows.chunks(1).map(|page| encoder.page(page, false).unwrap()));
        pages.push(encoder.page(&[], true).unwrap());
        assert_eq!(pages.concat(), Encoder::new(format).page(rows, true).unwrap());
        pages.concat()
    }

    /// The value that JavaScript would read, in which every number is a double.
    fn as_javascript(value: Value) -> Value {
        match value {
            Value::Number(number) => number.as_f64().into(),
            Value::Array(items) => items.into_iter().map(as_javascript).collect(),
            Value::Object(members) => members.into_iter().map(|(key, value)| (key, as_javascript(value))).collect(),
            other => other,
        }
    }

    #[test]
    fn the_golden_responses_are_matched() {
        let vectors: Value = serde_json::from_str(include_str!("../../../tests/vectors/responses.json")).unwrap();
        let cases = vectors["responses"].as_array().unwrap();
        assert_eq!(cases.len(), 13);
        for case in cases {
            let name = case["name"].as_str().unwrap();
            let names = case["messages"].as_array().unwrap();
            let rows: Vec<Row> = names.iter().map(|name| row(name.as_str().unwrap(), None)).collect();
            assert_eq!(hex::encode(encode(Format::Raw, &rows)), case["raw"]["bodyHex"], "{name}");
            assert_eq!(Format::Raw.content_type(), case["raw"]["contentType"]);

            let ours = String::from_utf8(encode(Format::Object, &rows)).unwrap();
            // A Rust string cannot hold a lone surrogate, so that one escape is compared as text.
            let value = |text: &str| as_javascript(serde_json::from_str(&text.replace(r"\ud800", "<ud800>")).unwrap());
            match case["object"]["bodyText"].as_str() {
                Some(theirs) if name == "evm-json-unnormalised" => assert_eq!(value(&ours), value(theirs)),
                Some(theirs) => assert_eq!(ours, theirs, "{name}"),
                None => assert_eq!(value(&ours)[0]["content"], "", "upstream throws on {name}"),
            }
        }
    }

    #[test]
    fn metadata_has_a_size_only_where_object_has_hex() {
        let rows = [row("evm-json", Some(7)), row("evm-empty-binary", None)];
        let [json, binary] = rows.each_ref().map(|Row { position, index, .. }| {
            let Position { timestamp, sequence } = position;
            format!(
                r#""timestamp":{timestamp},"sequenceNumber":{sequence},"publisherId":"0x{}""#,
                hex::encode(&index.publisher)
            )
        });
        let expected = format!(r#"[{{{json},"size":null,"storedAt":7}},{{{binary},"size":0}}]"#);
        assert_eq!(String::from_utf8(encode(Format::Metadata, &rows)).unwrap(), expected);
        assert!(encode(Format::Object, &rows[..1]).ends_with(br#","storedAt":7}]"#));
    }
}
