//! gRPC between members.
//!
//! Every call but `Hello` names the cluster and the member that it is meant for, so a new member at an old address is
//! never mistaken for its predecessor. [`dialler`] and [`network`] make calls, and [`server`] answers them.

mod backup;
pub mod call;
pub mod dialler;
mod forked_leader;
mod link;
pub mod network;
pub mod operator_service;
pub mod peer_service;
mod replication;
pub mod route;
pub mod server;
mod snapshot;
pub mod tls;
pub mod trace;
pub mod transfers;

mod grpc {
    include!(concat!(env!("OUT_DIR"), "/pombal.rs"));
}
