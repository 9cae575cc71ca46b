//! The streams, owners and publishers that an operator's command names.

use std::collections::BTreeSet;

use anyhow::{anyhow, ensure};
use bytes::Bytes;
use pombal_cluster::Inventory;
use pombal_node::{policy::model::Role, text::is_blank, usage::facts_of};
use pombal_proto::{
    Address, StreamId,
    archive::{NewRow, StreamListing},
};

/// An ML-DSA-87 public key, which is the longest id that signs.
const PUBLISHER_BYTES_MAX: usize = 2592;

/// A stream id, an address or an ENS name, in the spelling that the chain uses.
pub fn stream_or_owner(text: &str) -> anyhow::Result<String> {
    let text = text.trim_matches(is_blank);
    let is_owner = !text.contains('/');
    let id = format!("{text}{}", if is_owner { "/x" } else { "" }).parse::<StreamId>().map(|id| id.canonical());
    let is_sound = |id: &StreamId| id.owner().contains('.') || id.owner().parse::<Address>().is_ok();
    let id = id.ok().filter(is_sound).ok_or_else(|| anyhow!("{text:?} is no stream id, address or ENS name"))?;
    Ok(if is_owner { id.owner().to_owned() } else { id.to_string() })
}

pub fn owner(text: &str) -> anyhow::Result<String> {
    let subject = stream_or_owner(text)?;
    ensure!(!subject.contains('/'), "{subject:?} is a stream; its owner is the part before the first slash");
    Ok(subject)
}

pub fn publisher(text: &str) -> anyhow::Result<Bytes> {
    let text = text.trim_matches(is_blank).to_lowercase();
    let id = text.strip_prefix("0x").and_then(|digits| hex::decode(digits).ok());
    let id = id.ok_or_else(|| anyhow!("a publisher's id is 0x and hex digits, as `pombal show` prints it"))?;
    ensure!(
        (size_of::<Address>()..=PUBLISHER_BYTES_MAX).contains(&id.len()),
        "an address has 40 hex digits, and this has {}",
        2 * id.len()
    );
    Ok(id.into())
}

/// Whether that id published the row, or signed it through a gate.
pub fn is_by(row: &NewRow, author: &[u8]) -> bool {
    row.index.as_ref().is_some_and(|index| index.publisher == author || index.signer == author)
}

/// The stream itself, or the owner's streams.
pub fn streams_of<'a>(inventory: &'a Inventory, subject: &'a str) -> impl Iterator<Item = &'a StreamListing> {
    inventory.streams.iter().filter(move |it| it.stream_id == subject || StreamId::owner_of(&it.stream_id) == subject)
}

/// The known streams of a channel, given one of them or the id that they share.
///
/// Anyone can link a stream of theirs to a channel, or name another's in their own. So links count only within one owner.
pub fn channel(inventory: &Inventory, stream: &str) -> anyhow::Result<Vec<String>> {
    let owned = || streams_of(inventory, StreamId::owner_of(stream));
    let is_base = |base: &str| owned().any(|it| it.stream_id != base && Role::base_of(&it.stream_id) == base);
    let base = match inventory.stream(stream) {
        None if is_base(stream) => stream,
        _ => Role::base_of(stream),
    };
    let mut ids = BTreeSet::from_iter(owned().map(|it| it.stream_id.as_str()).filter(|id| Role::base_of(id) == base));
    let link = |listing| facts_of(listing).map_or("", |facts| facts.link.as_str());
    let linking: Vec<_> =
        owned().filter(|it| Role::base_of(link(it)) == base).map(|it| it.stream_id.as_str()).collect();
    ids.extend(linking);
    ensure!(!ids.is_empty(), "this provider holds no stream of the channel {base:?}; see `pombal streams`");
    Ok(ids.into_iter().map(str::to_owned).collect())
}

#[cfg(test)]
mod tests {
    use pombal_proto::archive::{CatalogEntry, StreamFacts};

    use super::*;

    #[test]
    fn a_channel_has_its_owners_linked_streams_and_nobody_elses() {
        let listing = |(id, link): (&str, &str)| {
            let facts = Some(StreamFacts { link: link.into(), ..StreamFacts::default() });
            let entry = Some(CatalogEntry { facts, ..CatalogEntry::default() });
            StreamListing { stream_id: id.into(), entry, ..StreamListing::default() }
        };
        let streams = [
            ("a.eth/extra", "a.eth/room-1"),
            ("a.eth/room-1", ""),
            ("a.eth/room-1-1", ""),
            ("a.eth/room-3", "a.eth/room-1"),
            ("a.eth/roomy-1", ""),
            ("b.eth/room-3", "a.eth/room-1"),
        ];
        let inventory = Inventory { streams: streams.map(listing).into(), ..Inventory::default() };
        for name in ["a.eth/room", "a.eth/room-1", "a.eth/room-2", "a.eth/room-3"] {
            assert_eq!(channel(&inventory, name).unwrap(), ["a.eth/extra", "a.eth/room-1", "a.eth/room-3"], "{name}");
        }
        assert_eq!(channel(&inventory, "a.eth/room-1-1").unwrap(), ["a.eth/room-1-1"]);
        assert_eq!(channel(&inventory, "b.eth/room-3").unwrap(), ["b.eth/room-3"]);
        assert!(channel(&inventory, "a.eth/roo").is_err());
    }

    #[test]
    fn a_publisher_that_was_cut_short_is_refused() {
        assert_eq!(publisher(&format!(" 0X{}\u{200b}", "AB".repeat(20))).unwrap()[..], [0xab; 20]);
        assert!(publisher(&format!("0x{}", "ab".repeat(19))).unwrap_err().to_string().contains("has 38"));
    }
}
