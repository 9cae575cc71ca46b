//! Why a member stops, and why a call to the cluster fails.

use std::{
    io,
    path::{Path, PathBuf},
};

use pombal_proto::{Address, archive::FORMAT};
use pombal_store::{BackupError, DiskFault, FaultReporter};
use tokio::sync::watch;

use crate::id::Id;

/// Why a member cannot start, or has stopped. Each text is one line that names the cause and the cure.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Fault {
    #[error("cannot use the data folder {folder:?}: {cause}; check data_dir, its permissions and its disk")]
    Folder { folder: PathBuf, cause: String },
    #[error("the data folder {0:?} holds files that are not Pombal's; set data_dir to an empty or new folder")]
    Foreign(PathBuf),
    #[error("the data folder {0:?} is in use by another process; stop it, or give this member its own data_dir")]
    InUse(PathBuf),
    #[error("the data folder {folder:?} has lost its {part}; restore it, or empty the folder to join as a new member")]
    Incomplete { folder: PathBuf, part: &'static str },
    #[error("a restore into the data folder {0:?} did not finish; empty the folder, and run `pombal restore` again")]
    HalfRestored(PathBuf),
    #[error("the data folder {folder:?} has format {format} and this release knows {FORMAT}; run a newer release")]
    Format { folder: PathBuf, format: u32 },
    #[error(
        "the data folder {folder:?} belongs to provider {theirs}, but the key is {ours}'s; correct provider.key_file \
         or data_dir"
    )]
    Provider { folder: PathBuf, theirs: Address, ours: Address },
    #[error(
        "the data folder {folder:?} belongs to cluster {ours}, but most of cluster.peers are in cluster {theirs}; \
         correct data_dir, or move the folder away to join them"
    )]
    OtherCluster { folder: PathBuf, ours: Id, theirs: Id },
    #[error("the data folder {0:?} belongs to a cluster of several members; put the [cluster] settings back")]
    NotAlone(PathBuf),
    #[error(
        "the data folder {folder:?} is damaged ({cause}); if it is the only member's, keep it and restore a backup \
         elsewhere; otherwise delete everything in it but spool/ and start again, to have it copied from the others"
    )]
    Damaged { folder: PathBuf, cause: String },
    #[error("the disk of the data folder {0:?} is full; free some space or enlarge it, then start this member again")]
    DiskFull(PathBuf),
    #[error(
        "the data folder {0:?} belongs to a member that has been removed from its cluster; leave it stopped, or empty \
         the folder to join as a new member"
    )]
    Removed(PathBuf),
    #[error(
        "what the data folder {0:?} held has been merged into the cluster; start this member again, to join afresh"
    )]
    Merged(PathBuf),
    #[error("cannot set up TLS between members: {0}; check cluster.secret_file")]
    Tls(String),
    #[error("replication has stopped: {0}; check the data folder's disk, then restart this member")]
    Stopped(String),
}

impl Fault {
    fn of_disk(folder: &Path, fault: DiskFault) -> Fault {
        match fault {
            DiskFault::Damaged(cause) => Fault::Damaged { folder: folder.to_owned(), cause },
            DiskFault::Full => Fault::DiskFull(folder.to_owned()),
        }
    }

    pub(crate) fn at_start(folder: &Path, error: &io::Error) -> Fault {
        match DiskFault::of(error) {
            Some(fault) => Fault::of_disk(folder, fault),
            None => Fault::Folder { folder: folder.to_owned(), cause: error.to_string() },
        }
    }
}

/// Where any part says that the member must stop. The first fault stands.
#[derive(Clone)]
pub(crate) struct FaultLatch {
    folder: PathBuf,
    fault: watch::Sender<Option<Fault>>,
}

impl FaultLatch {
    pub fn new(folder: &Path) -> FaultLatch {
        FaultLatch { folder: folder.to_owned(), fault: watch::Sender::default() }
    }

    pub fn raise(&self, fault: Fault) {
        self.fault.send_if_modified(|first| first.is_none() && first.replace(fault).is_none());
    }

    pub async fn raise_on_error(self, task: impl Future<Output = Result<(), Fault>>) {
        task.await.unwrap_or_else(|fault| self.raise(fault));
    }

    /// For a failure that the member cannot go on after, whatever its cause.
    pub fn fail(&self, error: &io::Error) {
        self.raise(
            DiskFault::of(error).map_or(Fault::Stopped(error.to_string()), |it| Fault::of_disk(&self.folder, it)),
        );
    }

    /// Raises damage and a full disk. Other errors, such as a lack of file descriptors, may pass.
    pub fn reporter(&self) -> FaultReporter {
        let latch = self.clone();
        FaultReporter::new(move |fault| latch.raise(Fault::of_disk(&latch.folder, fault)))
    }

    pub fn fault(&self) -> Option<Fault> {
        self.fault.borrow().clone()
    }

    pub fn is_raised(&self) -> bool {
        self.fault.borrow().is_some()
    }

    pub async fn raised(&self) -> Fault {
        let mut changes = self.fault.subscribe();
        loop {
            if let Some(fault) = changes.borrow_and_update().clone() {
                return fault;
            }
            // It cannot fail, since `self` is a sender.
            let _ = changes.changed().await;
        }
    }
}

/// There is no leader with a quorum, or this member cannot reach it. Trying again can help.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the cluster has no reachable leader")]
pub struct Unavailable;

/// Why an operator's command did not succeed. Each text is one line.
#[derive(Debug, thiserror::Error)]
pub enum OperatorError {
    /// No member, or no leader, could be asked. Trying again can help.
    #[error("{0}")]
    Unreachable(String),
    /// It would be refused again.
    #[error("{0}")]
    Refused(String),
    #[error(transparent)]
    Backup(#[from] BackupError),
    #[error(transparent)]
    Folder(#[from] Fault),
}
