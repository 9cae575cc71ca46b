//! Paths, queries and bodies of the read API.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| pombal_node::fuzzing::request(input));
