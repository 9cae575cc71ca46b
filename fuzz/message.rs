//! Stream messages, through everything that ingest does before it asks the chain.
#![no_main]

use pombal_proto::{Message, signature::verify};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let Ok(message) = Message::parse(input.to_vec().into()) {
        assert_eq!(message.bytes, input);
        let _ = (message.content().map(|content| content.kind()), verify(&message));
    }
});
