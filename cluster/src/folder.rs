//! The data folder, and the identity that ties it to one member, one cluster and one provider.
//!
//! ```text
//! identity     written first, so that whatever else is here is known to be ours
//! lock         held while a member runs
//! operator     where a single member listens for its operator
//! log/         the Raft log and vote
//! rows-<n>/    the rows; installing a snapshot starts the next number
//! segments/    large payloads, which both the log and the rows point at
//! spool/       rows that wait for a quorum; it may be left in a folder that is otherwise emptied
//! acme/        the certificate, if the member gets its own
//! known-nodes  overlay nodes to dial if no entry point answers
//! scratch/     checkpoints on their way in or out; emptied at start
//! restoring    marks a restore that has not finished
//! merged       marks a log and rows that have been merged into the cluster; the next start removes them
//! ```

use std::{
    fs::{self, File, TryLockError},
    io::{self, Write},
    path::{Path, PathBuf},
};

use bytes::Bytes;
use parking_lot::Mutex;
use pombal_proto::{
    Address,
    archive::{FIRST_FORMAT, FORMAT, Identity},
};
use pombal_store::{Store, damaged, files::sync_folder};
use prost::Message;

use crate::{error::Fault, id::Id};

pub const LOG: &str = "log";
pub const SPOOL: &str = "spool";
pub const OPERATOR: &str = "operator";
pub const RESTORING: &str = "restoring";
pub const KNOWN_NODES: &str = "known-nodes";
const MERGED: &str = "merged";
const ACME: &str = "acme";

/// The identity file is this, an `Identity`, and the CRC-32 of that.
const MAGIC: &[u8] = b"pombal\n";

pub struct Folder {
    pub path: PathBuf,
    identity: Mutex<Identity>,
    /// Apart from `identity`, whose readers must not wait for the disk.
    writing: Mutex<()>,
    _lock: File,
}

impl Folder {
    /// Claims an empty or new folder, or checks that a used one is this provider's. A refused folder is left untouched.
    pub fn open(path: &Path, provider: Address) -> Result<Folder, Fault> {
        let folder = path.to_owned();
        let failed = |cause: io::Error| Fault::at_start(path, &cause);
        fs::create_dir_all(path).map_err(failed)?;
        let read = || read_identity(path, provider);
        if read()?.is_none() && !is_unused(path).map_err(failed)? {
            return Err(Fault::Foreign(folder));
        }
        let lock = File::create(path.join("lock")).map_err(failed)?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Err(Fault::InUse(folder)),
            Err(TryLockError::Error(error)) => return Err(failed(error)),
        }
        if path.join(MERGED).exists() {
            remove_merged(path).map_err(failed)?;
        }
        let identity = match read()? {
            Some(identity) => identity,
            None => {
                let provider = Bytes::copy_from_slice(&provider.0);
                let identity =
                    Identity { format: FIRST_FORMAT, provider, member_id: Id::random().0, ..Identity::default() };
                write_identity(path, &identity).map_err(failed)?;
                identity
            }
        };
        // A member that has forgotten its log or vote under the same id could undo committed writes.
        if identity.cluster_id != 0 && !path.join(LOG).join("CURRENT").exists() {
            return Err(Fault::Incomplete { folder, part: "log" });
        }
        Ok(Folder { path: folder, identity: Mutex::new(identity), writing: Mutex::default(), _lock: lock })
    }

    pub fn identity(&self) -> Identity {
        self.identity.lock().clone()
    }

    pub fn cluster_id(&self) -> Option<Id> {
        Id::known(self.identity.lock().cluster_id)
    }

    pub fn set_cluster_id(&self, id: Id) -> io::Result<()> {
        self.change_identity(|identity| identity.cluster_id = id.0)
    }

    /// Like [`Folder::set_cluster_id`], but it remembers the id so far.
    pub fn replace_cluster_id(&self, id: Id) -> io::Result<()> {
        self.change_identity(|identity| {
            let former = Id::known(std::mem::replace(&mut identity.cluster_id, id.0));
            identity.former_cluster_ids.extend(former.map(|id| id.0));
        })
    }

    /// From then on, a release that does not know `format` refuses the folder before it opens anything in it.
    pub fn raise_format(&self, format: u32) -> io::Result<()> {
        self.change_identity(|identity| identity.format = identity.format.max(format))
    }

    /// The next start will begin afresh, as a new member.
    pub fn mark_merged(&self) -> io::Result<()> {
        File::create(self.path.join(MERGED))?.sync_all()?;
        sync_folder(&self.path)
    }

    fn change_identity(&self, change: impl FnOnce(&mut Identity)) -> io::Result<()> {
        let _one_at_a_time = self.writing.lock();
        let mut identity = self.identity();
        change(&mut identity);
        write_identity(&self.path, &identity)?;
        *self.identity.lock() = identity;
        Ok(())
    }
}

