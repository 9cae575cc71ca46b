//! The harness of Pombal's system tests: a real chain, stock Streamr peers and real `pombal` processes.
//!
//! A [`Testbed`] is the world outside Pombal, and a [`Provider`] is a set of [`Member`]s in it. Everything is reached
//! through public interfaces only. A step that fails panics, and the testbed then prints the end of every process's
//! log and keeps its folder.

pub mod altered;
pub mod bad_source;
pub mod browser;
mod bulk;
mod ca;
mod disk;
mod driver;
pub mod exports;
pub mod faults;
mod http;
mod journal;
mod member;
pub mod migration;
mod net;
pub mod old_node;
pub mod pombo;
pub mod process;
mod provider;
pub mod publisher;
mod registry;
pub mod rpc_proxy;
pub mod s3;
mod sdk;
pub mod second_provider;
pub mod signed;
pub mod stock;
mod testbed;
pub mod user;
mod wait;

pub use crate::http::{Http, Protocol, Reply};
pub use bulk::{Bulk, Download, random_bytes};
pub use ca::Ca;
pub use disk::{SmallDisk, disk_bytes, files_holding, files_under};
pub use journal::Journal;
pub use member::{History, Member, MemberStatus, Status, data_path, stream_path};
pub use net::{free_address, free_port, require_loopback_only};
pub use provider::{Provider, Transport};
pub use sdk::{Account, Client, Forgery, Identity, Permission, Published, Sdk, Server, Who};
pub use testbed::{Folder, SCRIPTS, Testbed};
pub use wait::{TIMEOUT, eventually, eventually_within};
