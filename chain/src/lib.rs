//! Streamr's registries and Pombo's gates, as they can be read through real RPCs.
//!
//! Real RPCs prune old logs and state, lag behind each other, cap the ranges that they search, and meter calls. Some do
//! so without saying. This crate turns them into three kinds of result:
//!
//! - An **answer**. A revert, an address without code and running out of gas are answers too, and each is a no.
//! - A **wait**. When we are over our own pace, or an RPC says that we are over its limit, the call stays in a queue.
//!   Its [`QueueKey`] decides when its turn comes. This is never reported as an error, so a flood cannot pass for an outage.
//! - [`Unreachable`]: no RPC answered.
//!
//! ```text
//! Contracts ─▶ rpc::Rpc ─▶ rpc::Scheduler ─▶ rpc::Endpoints ─▶ rpc::Endpoint ─▶ an RPC URL
//!   │ what to ask   │ retries     │ whose turn,       │ which URL        │ HTTP, and what
//!   ├─▶ logs        │             │ pace, Multicall3  │                  │ an error means
//!   └─▶ subgraph
//! ```
//!
//! Only state is believed. Logs and the subgraph are reasons to read state, and the caller must expect them to be late or
//! short. The crate keeps nothing on disk, reads no settings file, and lets no ethers type out.

mod abi;
mod change;
mod contracts;
mod events;
mod logs;
pub mod probe;
pub mod providers;
pub mod register;
mod registry;
mod rpc;
mod settings;
mod subgraph;
mod time;
mod transactions;

pub use self::{
    change::{Change, Public},
    contracts::Contracts,
    registry::{
        At, ChainTime, Event, EventPage, Gate, Head, Listing, LogQuery, Priority, ProviderUrls, Question, QueueKey,
        Registry, StreamReading, StreamState, Subject, Unreachable, Until, assignments_stream, forever_if,
    },
    rpc::http::{builder as http_builder, client as http_client},
    settings::Settings,
    transactions::{Progress, Quote, WritableRegistry},
};
