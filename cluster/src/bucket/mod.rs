//! Keeps the bucket in step with the log. The store knows how each object is written; this decides when.
//!
//! Only the leader writes there, and only after `take_over` has made sure that the prefix and its backup are this
//! cluster's. Then its workers run side by side:
//!
//! ```text
//! upload       puts each new large payload into an object, within seconds
//! ship         writes the log's new entries, without those payloads
//! checkpoint   replaces the older entries with a copy of the index
//! tend         packs old payloads by partition, frees the members' copies, rewrites and deletes objects
//! survey       compares the bucket's listing with what the rows name
//! ```
//!
//! One rule makes any crash, and any restore, safe: nothing is given up on the strength of a change until a restore would
//! see that change. That goes for the members' copies of a payload, and for an object that is no longer needed.

mod check;
mod checkpoint;
mod context;
mod job;
mod leadership;
mod merge;
mod report;
mod scrub;
mod ship;
mod survey;
mod take_over;
mod tend;
mod upload;

use std::sync::Arc;

use futures::{FutureExt, future::BoxFuture};

use self::{
    check::CheckBucket, checkpoint::TakeCheckpoint, job::BucketWorker, ship::ShipChanges, survey::SurveyBucket,
    tend::TendObjects, upload::UploadPayloads,
};
pub use self::{
    context::BucketContext,
    report::BucketState,
    scrub::{scrub, survey_now},
};
use crate::worker::Workers;

/// The tasks that drive the bucket's workers.
pub fn jobs(context: &Arc<BucketContext>, workers: &Workers) -> [BoxFuture<'static, ()>; 6] {
    let state = || context.state.clone();
    [
        workers.run(BucketWorker::new(CheckBucket::new(context.clone()), state())).boxed(),
        workers.run(BucketWorker::new(UploadPayloads::new(context.clone()), state())).boxed(),
        workers.run(BucketWorker::new(ShipChanges::new(context.clone()), state())).boxed(),
        workers.run(BucketWorker::new(TakeCheckpoint::new(context.clone()), state())).boxed(),
        workers.run(BucketWorker::new(TendObjects::new(context.clone()), state())).boxed(),
        workers.run(BucketWorker::new(SurveyBucket::new(context.clone()), state())).boxed(),
    ]
}
