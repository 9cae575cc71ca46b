//! What can go wrong with a disk.
//!
//! Failures travel as `io::Error`, which is what files, Tokio and the Raft library all speak. The two that a member cannot
//! go on after are told from the rest by their type, with [`DiskFault::of`].

use std::{fmt::Display, io, sync::Arc};

use pombal_proto::archive::FORMAT;

/// This member's disk or the bucket failed, or returned something that we did not write.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct StorageError(#[from] io::Error);

/// A failure that will not pass, and that has a cure. Others, such as a lack of file descriptors, may pass.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DiskFault {
    #[error("damaged data: {0}")]
    Damaged(String),
    #[error("the disk is full")]
    Full,
}

impl DiskFault {
    pub fn of(error: &io::Error) -> Option<DiskFault> {
        match error.get_ref().and_then(|inner| inner.downcast_ref::<DiskFault>()) {
            Some(fault) => Some(fault.clone()),
            None => (error.kind() == io::ErrorKind::StorageFull).then_some(DiskFault::Full),
        }
    }
}

/// For stored bytes that are not as we wrote them.
pub fn damaged(what: impl Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, DiskFault::Damaged(what.to_string()))
}

/// Tells the store's owner of each [`DiskFault`], wherever it is met. The default tells nobody.
#[derive(Clone, Default)]
pub struct FaultReporter(Option<Arc<dyn Fn(DiskFault) + Send + Sync>>);

impl FaultReporter {
    pub fn new(report: impl Fn(DiskFault) + Send + Sync + 'static) -> FaultReporter {
        FaultReporter(Some(Arc::new(report)))
    }

    /// Returns `result` unchanged.
    pub fn check<T>(&self, result: io::Result<T>) -> io::Result<T> {
        if let (Some(report), Some(fault)) = (&self.0, result.as_ref().err().and_then(DiskFault::of)) {
            report(fault);
        }
        result
    }
}

/// Refuses what a newer release has written. Passing over it would let the replicas diverge.
pub fn check_format(what: &str, format: u32) -> io::Result<()> {
    if format > FORMAT {
        let cure = "run a newer one";
        return Err(io::Error::other(format!("{what} has format {format} and this release knows {FORMAT}: {cure}")));
    }
    Ok(())
}

#[test]
fn a_fault_is_told_by_its_type_and_never_by_its_text() {
    assert_eq!(DiskFault::of(&damaged("a key")), Some(DiskFault::Damaged("a key".into())));
    assert_eq!(DiskFault::of(&io::ErrorKind::StorageFull.into()), Some(DiskFault::Full));
    // Error texts can quote a stream id, which anyone may choose.
    assert_eq!(DiskFault::of(&io::Error::other("a/Corruption: No space left on device")), None);
}
