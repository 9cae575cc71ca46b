//! Where a message's bytes are to be had.

use bytes::Bytes;
use pombal_proto::archive::{LargePayload, Place};

/// A payload in the bucket.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Remote {
    pub object: u64,
    pub offset: u64,
    pub bytes: u32,
    pub hash: Bytes,
}

impl From<&LargePayload> for Remote {
    fn from(payload: &LargePayload) -> Remote {
        let fingerprint = payload.fingerprint.clone().unwrap_or_default();
        Remote { object: payload.object, offset: payload.offset, bytes: fingerprint.bytes, hash: fingerprint.hash }
    }
}

/// Of a large payload.
#[derive(Clone, Debug)]
pub enum Location {
    Local(Place),
    Cold(Remote),
}

/// Of any message, once this member's disk has been read.
pub enum Found {
    Bytes(Bytes),
    Cold(Remote),
}
