//! The nonces of signed requests, each of which is good once.

use std::io;

use pombal_proto::archive::{Blank, Nonce};

use super::Changes;
use crate::{
    families::{NONCE_AGES, NONCES},
    limits::REMOVALS_PER_COMMAND_MAX,
};

impl Changes<'_> {
    /// Returns whether the nonce was new.
    pub(super) fn spend(&mut self, nonce: &Nonce) -> io::Result<bool> {
        if let Some(attempt) = self.get::<u64>(NONCES, &nonce.digest)? {
            return Ok(attempt == nonce.attempt);
        }
        self.put(NONCES, &nonce.digest, &nonce.attempt);
        self.put(NONCE_AGES, &[&nonce.issued_at.to_be_bytes()[..], &nonce.digest].concat(), &Blank {});
        Ok(true)
    }

    /// Returns whether there are more.
    pub(super) fn forget_nonces(&mut self, issued_before: u64) -> io::Result<bool> {
        let database = self.database;
        let mut count = 0;
        for item in database.walk(NONCE_AGES, &[], &issued_before.to_be_bytes()).take(REMOVALS_PER_COMMAND_MAX) {
            let (key, _) = item?;
            self.delete(NONCES, key.get(size_of::<u64>()..).unwrap_or_default());
            self.delete(NONCE_AGES, &key);
            count += 1;
        }
        Ok(count == REMOVALS_PER_COMMAND_MAX)
    }
}
