//! On the leader: forgets the nonces of requests that are too old to be accepted.

use std::{sync::Arc, time::Duration};

use pombal_chain::Registry;
use pombal_cluster::{
    Cluster,
    worker::{WorkError, Worked, Worker},
};
use pombal_proto::request::AGE_MILLIS_MAX;
use tokio::time::sleep;

use crate::{clock, policy::retention::cautious_now};

const NONCE_INTERVAL: Duration = Duration::from_secs(60);
/// Twice the time for which a request is accepted, which leaves room for members' clocks to differ.
const NONCE_MEMORY_MILLIS: u64 = 2 * AGE_MILLIS_MAX;

pub struct ForgetNonces {
    pub cluster: Cluster,
    pub registry: Arc<dyn Registry>,
}

impl Worker for ForgetNonces {
    const NAME: &'static str = "forget nonces";

    async fn wait(&mut self) {
        sleep(NONCE_INTERVAL).await;
    }

    async fn work(&mut self) -> Result<Worked, WorkError> {
        // Our own time only says whether the head is worth a call.
        let old = clock::now_millis().saturating_sub(NONCE_MEMORY_MILLIS);
        if !self.cluster.is_leader() || !self.cluster.has_nonces(old).await? {
            return Ok(Worked::Nothing);
        }
        let head = self.registry.head().await?;
        let now = cautious_now(clock::now_millis(), head.timestamp);
        self.cluster.forget_nonces(now.saturating_sub(NONCE_MEMORY_MILLIS)).await?;
        Ok(Worked::Done)
    }
}
