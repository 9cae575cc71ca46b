//! Tests of the state machine under a fake clock: against scripted nodes, and in simulated networks of Pombal peers.

mod fuzz;
mod harness;
mod links;
mod neighbors;
mod network;
mod public;
mod receipts;
mod routing;
mod simulation;
