//! Sends a checkpoint to the operator, less the files that they have already.

use std::{collections::HashSet, fs, io, time::Duration};

use bytes::Bytes;
use pombal_proto::archive::{BackupPart, backup_part::Part};
use pombal_store::{PayloadFile, Store, describe_file, read_block};
use tokio::{runtime::Handle, sync::mpsc, time::timeout};
use tokio_util::sync::CancellationToken;
use tonic::Status;

/// A checkpoint keeps erased rows on disk, so a caller that stops reading may not keep it for long.
const STALL_MAX: Duration = Duration::from_secs(60);

/// This blocks.
pub fn send(
    store: &Store,
    held: &[Bytes],
    held_payloads: &HashSet<String>,
    parts: &mpsc::Sender<Result<BackupPart, Status>>,
) -> io::Result<()> {
    let checkpoint = store.checkpoint()?;
    let send = |part| {
        let sending = timeout(STALL_MAX, parts.send(Ok(BackupPart { part: Some(part) })));
        match Handle::current().block_on(checkpoint.recalled.run_until_cancelled(sending)) {
            Some(sent) => sent?.map_err(|_| io::Error::from(io::ErrorKind::BrokenPipe)),
            None => checkpoint.check_wanted(),
        }
    };
    store.faults().check(checkpoint.check(&CancellationToken::new()))?;
    let log_index = checkpoint.progress()?.log_index();
    for entry in fs::read_dir(&checkpoint.path)? {
        let path = entry?.path();
        let description = describe_file(&path)?;
        let unsent = if held.contains(&description.sha256) { 0 } else { description.blocks.len() };
        send(Part::File(description))?;
        let mut file = fs::File::open(path)?;
        for _ in 0..unsent {
            send(Part::Block(read_block(&mut file)?.into()))?;
        }
    }
    let mut files = store.payload_files(&checkpoint, true)?;
    while let Some(PayloadFile { name, mut payloads }) = store.faults().check(files.next_file())? {
        let is_held = held_payloads.contains(&name);
        send(Part::PayloadFile(name))?;
        if !is_held {
            while let Some(payload) = store.faults().check(Handle::current().block_on(payloads.next()))? {
                send(Part::Block(payload))?;
            }
            send(Part::Block(Bytes::new()))?;
        }
    }
    send(Part::End(log_index))
}
