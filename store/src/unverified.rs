//! Lists the rows that were stored while the chain was unreachable. Everything here blocks.

use std::io;

use bytes::Bytes;
use pombal_proto::archive::{RowIndex, Unverified};
use prost::Message;

use crate::{
    database::Database,
    error::damaged,
    families::{INDEX, UNVERIFIED},
    limits::PAGE_BYTES,
};

const ROWS_PER_PAGE_MAX: usize = 256;
/// Undecidable rows are passed over quickly, but not for free.
const KEYS_PER_PAGE_MAX: usize = 16_384;

/// Some of one stream's unverified rows, without their messages. Their verdicts fit in one command.
#[derive(Default)]
pub struct UnverifiedPage {
    /// Each with its key.
    pub rows: Vec<(Bytes, RowIndex)>,
    /// Where the next page starts. `None` after the last.
    pub next: Option<Bytes>,
}

impl Database {
    /// `start` is empty, or the `next` of the page before.
    pub fn unverified(&self, stream: &str, start: &[u8], with_undecidable: bool) -> io::Result<UnverifiedPage> {
        let Some(stream_number) = self.stream_number(stream) else { return Ok(UnverifiedPage::default()) };
        let (first, end) = (stream_number.to_be_bytes(), (stream_number + 1).to_be_bytes());
        let mut page = UnverifiedPage::default();
        let mut bytes = 0;
        for (examined, item) in self.walk(UNVERIFIED, start.max(&first), &end).enumerate() {
            let (key, note) = item?;
            if bytes >= PAGE_BYTES || page.rows.len() >= ROWS_PER_PAGE_MAX || examined >= KEYS_PER_PAGE_MAX {
                page.next = Some(key.into());
                break;
            }
            let is_wanted = with_undecidable || !Unverified::decode(&*note).map_err(damaged)?.is_undecidable;
            // It may have been removed since the walk began.
            if is_wanted && let Some(index) = self.get::<RowIndex>(INDEX, &key)? {
                bytes += index.encoded_len();
                page.rows.push((key.into(), index));
            }
        }
        Ok(page)
    }

    /// `None` if the row has been removed.
    pub fn index(&self, key: &[u8]) -> io::Result<Option<RowIndex>> {
        self.get(INDEX, key)
    }
}
