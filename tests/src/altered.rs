//! The copies that a relay can make of a message, all as well signed as the original.

use bytes::Bytes;
use pombal_proto::{
    Address,
    wire::{Content, ContentType, Encryption, StreamMessage, stream_message::Body},
};
use prost::Message;

/// The order of secp256k1, as its high and low halves.
const ORDER: (u128, u128) = (0xffffffff_ffffffff_ffffffff_fffffffe, 0xbaaedce6_af48a03b_bfd25e8c_d0364141);

/// Panics unless the change shows in the bytes.
pub fn reencode(message: &Bytes, change: impl FnOnce(&mut StreamMessage)) -> Bytes {
    let mut decoded = StreamMessage::decode(message.clone()).unwrap();
    change(&mut decoded);
    let encoded = Bytes::from(decoded.encode_to_vec());
    assert_ne!(encoded, message);
    encoded
}

/// The same message with the other signature that recovers to its signer: `n − s`, and the other `v`.
pub fn high_s_twin(message: &Bytes) -> Bytes {
    reencode(message, |message| {
        let signature = &message.signature;
        let half = |start: usize| u128::from_be_bytes(signature[start..start + 16].try_into().unwrap());
        let (low, borrow) = ORDER.1.overflowing_sub(half(48));
        let high = ORDER.0 - half(32) - u128::from(borrow);
        let v = if signature[64] == 27 { 28 } else { 27 };
        let twin = [&signature[..32], &high.to_be_bytes(), &low.to_be_bytes(), &[v]].concat();
        assert_eq!(Address::recover(&[1; 32], &twin), Address::recover(&[1; 32], signature));
        message.signature = twin.into();
    })
}

fn content(message: &mut StreamMessage) -> &mut Content {
    match &mut message.body {
        Some(Body::Content(content)) => content,
        _ => panic!("it has no content"),
    }
}

/// With about this many bytes of a field that nobody knows.
pub fn padded(message: &Bytes, bytes: usize) -> Bytes {
    [&message[..], &[0xa0, 0x06, 0].repeat(bytes.div_ceil(3))].concat().into()
}

/// With the first byte of its content at the end of its chain id, and the rest marked as `kind`.
pub fn with_first_byte_moved(message: &Bytes, kind: ContentType) -> Bytes {
    reencode(message, |message| {
        let first = content(message).data.split_to(1)[0];
        content(message).content_type = kind as i32;
        message.id.as_mut().expect("it has an id").chain_id.push(first.into());
    })
}

/// Marked as encrypted under this key.
pub fn with_key_id(message: &Bytes, key_id: &str) -> Bytes {
    reencode(message, |message| {
        content(message).encryption = Encryption::Aes as i32;
        content(message).key_id = Some(key_id.to_owned());
    })
}

/// With the digits of its previous reference at the end of its chain id.
pub fn with_previous_moved(message: &Bytes) -> Bytes {
    reencode(message, |message| {
        let previous = message.previous.take().expect("it has a previous reference");
        let digits = format!("{}{}", previous.timestamp, previous.sequence);
        message.id.as_mut().expect("it has an id").chain_id.push_str(&digits);
    })
}
