//! Small files that people write by hand, in whatever their editor saves.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

const FILE_BYTES_MAX: u64 = 4 << 20;

/// Reads UTF-8, or UTF-16 with a BOM, and returns it with no BOM, plain line ends and plain spaces.
pub fn read_text(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(FILE_BYTES_MAX + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > FILE_BYTES_MAX {
        return Err(io::Error::other("it is larger than 4 MiB"));
    }
    decode(&bytes).ok_or_else(|| io::Error::other("it is not UTF-8 text"))
}

fn decode(bytes: &[u8]) -> Option<String> {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| match bytes.as_chunks() {
        (pairs, []) => char::decode_utf16(pairs.iter().copied().map(unit)).collect::<Result<String, _>>().ok(),
        _ => None,
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes)?,
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes)?,
        _ => str::from_utf8(bytes).ok()?.to_owned(),
    };
    Some(text.replace(['\u{feff}', '\u{200b}'], "").replace("\r\n", "\n").replace('\r', "\n").replace('\u{a0}', " "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn editors_habits_make_no_difference() {
        let windows = "\u{feff}a\u{a0}= 1\r\nb = 2\r\n";
        let little: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big: Vec<u8> = windows.encode_utf16().flat_map(u16::to_be_bytes).collect();
        for bytes in [windows.as_bytes(), &little, &big, b"a = 1\rb = 2\r"] {
            assert_eq!(decode(bytes).unwrap(), "a = 1\nb = 2\n");
        }
        assert_eq!(decode(b"caf\xe9"), None);
    }
}
