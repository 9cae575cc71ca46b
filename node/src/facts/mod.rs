//! Reads the facts about streams from the contracts' state, into [`crate::streams::Streams`].
//!
//! State is the only thing that is believed. Events, the subgraph, a client's request and the passing of time are each a
//! [`Reason`] to read it again. A reading that finds no change writes nothing, and only *confirms* the facts.

mod on_demand;
mod reader;

pub use self::{
    on_demand::{ConfirmStreams, OnDemand, Undecided},
    reader::{FactReader, Reason, read},
};
