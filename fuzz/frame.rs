//! Overlay frames, into the peer's state machine.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| pombal_overlay::fuzzing::frames(input));
