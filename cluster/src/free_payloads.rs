//! Gives back the disk space of payloads that have expired, gone cold or been turned down.

use std::{sync::Arc, time::Duration};

use pombal_store::{Store, Sweep, files::blocking};
use tokio::time::{Instant, sleep};

use crate::worker::{WorkError, Worked, Worker};

const INTERVAL: Duration = Duration::from_secs(1);
/// Each sweep looks at every segment, so with very many it rests this many times as long as it took.
const REST_FACTOR: u32 = 10;
const REST_MAX: Duration = Duration::from_secs(5);

pub struct FreePayloads {
    store: Arc<Store>,
    /// The count of changes as of the last sweep that left nothing waiting.
    swept: u64,
    last_sweep_took: Duration,
}

impl FreePayloads {
    pub fn new(store: Arc<Store>) -> FreePayloads {
        FreePayloads { store, swept: 0, last_sweep_took: Duration::ZERO }
    }
}

impl Worker for FreePayloads {
    const NAME: &'static str = "free payloads";

    async fn wait(&mut self) {
        sleep((std::mem::take(&mut self.last_sweep_took) * REST_FACTOR).clamp(INTERVAL, REST_MAX)).await;
    }

    async fn work(&mut self) -> Result<Worked, WorkError> {
        let changes = self.store.segments().changes();
        if changes == self.swept {
            return Ok(Worked::Nothing);
        }
        let (store, began_at) = (self.store.clone(), Instant::now());
        let waiting = blocking(move || store.sweep(Sweep::Routine, None)).await?;
        self.last_sweep_took = began_at.elapsed();
        if waiting.is_empty() {
            self.swept = changes;
        }
        Ok(Worked::Done)
    }
}
