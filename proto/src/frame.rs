//! The `raw` format: messages back to back, each after its length as four big-endian bytes.

/// The length that precedes a message.
pub const HEADER_BYTES: usize = 4;

pub fn write(out: &mut Vec<u8>, message: &[u8]) {
    let length = u32::try_from(message.len()).expect("messages are limited to far less than 4 GiB");
    out.extend_from_slice(&length.to_be_bytes());
    out.extend_from_slice(message);
}

pub fn message_length(header: [u8; HEADER_BYTES]) -> usize {
    u32::from_be_bytes(header) as usize
}
