//! The state machine under a fake clock: against scripted nodes, and in networks of its own kind.

mod fuzz;
mod harness;
mod links;
mod neighbors;
mod network;
mod routing;
