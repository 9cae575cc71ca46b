//! Small files that people write by hand, in whatever their editor saves.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

const FILE_MIB_MAX: u64 = 4;

/// Reads UTF-8, or UTF-16 with a byte order mark.
pub fn read_text(path: &Path) -> io::Result<String> {
    read_text_up_to(path, FILE_MIB_MAX)
}

pub fn read_text_up_to(path: &Path, mib_max: u64) -> io::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take((mib_max << 20) + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > mib_max << 20 {
        return Err(io::Error::other(format!("it is larger than {mib_max} MiB")));
    }
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if is_malformed { Err(io::Error::other("it is not UTF-8 text")) } else { Ok(text.into_owned()) }
}

/// White space, and the characters without width that come along when a key is pasted or two files are joined.
pub fn is_blank(character: char) -> bool {
    character.is_whitespace() || matches!(character, '\u{200b}' | '\u{feff}')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_encoding_with_a_mark_gives_the_same_text() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let read = |bytes: &[u8]| std::fs::write(&file, bytes).and_then(|()| read_text(file.path()));
        let marked = "\u{feff}a = 'caf\u{e9}\u{a0}1'\r\n";
        let little: Vec<u8> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big: Vec<u8> = marked.encode_utf16().flat_map(u16::to_be_bytes).collect();
        for bytes in [marked.as_bytes(), &little, &big] {
            assert_eq!(read(bytes).unwrap(), "a = 'caf\u{e9}\u{a0}1'\r\n");
        }
        assert_eq!(read(b"caf\xe9").unwrap_err().to_string(), "it is not UTF-8 text");
    }
}
