//! The fault harness: real members on hosts that fail, clients that write down what they saw, and a checker.
//!
//! A seed fixes which faults come, to whom and for how long. It does not fix the timing of threads, so a failure may
//! take several runs of its seed to show again.

mod bucket;
mod checker;
mod machine;
mod network;
mod run;
mod schedule;
mod site;
mod workload;

pub use self::bucket::figure;
pub use machine::{Machine, flip_bit};
pub use network::{Cut, Network};
pub use run::run_seed;
pub use site::Site;