/// The mark goes last, so this can be interrupted at any point.
fn remove_merged(path: &Path) -> io::Result<()> {
    let unless_absent = |error: io::Error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) };
    Store::destroy(path)?;
    fs::remove_dir_all(path.join(LOG)).or_else(unless_absent)?;
    for name in [OPERATOR, "identity", MERGED] {
        fs::remove_file(path.join(name)).or_else(unless_absent)?;
        sync_folder(path)?;
    }
    Ok(())
}

/// `None` if the folder has none.
pub fn read_identity(path: &Path, provider: Address) -> Result<Option<Identity>, Fault> {
    match fs::read(path.join("identity")) {
        Ok(bytes) => check_identity(path, &bytes, provider).map(Some),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(Fault::at_start(path, &error)),
    }
}

fn check_identity(path: &Path, bytes: &[u8], ours: Address) -> Result<Identity, Fault> {
    let folder = path.to_owned();
    let Some((body, checksum)) = bytes.strip_prefix(MAGIC).and_then(<[u8]>::split_last_chunk) else {
        return Err(Fault::Foreign(folder));
    };
    let identity = Identity::decode(body).ok().filter(|_| crc32fast::hash(body).to_be_bytes() == *checksum);
    let identity = identity.ok_or_else(|| Fault::at_start(path, &damaged("its identity file fails its checksum")))?;
    if identity.format > FORMAT {
        return Err(Fault::Format { folder, format: identity.format });
    }
    match Address::try_from(&identity.provider[..]) {
        Ok(theirs) if theirs == ours => Ok(identity),
        Ok(theirs) => Err(Fault::Provider { folder, theirs, ours }),
        Err(_) => Err(Fault::Foreign(folder)),
    }
}

/// True also for a fresh volume, and for what a first start leaves if it is killed at once.
pub fn is_unused(path: &Path) -> io::Result<bool> {
    for entry in fs::read_dir(path)? {
        let name = entry?.file_name();
        let is_harmless = |name: &str| {
            matches!(name, "lost+found" | "lock" | "identity.new" | SPOOL | ACME | MERGED)
                || name.starts_with(KNOWN_NODES)
        };
        if !name.to_str().is_some_and(is_harmless) {
            return Ok(false);
        }
    }
    Ok(true)
}

fn write_identity(path: &Path, identity: &Identity) -> io::Result<()> {
    let draft = path.join("identity.new");
    let mut file = File::create(&draft)?;
    let body = identity.encode_to_vec();
    file.write_all(&[MAGIC, &body, &crc32fast::hash(&body).to_be_bytes()].concat())?;
    file.sync_all()?;
    fs::rename(draft, path.join("identity"))?;
    sync_folder(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    const PROVIDER: Address = Address([1; 20]);

    #[test]
    fn a_member_keeps_its_id() {
        let dir = tempfile::tempdir().unwrap();
        fs::create_dir(dir.path().join("lost+found")).unwrap();
        let first = Folder::open(dir.path(), PROVIDER).unwrap().identity();
        assert_eq!(Folder::open(dir.path(), PROVIDER).unwrap().identity(), first);
    }

    #[test]
    fn a_foreign_folder_is_refused_and_left_untouched() {
        for name in ["notes.txt", "identity"] {
            let dir = tempfile::tempdir().unwrap();
            fs::write(dir.path().join(name), "mine").unwrap();
            assert!(matches!(Folder::open(dir.path(), PROVIDER), Err(Fault::Foreign(_))));
            assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 1);
        }
    }

    #[test]
    fn each_kind_of_wrong_folder_is_told_apart() {
        let dir = tempfile::tempdir().unwrap();
        let folder = Folder::open(dir.path(), PROVIDER).unwrap();
        assert!(matches!(Folder::open(dir.path(), PROVIDER), Err(Fault::InUse(_))));
        assert!(matches!(Folder::open(dir.path(), Address([2; 20])), Err(Fault::Provider { theirs: PROVIDER, .. })));

        folder.set_cluster_id(Id(9)).unwrap();
        let identity = folder.identity();
        drop(folder);
        assert!(matches!(Folder::open(dir.path(), PROVIDER), Err(Fault::Incomplete { part: "log", .. })));

        write_identity(dir.path(), &Identity { format: FORMAT + 1, ..identity }).unwrap();
        assert!(matches!(Folder::open(dir.path(), PROVIDER), Err(Fault::Format { .. })));

        let mut bytes = fs::read(dir.path().join("identity")).unwrap();
        bytes[MAGIC.len() + 10] ^= 1;
        fs::write(dir.path().join("identity"), bytes).unwrap();
        assert!(matches!(Folder::open(dir.path(), PROVIDER), Err(Fault::Damaged { .. })));
    }
}
