//! The hash by which `pombal verify` compares replicas. Everything here blocks.

use std::io;

use pombal_proto::archive::{DigestResponse, LargePayload};
use prost::Message;
use ring::digest::{Context, SHA256};
use rocksdb::ReadOptions;

use crate::{
    error::damaged,
    families::{DEFAULT, ERASED, FAMILIES, INDEX},
    location::Location,
    payload_keys::{self as keys, OWN, PAYLOAD},
    rocks::to_io,
    view::View,
};

impl View {
    /// Reads every payload that this member should hold, against the hash that all members have of it.
    fn check_large_payloads(&self) -> io::Result<()> {
        for pair in self.walk(PAYLOAD, &keys::end_of(PAYLOAD)) {
            let (key, value) = pair?;
            let payload = LargePayload::decode(&*value).map_err(damaged)?;
            let is_sound = match self.locate(&keys::row_in(&key)?)? {
                Some(Location::Local(place)) => {
                    blake3::hash(&self.database().segments()?.read(&place)?) == *payload.hash()
                }
                _ => payload.is_cold,
            };
            if !is_sound {
                return Err(damaged("a large message is not the one that its row names"));
            }
        }
        Ok(())
    }

    /// Reads everything on this member's disk, and so checks every checksum too.
    pub fn digest(&self) -> io::Result<DigestResponse> {
        self.check_large_payloads()?;
        let mut hash = Context::new(&SHA256);
        let mut rows = 0;
        for (number, name) in (0u8..).zip(FAMILIES).filter(|(_, name)| *name != ERASED) {
            let mut options = ReadOptions::default();
            options.fill_cache(false);
            let mut cursor = self.borrow_dependent().raw_iterator_cf_opt(self.borrow_owner().family(name), options);
            cursor.seek_to_first();
            while let Some((key, value)) = cursor.item() {
                if name == DEFAULT && key.starts_with(OWN) {
                    cursor.seek(keys::end_of(OWN));
                    continue;
                }
                let [key_length, value_length] = [key, value].map(|bytes| (bytes.len() as u32).to_be_bytes());
                [&[number][..], &key_length, &value_length, key, value].iter().for_each(|bytes| hash.update(bytes));
                rows += u64::from(name == INDEX);
                cursor.next();
            }
            cursor.status().map_err(to_io)?;
        }
        Ok(DigestResponse { rows, sha256: hash.finish().as_ref().to_vec().into() })
    }
}
