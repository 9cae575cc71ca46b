//! The registry of `pombal dev`: a file that stands for the chain, shared by its members and by any client on the machine.
//!
//! It has one provider, and charges nothing. Each change makes a block.

mod contents;
mod registry;

pub use self::{
    contents::{Contents, GateRecord, StreamRecord},
    registry::FileRegistry,
};

/// Where `pombal dev` keeps its files unless it is told otherwise.
pub const FOLDER: &str = "pombal-dev";
/// The authority of its members' certificate.
pub const CA_FILE: &str = "ca.pem";
