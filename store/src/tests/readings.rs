//! Several readings of one signature. The store takes the digest on trust, so nothing here is really signed.

use pombal_proto::wire::{self, ContentType, Encryption, stream_message::Body};
use prost::Message as _;

use super::{removal::*, *};
use crate::limits::READINGS_MAX;

const CHAIN_ID: &str = "abcdefghijklmnopqrst";

fn copy(chain_id: &str, content: wire::Content, padding: usize) -> NewRow {
    let id = wire::MessageId {
        stream_id: "a/b".into(),
        partition: 1,
        timestamp: 5,
        publisher: vec![1; 20].into(),
        chain_id: chain_id.into(),
        ..Default::default()
    };
    let message = wire::StreamMessage {
        id: Some(id),
        signature: vec![1; 65].into(),
        scheme: wire::SignatureScheme::Evm as i32,
        body: Some(Body::Content(content)),
        ..Default::default()
    };
    // Field 100, with a zero.
    row(5, 0, ContentKind::Opaque, [message.encode_to_vec(), [0xa0, 0x06, 0].repeat(padding)].concat())
}

fn binary() -> wire::Content {
    wire::Content { data: "\x02{}".into(), content_type: ContentType::Binary as i32, ..Default::default() }
}

/// Their content is longer than that of [`binary`] by `extra_bytes`.
pub fn altered(extra_bytes: usize) -> impl Strategy<Value = NewRow> {
    let data = Bytes::from([&binary().data[..], &vec![b' '; extra_bytes]].concat());
    let moved = wire::Content { data: data.slice(1..), content_type: ContentType::Json as i32, ..binary() };
    let [plain, keyed, encrypted] = [(); 3].map(|()| wire::Content { data: data.clone(), ..binary() });
    let encrypted = wire::Content { encryption: Encryption::Aes as i32, ..encrypted };
    let with_key =
        |content: &wire::Content, key: u8| wire::Content { key_id: Some(key.to_string()), ..content.clone() };
    prop_oneof![
        Just(copy(&format!("{CHAIN_ID}\x02"), moved, 0)),
        (1..9usize).prop_map(move |padding| copy(CHAIN_ID, plain.clone(), padding)),
        any::<u8>().prop_map(move |key| copy(CHAIN_ID, with_key(&encrypted, key), 0)),
        any::<u8>().prop_map(move |key| copy(CHAIN_ID, with_key(&keyed, key), 0)),
    ]
}

#[test]
fn the_original_comes_first_wherever_it_arrives_among_altered_copies() {
    let config = Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(40) };
    proptest!(config, |(mut copies in vec(altered(0), 1..10), place in any::<prop::sample::Index>(), is_one_batch in any::<bool>())| {
        let (_dir, database) = newest_database();
        let original = copy(CHAIN_ID, binary(), 0);
        copies.insert(place.index(copies.len() + 1), original.clone());
        (7..).zip(&mut copies).for_each(|(time, copy)| copy.index.as_mut().unwrap().stored_at = Some(time));
        copies.chunks(if is_one_batch { 99 } else { 1 }).for_each(|batch| drop(append(&database, batch.into())));

        let rows = drain(scan(&database, Selection::Last { count: 99, to: Position::LAST }));
        prop_assert_eq!(&rows[0].message, &original.message);
        prop_assert!(rows.len() <= READINGS_MAX && rows.iter().all(|row| row.index.stored_at == Some(7)));
        let summary = summarize(database.clone(), key::partition(1, 1)).unwrap();
        prop_assert_eq!(summary.bytes, rows.iter().map(|row| row.message.len() as u64).sum::<u64>());
        prop_assert!(append(&database, copies.clone()).iter().all(|outcome| *outcome == RowOutcome::Duplicate));

        purge(&database, Some(pb::purge::Right::Everything(pb::Blank {})), &[5]);
        prop_assert_eq!(held(&database), []);
        prop_assert!(append(&database, copies).iter().all(|outcome| *outcome == RowOutcome::Erased));
    });
}

#[test]
fn the_first_to_arrive_is_never_pushed_out_however_many_likelier_copies_follow() {
    let encrypted = |key: u8, content_type: ContentType| wire::Content {
        encryption: Encryption::Aes as i32,
        key_id: Some(key.to_string()),
        content_type: content_type as i32,
        ..binary()
    };
    for original in [copy(CHAIN_ID, encrypted(0, ContentType::Binary), 0), copy("an odd chain id", binary(), 0)] {
        let (_dir, database) = newest_database();
        append(&database, vec![original.clone()]);
        append(&database, (1..9).map(|key| copy(CHAIN_ID, encrypted(key, ContentType::Json), 0)).collect());
        append(&database, vec![copy(CHAIN_ID, binary(), 0)]);
        let rows = drain(scan(&database, Selection::Last { count: 99, to: Position::LAST }));
        assert!(rows.len() == READINGS_MAX && rows.iter().any(|row| row.message == original.message));
    }
}
