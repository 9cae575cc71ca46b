//! gzip for answers that are mostly hex. Their content is encrypted or compressed, so there is nothing to match, and
//! Huffman coding alone takes back the doubling at a fraction of the usual cost.

use std::io;

use http::{HeaderMap, header};
use miniz_oxide::deflate::core::{
    CompressionStrategy, CompressorOxide, TDEFLFlush, TDEFLStatus, compress_to_output,
    create_comp_flags_from_zip_params,
};
use pombal_cluster::Row;
use pombal_proto::archive::ContentKind;

const HEADER: [u8; 10] = [0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 0, 0xff];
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

/// Each page is coded by itself, so a slow reader holds no compressor.
#[derive(Default)]
pub struct Gzip {
    checksum: crc32fast::Hasher,
    length: Option<u32>,
}

impl Gzip {
    pub fn page(&mut self, plain: &[u8], is_last: bool) -> io::Result<Vec<u8>> {
        let mut out = Vec::with_capacity(plain.len() / 16 * 9 + 64);
        if self.length.is_none() {
            out.extend(HEADER);
        }
        let length = self.length.unwrap_or(0).wrapping_add(plain.len() as u32);
        self.length = Some(length);
        self.checksum.update(plain);

        let flags = create_comp_flags_from_zip_params(1, -15, CompressionStrategy::HuffmanOnly as i32);
        let flush = if is_last { TDEFLFlush::Finish } else { TDEFLFlush::Sync };
        let (status, taken) = compress_to_output(&mut Box::new(CompressorOxide::new(flags)), plain, flush, |piece| {
            out.extend_from_slice(piece);
            true
        });
        if taken != plain.len() || !matches!(status, TDEFLStatus::Okay | TDEFLStatus::Done) {
            return Err(io::Error::other("a page could not be compressed"));
        }
        if is_last {
            out.extend([self.checksum.clone().finalize(), length].map(u32::to_le_bytes).as_flattened());
        }
        Ok(out)
    }
}

#[cfg(test)]
mod tests {
    use std::{io::Write, process::Command};

    use super::*;

    #[test]
    fn gunzip_reads_pages_of_hex_that_take_little_over_half_the_room() {
        let hex = |bytes| hex::encode((0..bytes).map(|_| rand::random()).collect::<Vec<u8>>());
        let (pages, mut gzip, mut file) = (
            [hex(200_000), String::new(), hex(1), hex(90_000), String::new()],
            Gzip::default(),
            tempfile::NamedTempFile::new().unwrap(),
        );
        for (number, page) in pages.iter().enumerate() {
            file.write_all(&gzip.page(page.as_bytes(), number == pages.len() - 1).unwrap()).unwrap();
        }
        let output = Command::new("gzip").arg("-dc").stdin(file.reopen().unwrap()).output().unwrap();
        assert!(output.status.success() && output.stdout == pages.concat().as_bytes());
        assert!(file.as_file().metadata().unwrap().len() < output.stdout.len() as u64 * 55 / 100);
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
