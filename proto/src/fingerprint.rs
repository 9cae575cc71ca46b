//! What stands for a message's bytes where they are not at hand. Replicas go by it, so it is part of format 2.

use bytes::Bytes;

use crate::{
    Message,
    archive::{Fingerprint, LargePayload, RowIndex},
};

impl Fingerprint {
    pub fn of(bytes: &Bytes, index: &RowIndex) -> Fingerprint {
        let bare = Fingerprint { hash: Fingerprint::hash_of(bytes), bytes: bytes.len() as u32, ..Default::default() };
        // Ingest and imports have ruled out a message that does not parse.
        let Ok(message) = Message::parse(bytes.clone()) else { return bare };
        Fingerprint {
            reading: Bytes::copy_from_slice(&message.reading_hash()),
            oddness: message.oddness(index.content_kind(), &index.signer),
            is_canonical: message.is_canonical(),
            ..bare
        }
    }

    pub fn hash_of(bytes: &[u8]) -> Bytes {
        Bytes::copy_from_slice(blake3::hash(bytes).as_bytes())
    }

    /// For two messages that have one [digest](crate::signature::Signed::digest).
    pub fn is_same_reading(&self, other: &Fingerprint) -> bool {
        self.reading == other.reading || self.reading.is_empty() || other.reading.is_empty()
    }
}

impl LargePayload {
    pub fn bytes(&self) -> u32 {
        self.fingerprint.as_ref().map_or(0, |fingerprint| fingerprint.bytes)
    }

    pub fn hash(&self) -> &[u8] {
        self.fingerprint.as_ref().map_or(&[], |fingerprint| &fingerprint.hash)
    }
}
