//! Group commit: one thread syncs the log, and each sync answers everyone who was waiting when it began.

use std::{io, sync::Arc, thread};

use rocksdb::DB;
use tokio::sync::{mpsc, oneshot};

const WAITERS_MAX: usize = 1024;

type Waiter = Box<dyn FnOnce(io::Result<()>) + Send>;

pub struct Syncer {
    waiters: Option<mpsc::Sender<Waiter>>,
    thread: Option<thread::JoinHandle<()>>,
}

impl Syncer {
    pub fn start(db: Arc<DB>) -> io::Result<Syncer> {
        let (waiters, mut queue) = mpsc::channel::<Waiter>(WAITERS_MAX);
        let thread = thread::Builder::new().name("log-sync".into()).spawn(move || {
            let mut group = Vec::new();
            while queue.blocking_recv_many(&mut group, WAITERS_MAX) > 0 {
                let result = db.flush_wal(true);
                group.drain(..).for_each(|waiter| waiter(result.clone().map_err(io::Error::other)));
            }
        })?;
        Ok(Syncer { waiters: Some(waiters), thread: Some(thread) })
    }

    /// Calls `waiter` once everything written so far is on disk. Waiters are called in order.
    pub async fn after_sync(&self, waiter: impl FnOnce(io::Result<()>) + Send + 'static) -> io::Result<()> {
        let waiters = self.waiters.as_ref().ok_or_else(stopped)?;
        waiters.send(Box::new(waiter)).await.map_err(|_| stopped())
    }

    pub async fn sync(&self) -> io::Result<()> {
        let (done, result) = oneshot::channel();
        self.after_sync(|result| drop(done.send(result))).await?;
        result.await.map_err(|_| stopped())?
    }
}

impl Drop for Syncer {
    /// Waits for the thread, so that the database is closed when its last user is gone.
    fn drop(&mut self) {
        self.waiters = None;
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

fn stopped() -> io::Error {
    io::Error::other("the log's sync thread has stopped")
}
