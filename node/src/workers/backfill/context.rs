//! What all of the backfill's tasks share.

use std::{num::NonZero, sync::Arc, time::Duration};

use pombal_chain::Registry;
use pombal_client::history::{Limits, Strangers};
use pombal_cluster::{Cluster, Unavailable};
use pombal_overlay::Overlay;
use pombal_proto::{
    Address, StreamId,
    archive::{Backfill, BackfillNote, backfill_note::News},
    limits::MESSAGE_BYTES_MAX,
    memory::Share,
};
use tokio::sync::Semaphore;

use crate::{
    access::AccessChecker, agreed::AgreedSettings, clock, config::Config, fair_shares::FairShares, policy::backfill,
    quota_guard::QuotaGuard, streams::Streams,
};

const SILENCE_MAX: Duration = Duration::from_secs(10);
const ANSWER_TIME_MAX: Duration = Duration::from_secs(30);
/// Room for a message's frame, and for the start of the next.
const ANSWER_BYTES_MIN: usize = MESSAGE_BYTES_MAX + (16 << 10);
/// A stranger's words end up in the log and in every member's memory.
const REASON_CHARACTERS_MAX: usize = 200;

pub struct Context {
    pub cluster: Cluster,
    pub overlay: Overlay,
    pub registry: Arc<dyn Registry>,
    pub streams: Streams,
    pub checker: Arc<AccessChecker>,
    pub quota_guard: QuotaGuard,
    pub rules: AgreedSettings,
    pub settings: backfill::Settings,
    pub strangers: Strangers,
    pub limits: Limits,
    /// For pages, by the provider that they come from.
    pub memory: FairShares<Address>,
    /// For checking signatures. The other half of them is left to live messages and readers.
    pub cores: Semaphore,
}

impl Context {
    pub fn new(
        cluster: Cluster,
        overlay: Overlay,
        registry: Arc<dyn Registry>,
        streams: Streams,
        checker: Arc<AccessChecker>,
        quota_guard: QuotaGuard,
        config: &Config,
    ) -> anyhow::Result<Context> {
        let memory = config.memory.of(Share::Backfill);
        Ok(Context {
            rules: AgreedSettings::new(cluster.clone(), config),
            settings: config.backfill,
            strangers: Strangers::new(config.overlay.tls()?, overlay.address_rule())?,
            limits: Limits { bytes: (memory / 16).max(ANSWER_BYTES_MIN), silence: SILENCE_MAX, time: ANSWER_TIME_MAX },
            memory: FairShares::new(memory as u64, metrics::gauge!("pombal_backfill_reserved_bytes")),
            cores: Semaphore::new(std::thread::available_parallelism().map_or(1, NonZero::get).div_ceil(2)),
            cluster,
            overlay,
            registry,
            streams,
            checker,
            quota_guard,
        })
    }

    /// The stream's record, on this replica.
    pub fn backfill(&self, stream: &StreamId) -> Backfill {
        self.cluster.with_catalog(|catalog| catalog.entry(stream.as_str())?.backfill.clone()).unwrap_or_default()
    }

    /// `assigned_in` is that of the record which the news is about.
    pub async fn note(&self, stream: &StreamId, assigned_in: u64, news: Option<News>) -> Result<(), Unavailable> {
        let note = BackfillNote { stream_id: stream.to_string(), assigned_in, at: clock::now_millis(), news };
        self.cluster.note_backfill(note).await
    }
}

/// Short, on one line, and with no control code.
pub fn reason(cause: &impl ToString) -> String {
    cause.to_string().chars().filter(|character| !character.is_control()).take(REASON_CHARACTERS_MAX).collect()
}
