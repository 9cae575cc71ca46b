//! Brings history in, from another node or from an export.
//!
//! An import checks signatures only: those who were members once have their rows kept. It may be run again at any time,
//! since a row that is there stays one row, and one that has been erased stays out.

pub mod file;
mod importer;
pub mod missing;
pub mod node;
mod progress;
mod tally;

pub use self::{
    importer::{Importer, Options},
    tally::Tally,
};
