//! A relay can alter a message and leave its signature valid. The original is served all the same, and first.

use bytes::Bytes;
use pombal_proto::{
    personal_hash,
    wire::{ContentType, MessageRef},
};
use pombal_tests::{
    Journal, Provider, Testbed, Transport, altered,
    publisher::{Note, Publisher},
};

/// Binary content that is JSON but for its first byte, as Pombo's sealed messages might be by chance.
fn note(journal: &Journal) -> Note {
    Note::binary(&journal.stream, 0, Bytes::from_static(b"\x02{\"a\":1}"))
}

/// As the SDK signs a message that is not the first of its chain.
fn sign_with_previous(note: &Note, journal: &Journal) -> Bytes {
    altered::reencode(&note.sign(&journal.key), |message| {
        let (Note { stream, timestamp, content, .. }, previous) = (note, note.timestamp - 1000);
        let head = format!(
            "{stream}0{timestamp}0{}{}{previous}0",
            journal.key.address(),
            message.id.as_ref().unwrap().chain_id
        );
        message.signature = journal.key.sign_hash(&personal_hash(&[head.as_bytes(), content])).to_vec().into();
        message.previous = Some(MessageRef { timestamp: previous.cast_signed(), sequence: 0 });
    })
}

#[tokio::test]
async fn no_altered_copy_takes_the_place_of_its_original_in_either_order() {
    let testbed = Testbed::start().await;
    let provider = Provider::launch(&testbed, 1, Transport::Plain).await;
    let journal = Journal::assign(&testbed, &provider, Publisher::start(&testbed).await).await;
    let (member, stream) = (&provider.members[0], &journal.stream);
    // Each with whether it is another reading, and so a row of its own.
    type Alteration = fn(&Bytes) -> Bytes;
    let alterations: [(Alteration, bool); 6] = [
        (|message| altered::with_first_byte_moved(message, ContentType::Json), true),
        (|message| altered::with_key_id(message, "another"), true),
        (altered::with_previous_moved, true),
        (|message| altered::padded(message, 3), false),
        (|message| altered::padded(message, 500_000), false),
        (altered::high_s_twin, false),
    ];
    let mut expected = Vec::new();
    let mut targets = Vec::new();
    let mut count = 0;
    let mut send = async |message: &Bytes| {
        journal.publisher.send(stream, 0, message.clone()).await;
        count += 1;
        let is_settled = async || {
            pombal_tests::holds!(provider.outcomes("stored").await? + provider.outcomes("duplicate").await? >= count)
        };
        member.eventually("has dealt with the message", is_settled).await;
    };
    for (number, (alter, is_a_reading)) in alterations.into_iter().enumerate() {
        for is_copy_first in [false, true] {
            let note = note(&journal);
            // A previous reference is signed between the chain id and the content, so it is in the way of the first.
            let original = if number == 0 { note.sign(&journal.key) } else { sign_with_previous(&note, &journal) };
            let copy = alter(&original);
            for message in if is_copy_first { [&copy, &original] } else { [&original, &copy] } {
                send(message).await;
            }
            expected.extend([original].into_iter().chain(is_a_reading.then_some(copy)));
            targets.push(note.target());
        }
    }
    let history = member.history(stream, 0).await.unwrap();
    assert_eq!(history.messages, expected);
    assert!(history.stored_at[..12].chunks(2).all(|pair| pair[0] == pair[1]), "readings share their receipt time");

    // A flood of readings, before and after, leaves four rows.
    let note = note(&journal);
    let original = note.sign(&journal.key);
    for key_id in 0..12 {
        send(&if key_id == 6 { original.clone() } else { altered::with_key_id(&original, &key_id.to_string()) }).await;
    }
    let flooded = member.history(stream, 0).await.unwrap().messages.split_off(expected.len());
    assert_eq!((flooded.len(), &flooded[0]), (4, &original));

    targets.push(note.target());
    assert_eq!(member.purge(&journal.key, stream, 0, &targets).await.unwrap().results(), ["deleted"; 13]);
    journal.publisher.send(stream, 0, altered::with_key_id(&original, "a new one")).await;
    provider.wait_for_outcome("erased", 1).await;
    assert_eq!(member.history(stream, 0).await.unwrap().messages.len(), 0);
}
