//! Makes a new cluster of one member from a backup, with every later erasure and block that can be found.

mod cold_files;
mod erasure_sources;
mod erasures;
mod from_backup;
mod from_bucket;
mod target;

pub use self::{
    erasures::Erasures,
    from_backup::Restore,
    from_bucket::BucketRestore,
    target::{RestoreTarget, Restored},
};
