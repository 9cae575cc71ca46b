//! gzip for answers that are mostly hex. Their content is encrypted or compressed, so the fastest level is enough to take
//! back most of the doubling.
//!
//! tower-http's compression layer does not fit here. It compresses on the async threads, where a core gets through about
//! 100 MiB a second, and it would compress a cached answer again for every reader. Its parser of `Accept-Encoding` is private.

use std::{
    io::{self, Write},
    sync::Arc,
};

use flate2::{Compression, write::GzEncoder};
use http::{HeaderMap, header};
use pombal_cluster::Row;
use pombal_proto::archive::ContentKind;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Of binary content in the first page. Less is not worth the time.
const WORTHWHILE_BYTES: u32 = 64 << 10;

pub fn is_accepted(headers: &HeaderMap) -> bool {
    let lists = headers.get_all(header::ACCEPT_ENCODING).iter().filter_map(|value| value.to_str().ok());
    lists.flat_map(|list| list.split(',')).any(|item| {
        let (name, weight) = item.split_once(';').unwrap_or((item, "q=1"));
        let weight = weight.split_once('=').and_then(|(_, number)| number.trim().parse::<f32>().ok());
        name.trim().eq_ignore_ascii_case("gzip") && weight.is_some_and(|weight| weight > 0.0)
    })
}

pub fn is_worthwhile(first_page: &[Row]) -> bool {
    let opaque = first_page.iter().filter(|row| row.index.content_kind() == ContentKind::Opaque);
    opaque.map(|row| row.index.content_bytes).sum::<u32>() >= WORTHWHILE_BYTES
}

pub struct Gzip {
    encoder: GzEncoder<Vec<u8>>,
    _permit: OwnedSemaphorePermit,
}

impl Gzip {
    /// `None` if `permits` has none left.
    pub fn try_new(permits: &Arc<Semaphore>) -> Option<Gzip> {
        let permit = permits.clone().try_acquire_owned().ok()?;
        Some(Gzip { encoder: GzEncoder::new(Vec::new(), Compression::fast()), _permit: permit })
    }

    /// The next piece of the gzip stream. It holds all of `plain`.
    pub fn page(&mut self, plain: &[u8], is_last: bool) -> io::Result<Vec<u8>> {
        self.encoder.get_mut().reserve(plain.len() / 16 * 9 + 64);
        self.encoder.write_all(plain)?;
        if is_last { self.encoder.try_finish() } else { self.encoder.flush() }?;
        Ok(std::mem::take(self.encoder.get_mut()))
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn gunzip_reads_pages_of_hex_that_take_little_over_half_the_room() {
        let hex = |bytes| hex::encode((0..bytes).map(|_| rand::random()).collect::<Vec<u8>>());
        let (pages, mut gzip, mut file) = (
            [hex(200_000), String::new(), hex(1), hex(90_000), String::new()],
            Gzip::try_new(&Arc::new(Semaphore::new(1))).unwrap(),
            tempfile::NamedTempFile::new().unwrap(),
        );
        for (number, page) in pages.iter().enumerate() {
            file.write_all(&gzip.page(page.as_bytes(), number == pages.len() - 1).unwrap()).unwrap();
        }
        let output = Command::new("gzip").arg("-dc").stdin(file.reopen().unwrap()).output().unwrap();
        assert!(output.status.success() && output.stdout == pages.concat().as_bytes());
        assert!(file.as_file().metadata().unwrap().len() < output.stdout.len() as u64 * 56 / 100);
    }

    #[test]
    fn only_a_client_that_names_it_gets_it() {
        for (value, expected) in [
            ("gzip, deflate, br", true),
            ("br;q=1, GZIP ; q=0.5", true),
            ("gzip;q=0", false),
            ("identity", false),
            ("", false),
        ] {
            assert_eq!(
                is_accepted(&HeaderMap::from_iter([(header::ACCEPT_ENCODING, value.parse().unwrap())])),
                expected,
                "{value}"
            );
        }
    }
}
