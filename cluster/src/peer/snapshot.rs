//! Moves a checkpoint's files and its local payloads to another member, a checksummed chunk at a time.

use std::{io, sync::Arc};

use bytes::Bytes;
use pombal_proto::archive::{
    Blank, SnapshotPart, SnapshotResponse,
    snapshot_part::{Chunk, Part, Start},
};
use pombal_store::{Checkpoint, PayloadFile, Store, files::blocking};
use ring::digest::{SHA256, digest};
use tokio::{
    fs::{self, File},
    io::{AsyncReadExt, AsyncWriteExt},
    sync::mpsc,
    time::timeout,
};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::CancellationToken;
use tonic::{Status, Streaming};

use super::{call::required, dialler::Client};
use crate::{
    limits::{BULK_CALL_TIMEOUT, SNAPSHOT_CHUNK_BYTES},
    state_machine::Source,
};

pub async fn send(mut client: Client, start: Start, source: Source) -> Result<SnapshotResponse, Status> {
    // openraft sends only what the state machine gives as its current snapshot.
    let Source::Live(store) = source else { return Err(Status::internal("a received snapshot is never passed on")) };
    let (faults, rows) = (store.faults().clone(), store.clone());
    let checkpoint = Arc::new(blocking(move || rows.checkpoint()).await?);
    let cancelled = CancellationToken::new();
    let _cancel_on_drop = cancelled.clone().drop_guard();
    let checked = checkpoint.clone();
    let check = blocking(move || faults.check(checked.check(&cancelled)));

    let (parts, stream) = mpsc::channel(1);
    let read = async move {
        // The end is what makes the receiver install it, so that waits for the check.
        let sent = async {
            let files = async {
                send_files(&parts, start, &checkpoint).await?;
                store.faults().check(send_payloads(&parts, store.clone(), checkpoint.clone()).await)
            };
            let sending = async { tokio::try_join!(files, check) };
            checkpoint.recalled.run_until_cancelled(sending).await.transpose()?;
            checkpoint.check_wanted()?;
            send_part(&parts, Part::End(Blank {})).await
        };
        match sent.await {
            // The receiver has hung up, and the call says why.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
            result => result.map_err(Status::from),
        }
    };
    let ((), response) = tokio::try_join!(read, client.install_snapshot(ReceiverStream::new(stream)))?;
    Ok(response.into_inner())
}

async fn send_part(parts: &mpsc::Sender<SnapshotPart>, part: Part) -> io::Result<()> {
    let sent = timeout(BULK_CALL_TIMEOUT, parts.send(SnapshotPart { part: Some(part) })).await?;
    sent.map_err(|_| io::Error::from(io::ErrorKind::BrokenPipe))
}

async fn send_files(parts: &mpsc::Sender<SnapshotPart>, start: Start, checkpoint: &Checkpoint) -> io::Result<()> {
    let send = |part| send_part(parts, part);
    send(Part::Start(start)).await?;
    let mut entries = fs::read_dir(&checkpoint.path).await?;
    while let Some(entry) = entries.next_entry().await? {
        let name = entry.file_name().to_string_lossy().into_owned();
        let mut file = File::open(entry.path()).await?;
        loop {
            let mut data = Vec::with_capacity(SNAPSHOT_CHUNK_BYTES);
            let length = (&mut file).take(SNAPSHOT_CHUNK_BYTES as u64).read_to_end(&mut data).await?;
            send(chunk(&name, data.into())).await?;
            if length < SNAPSHOT_CHUNK_BYTES {
                break;
            }
        }
    }
    Ok(())
}

/// Cold payloads stay where they are.
async fn send_payloads(
    parts: &mpsc::Sender<SnapshotPart>,
    store: Arc<Store>,
    checkpoint: Arc<Checkpoint>,
) -> io::Result<()> {
    let mut files = blocking(move || store.payload_files(&checkpoint, false)).await?;
    loop {
        let file;
        (file, files) = blocking(move || Ok((files.next_file()?, files))).await?;
        let Some(PayloadFile { name, mut payloads }) = file else { return Ok(()) };
        while let Some(payload) = payloads.next().await? {
            send_part(parts, chunk(&name, payload)).await?;
        }
    }
}

fn chunk(file: &str, data: Bytes) -> Part {
    Part::Chunk(Chunk { file: file.to_owned(), sha256: Bytes::copy_from_slice(digest(&SHA256, &data).as_ref()), data })
}

pub async fn next_part(parts: &mut Streaming<SnapshotPart>) -> Result<Part, Status> {
    let part = timeout(BULK_CALL_TIMEOUT, parts.message()).await.map_err(io::Error::from)??;
    required(part.ok_or_else(|| Status::aborted("the snapshot was cut short"))?.part)
}

/// Writes everything after the start into `checkpoint`, and syncs it.
pub async fn receive(parts: &mut Streaming<SnapshotPart>, checkpoint: &Checkpoint) -> Result<(), Status> {
    fs::create_dir(&checkpoint.path).await?;
    let mut part = next_part(parts).await?;
    while let Part::Chunk(Chunk { file: name, .. }) = &part {
        let name = name.clone();
        if name.starts_with('.') || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-".contains(&byte)) {
            return Err(Status::invalid_argument(format!("{name:?} is not the name of a checkpoint's file")));
        }
        let mut file = File::create_new(checkpoint.path.join(&name)).await?;
        while let Part::Chunk(chunk) = &part
            && chunk.file == name
        {
            if digest(&SHA256, &chunk.data).as_ref() != chunk.sha256 {
                return Err(Status::data_loss(format!("a chunk of {name} arrived damaged")));
            }
            file.write_all(&chunk.data).await?;
            part = next_part(parts).await?;
        }
        file.flush().await?;
        file.sync_all().await?;
    }
    match part {
        Part::End(_) => Ok(()),
        _ => Err(Status::invalid_argument("a snapshot has one start")),
    }
}
