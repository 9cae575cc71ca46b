//! The overlay peer among unmodified Streamr 103.3.1 nodes, on loopback and without a chain.
//!
//! Each test has one Node.js process, which hosts all its stock nodes. Our peers run in the test's own process.

mod delivery;
mod groups;
mod hash_table;
mod links;
mod public;
mod scene;
