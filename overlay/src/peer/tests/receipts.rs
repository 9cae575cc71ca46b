//! Large messages between two servers of one cluster.

use std::time::Duration;

use bytes::Bytes;
use pombal_proto::overlay::delivery::{NeighborRequest, Receipt};

use super::harness::{Remote, delivery, id, message, part, standalone_peer, wait};
use crate::{
    dedup::DuplicateFilter,
    limits::{LARGE_MESSAGE_BYTES, RECEIPT_TIMEOUT},
    peer::{receipts::METHOD, state::Peer},
    rpc::STREAM_MESSAGE_TYPE,
};

const SECRET: &[u8] = b"the cluster's secret";

/// Padded with a field that no reader knows.
fn large(number: i64) -> Bytes {
    let mut bytes = message(&part(0), number).to_vec();
    prost::encoding::bytes::encode(99, &vec![0; LARGE_MESSAGE_BYTES], &mut bytes);
    bytes.into()
}

/// As another server of the cluster has it.
fn hash_of(number: i64) -> Bytes {
    Bytes::copy_from_slice(&DuplicateFilter::with_secret(1, SECRET).insert(&large(number)).unwrap())
}

fn relayed(to: &Remote) -> Vec<Bytes> {
    let bodies = to.rpcs().into_iter().filter_map(|rpc| rpc.body);
    bodies.filter(|body| body.type_url == STREAM_MESSAGE_TYPE).map(|body| body.value).collect()
}

/// A peer whose neighbours are a publisher, another server of its cluster, and a subscriber.
fn scene() -> (Peer, [Remote; 3]) {
    let mut peer = standalone_peer(1);
    peer.set_cluster_secret(SECRET);
    peer.set_cluster_peers(vec![(id(3), None)]);
    let remotes = [2, 3, 4].map(|byte| {
        let remote = Remote::connect(&mut peer, byte);
        remote.call(&mut peer, &delivery(), "handshake", NeighborRequest::default());
        remote.rpcs();
        remote
    });
    (peer, remotes)
}

fn confirm(peer: &mut Peer, from: &Remote, number: i64) {
    from.call(peer, &delivery(), METHOD, Receipt { hash: hash_of(number) });
}

#[test]
fn a_server_gets_every_large_message_for_which_it_sends_no_receipt() {
    let (mut peer, [publisher, server, subscriber]) = scene();
    let publish = |peer: &mut Peer, number| {
        assert!(publisher.flood(peer, large(number)).is_some());
        assert_eq!(relayed(&subscriber), [large(number)]);
    };
    publish(&mut peer, 1);
    assert_eq!(relayed(&server), [large(1)]);

    // One receipt comes before its message, one after, and one never.
    confirm(&mut peer, &server, 2);
    (2..=4).for_each(|number| publish(&mut peer, number));
    confirm(&mut peer, &server, 3);
    wait(&mut peer, RECEIPT_TIMEOUT - Duration::from_millis(1));
    assert!(relayed(&server).is_empty());
    wait(&mut peer, Duration::from_millis(1));
    assert_eq!(relayed(&server), [large(4)]);

    publish(&mut peer, 5);
    assert_eq!(relayed(&server), [large(5)]);
    confirm(&mut peer, &server, 5);
    publish(&mut peer, 6);
    assert_eq!(server.take::<Receipt>().1.hash, hash_of(6));
    peer.shut_down();
    assert_eq!(relayed(&server), [large(6)]);
}

#[test]
fn a_strangers_receipt_holds_nothing_back() {
    let (mut peer, [publisher, server, subscriber]) = scene();
    confirm(&mut peer, &subscriber, 1);
    publisher.flood(&mut peer, large(1));
    assert_eq!([&server, &subscriber].map(relayed), [[large(1)], [large(1)]]);
}
