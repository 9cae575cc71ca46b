//! One partition's neighbours and the messages between them, against scripted nodes.

use bytes::Bytes;
use pombal_proto::{
    overlay::delivery::{
        InterleaveRequest, InterleaveResponse, LeavePartitionNotice, NeighborRequest, NeighborResponse, NeighborUpdate,
    },
    wire,
};
use prost::Message;

use super::harness::*;
use crate::{
    address::NodeId,
    limits::{FRAME_BYTES_MAX, NEIGHBOR_SEARCH_DELAY, NEIGHBORS_MAX, NEIGHBORS_WANTED, UPDATE_PERIOD},
    peer::{flood::PublishError, state::Peer},
    rpc::STREAM_MESSAGE_TYPE,
};

fn neighbor(peer: &mut Peer, byte: u8) -> Remote {
    let remote = Remote::connect(peer, byte);
    remote.call(peer, &delivery(), "handshake", NeighborRequest::default());
    remote
}

fn neighbor_ids(peer: &Peer) -> Vec<NodeId> {
    peer.partitions.values().flat_map(|partition| &partition.neighbors).map(|neighbor| neighbor.id).collect()
}

fn messages(remote: &Remote) -> Vec<Bytes> {
    let bodies = remote.rpcs().into_iter().filter_map(|rpc| rpc.body);
    bodies.filter(|body| body.type_url == STREAM_MESSAGE_TYPE).map(|body| body.value).collect()
}

fn add_listed(peer: &mut Peer, byte: u8) {
    peer.add_listed_members(&part(0).to_string().into(), vec![contact(byte)]);
}

const ACCEPTED: NeighborResponse =
    NeighborResponse { accepted: true, request_id: String::new(), also_connect_to: None };

#[test]
fn a_message_is_passed_on_once_and_unchanged_to_all_but_its_sender() {
    let mut peer = standalone_peer(1);
    let [a, b] = [2, 3].map(|byte| neighbor(&mut peer, byte));
    // With a field that we do not know, which decoding and encoding would lose.
    let sent = Bytes::from([&[0xf8, 0x07, 0x01], &message(&part(0), 5)[..]].concat());
    assert_eq!(a.flood(&mut peer, sent.clone()).unwrap().bytes, sent);
    assert!(b.flood(&mut peer, sent.clone()).is_none());
    assert_eq!((messages(&a), messages(&b)), (vec![], vec![sent]));

    assert!(a.flood(&mut peer, message(&part(0), 5)).is_some(), "the same id with other bytes is no duplicate");
    assert!(a.flood(&mut peer, message(&part(0), 4)).is_some(), "nor is an older message");
}

#[test]
fn a_message_of_another_partition_goes_nowhere() {
    let mut peer = standalone_peer(1);
    peer.join(part(1));
    let [a, b] = [2, 3].map(|byte| neighbor(&mut peer, byte));
    for bytes in [message(&part(1), 1), message(&part(100), 1), Bytes::new(), Bytes::from_static(&[0xff; 9])] {
        assert!(a.flood(&mut peer, bytes).is_none());
    }
    assert!(messages(&b).is_empty());
}

#[test]
fn what_we_publish_waits_for_neighbours_and_does_not_come_back() {
    let mut peer = standalone_peer(1);
    let sent = [1, 2].map(|timestamp| message(&part(0), timestamp));
    sent.iter().for_each(|message| peer.publish(&part(0), message.clone()).unwrap());
    let [a, b, c] = [2, 3, 4].map(|byte| neighbor(&mut peer, byte));
    assert_eq!([&a, &b, &c].map(messages), [sent.to_vec(), sent.to_vec(), vec![]]);
    assert!(c.flood(&mut peer, sent[0].clone()).is_none());
}

#[test]
fn publishing_says_why_it_fails() {
    let mut peer = standalone_peer(1);
    let _stuck = neighbor(&mut peer, 2);
    assert_eq!(peer.publish(&part(1), message(&part(1), 1)), Err(PublishError::NotJoined));
    assert_eq!(peer.publish(&part(0), message(&part(1), 1)), Err(PublishError::WrongPartition));
    let padded = |size: usize| {
        let padding = wire::StreamMessage { signature: vec![0; size].into(), ..Default::default() };
        Bytes::from([message(&part(0), 1).to_vec(), padding.encode_to_vec()].concat())
    };
    assert_eq!(peer.publish(&part(0), padded(FRAME_BYTES_MAX - 100)), Err(PublishError::TooLarge));
    let failure = (0..100).find_map(|_| peer.publish(&part(0), padded(FRAME_BYTES_MAX - 1000)).err());
    assert_eq!(failure, Some(PublishError::Congested));
}

