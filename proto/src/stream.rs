//! Stream ids and their partitions.

use std::{borrow::Borrow, fmt, str::FromStr, sync::Arc};

use crate::limits::{PARTITIONS_MAX, STREAM_ID_BYTES_MAX};

/// A stream's id, exactly as written: `<owner address or ENS name>/<path>`, or a legacy id without a slash.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct StreamId(Arc<str>);

/// One partition of a stream, written `<stream id>#<partition>`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct StreamPart {
    pub stream: StreamId,
    pub partition: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidStream {
    #[error("a stream id must have 1 to {STREAM_ID_BYTES_MAX} bytes, and this one has {0}")]
    Length(usize),
    #[error("a stream partition is written <stream id>#<number below {PARTITIONS_MAX}>")]
    Partition,
}

impl StreamId {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The address or ENS name before the first slash.
    pub fn owner(&self) -> &str {
        StreamId::owner_of(&self.0)
    }

    /// The same for an id that is held as text.
    pub fn owner_of(id: &str) -> &str {
        id.split('/').next().unwrap_or_default()
    }

    pub fn part(&self, partition: u32) -> StreamPart {
        StreamPart { stream: self.clone(), partition }
    }

    /// The id as the registry spells it: the owner in lower case, the path unchanged.
    pub fn canonical(&self) -> StreamId {
        match self.0.split_once('/') {
            Some((owner, path)) => StreamId(format!("{}/{path}", owner.to_ascii_lowercase()).into()),
            None => self.clone(),
        }
    }
}

impl FromStr for StreamId {
    type Err = InvalidStream;

    fn from_str(text: &str) -> Result<Self, InvalidStream> {
        match text.len() {
            1..=STREAM_ID_BYTES_MAX => Ok(StreamId(text.into())),
            length => Err(InvalidStream::Length(length)),
        }
    }
}

impl FromStr for StreamPart {
    type Err = InvalidStream;

    fn from_str(text: &str) -> Result<Self, InvalidStream> {
        let (stream, digits) = text.rsplit_once('#').ok_or(InvalidStream::Partition)?;
        match digits.parse::<u32>() {
            // One spelling only, since the text is hashed into the partition's key on the network.
            Ok(partition) if partition < PARTITIONS_MAX && partition.to_string() == digits => {
                Ok(stream.parse::<StreamId>()?.part(partition))
            }
            _ => Err(InvalidStream::Partition),
        }
    }
}

impl Borrow<str> for StreamId {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for StreamId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Display for StreamPart {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}#{}", self.stream, self.partition)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_partition_has_one_spelling() {
        assert_eq!("a/b#c#7".parse::<StreamPart>().unwrap().to_string(), "a/b#c#7");
        for text in ["a/b", "a/b#", "a/b#07", "a/b#+7", "a/b#-1", "a/b#100", "#1"] {
            assert!(text.parse::<StreamPart>().is_err(), "{text}");
        }
    }

    #[test]
    fn only_the_owner_is_lower_cased() {
        assert_eq!("0xAB/Pombo-DM-1".parse::<StreamId>().unwrap().canonical().as_str(), "0xab/Pombo-DM-1");
        assert_eq!("Legacy".parse::<StreamId>().unwrap().canonical().as_str(), "Legacy");
    }
}
