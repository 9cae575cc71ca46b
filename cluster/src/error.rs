use std::{io, path::PathBuf};

use pombal_proto::{Address, archive::FORMAT};

use crate::Id;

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
    #[error("the data folder {folder:?} has format {format} and this release knows {FORMAT}; run a newer release")]
    Format { folder: PathBuf, format: u32 },
    #[error(
        "the data folder {folder:?} belongs to provider {theirs}, but the key is {ours}'s; correct provider.key_file \
         or data_dir"
    )]
    Provider { folder: PathBuf, theirs: Address, ours: Address },
    #[error(
        "the data folder {folder:?} belongs to cluster {ours}, but most of cluster.peers are in cluster {theirs}; \
         correct data_dir, or empty the folder to join them"
    )]
    OtherCluster { folder: PathBuf, ours: Id, theirs: Id },
    #[error("the data folder {0:?} belongs to a cluster of several members; put the [cluster] settings back")]
    NotAlone(PathBuf),
    #[error("cannot set up TLS between members: {0}; check cluster.secret_file")]
    Tls(String),
    #[error("replication has stopped: {0}; check the data folder's disk, then restart this member")]
    Stopped(String),
}

/// There is no leader with a quorum, or this member cannot reach it. Trying again can help.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the cluster has no reachable leader")]
pub struct Unavailable;

/// This member's disk failed, or returned something that we did not write.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct StorageError(#[from] io::Error);

pub(crate) fn damaged(what: impl std::fmt::Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what.to_string())
}

/// Every RocksDB and file call blocks, so it goes through here.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}