#[test]
fn handshakes_are_accepted_up_to_the_cap_and_updates_list_four_neighbours() {
    let mut peer = standalone_peer(1);
    let remotes: Vec<_> = (0..=NEIGHBORS_MAX as u8).map(|index| neighbor(&mut peer, 2 + index)).collect();
    for (index, remote) in remotes.iter().enumerate() {
        assert_eq!(remote.take::<NeighborResponse>().1.accepted, index < NEIGHBORS_MAX);
        remote.call(&mut peer, &delivery(), "neighborUpdate", NeighborUpdate::default());
        let (_, update) = remote.take::<NeighborUpdate>();
        assert_eq!((update.remove_me, update.neighbors.len()), (index >= NEIGHBORS_MAX, NEIGHBORS_WANTED));
    }
}

#[test]
fn a_full_node_can_send_us_on_to_its_neighbour() {
    let mut peer = standalone_peer(1);
    add_listed(&mut peer, 2);
    let full = Remote::accept_dial(&mut peer, 2, None);
    let (call, _) = full.take::<NeighborRequest>();
    full.reply(&mut peer, &call, NeighborResponse { also_connect_to: Some(contact(3).to_wire()), ..ACCEPTED });

    let other = Remote::accept_dial(&mut peer, 3, None);
    let (call, request) = other.take::<NeighborRequest>();
    assert_eq!((request.interleaved_by, request.neighbor_ids), (Some(id(2).to_wire()), vec![id(2).to_wire()]));
    full.reply(&mut peer, &call, ACCEPTED);
    assert_eq!(neighbor_ids(&peer), [id(2)], "only the node we called can answer");
    other.reply(&mut peer, &call, ACCEPTED);
    assert_eq!(neighbor_ids(&peer), [id(2), id(3)]);
}

#[test]
fn an_interleave_swaps_the_link_only_if_the_newcomer_accepts() {
    for accepted in [true, false] {
        let mut peer = standalone_peer(1);
        let full = neighbor(&mut peer, 2);
        full.call(
            &mut peer,
            &delivery(),
            "interleaveRequest",
            InterleaveRequest { newcomer: Some(contact(3).to_wire()) },
        );
        let newcomer = Remote::accept_dial(&mut peer, 3, None);
        let (call, request) = newcomer.take::<NeighborRequest>();
        assert_eq!(request.interleaved_by, Some(id(2).to_wire()));

        newcomer.reply(&mut peer, &call, NeighborResponse { accepted, ..ACCEPTED });
        let (reply, response) = full.take::<InterleaveResponse>();
        assert_eq!((reply.request_id.as_str(), response.accepted), ("7", accepted));
        assert_eq!(neighbor_ids(&peer), [id(if accepted { 3 } else { 2 })]);
    }
}

#[test]
fn only_a_neighbour_can_ask_for_an_interleave() {
    let mut peer = standalone_peer(1);
    let non_neighbor = Remote::connect(&mut peer, 2);
    non_neighbor.call(
        &mut peer,
        &delivery(),
        "interleaveRequest",
        InterleaveRequest { newcomer: Some(contact(3).to_wire()) },
    );
    assert!(!non_neighbor.take::<InterleaveResponse>().1.accepted);
    assert!(peer.take_dials().is_empty());
}

#[test]
fn a_neighbour_is_removed_on_request_on_leaving_and_on_silence_unless_we_paused_it() {
    let mut peer = standalone_peer(1);
    let [asking, leaving, _silent, unread] = [2, 3, 4, 5].map(|byte| neighbor(&mut peer, byte));
    peer.set_paused(unread.socket, true);
    leaving.call(&mut peer, &delivery(), "leaveStreamPartNotice", LeavePartitionNotice::default());
    wait(&mut peer, UPDATE_PERIOD * 6 / 5);
    let (call, _) = asking.take::<NeighborUpdate>();
    asking.reply(&mut peer, &call, NeighborUpdate { remove_me: true, ..Default::default() });
    assert_eq!(neighbor_ids(&peer), [id(4), id(5)]);
    wait(&mut peer, UPDATE_PERIOD * 5);
    assert_eq!(neighbor_ids(&peer), [id(5)]);
}

#[test]
fn a_neighbour_whose_connection_breaks_is_called_again_at_once() {
    let mut peer = standalone_peer(1);
    let remote = neighbor(&mut peer, 2);
    peer.handle_closed(remote.socket);
    assert!(neighbor_ids(&peer).is_empty());
    wait(&mut peer, NEIGHBOR_SEARCH_DELAY);
    assert_eq!(Remote::accept_dial(&mut peer, 2, None).take::<NeighborRequest>().1.partition_id, part(0).to_string());
}

#[test]
fn a_newly_listed_member_is_called_once_even_when_we_have_enough() {
    let mut peer = standalone_peer(1);
    let _enough = [2, 3, 4, 5].map(|byte| neighbor(&mut peer, byte));
    add_listed(&mut peer, 6);
    let other_group = Remote::accept_dial(&mut peer, 6, None);
    let (call, _) = other_group.take::<NeighborRequest>();
    other_group.reply(&mut peer, &call, NeighborResponse::default());
    wait(&mut peer, UPDATE_PERIOD * 6 / 5);
    add_listed(&mut peer, 6);
    assert!(other_group.rpcs().iter().all(|rpc| rpc.headers["method"] != "handshake"));
}
