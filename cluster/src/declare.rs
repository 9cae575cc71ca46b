//! Records this member's settings in the replicated state.
//!
//! Some settings delete, drop or open something, and members go by the most careful value among the voters. So each
//! voter's has to be known even while it is down.

use std::{sync::Arc, time::Duration};

use pombal_proto::archive::{Declaration, command::Kind};
use pombal_store::Store;
use tokio::time::sleep;

use crate::{
    leader::LeaderClient,
    participation::Participation,
    worker::{WorkError, Worked, Worker},
};

const RETRY_PAUSE: Duration = Duration::from_millis(200);
/// This replica may have been behind at the last look, and shown an earlier declaration.
const LOOK_INTERVAL: Duration = Duration::from_secs(5);

pub struct DeclareSettings {
    pub declaration: Declaration,
    pub store: Arc<Store>,
    pub leader: Arc<LeaderClient>,
    pub participation: Arc<Participation>,
}

impl DeclareSettings {
    fn is_recorded(&self) -> bool {
        self.store.with_catalog(|catalog| catalog.declarations().contains(&self.declaration))
    }
}

impl Worker for DeclareSettings {
    const NAME: &'static str = "declare settings";

    async fn wait(&mut self) {
        sleep(if self.is_recorded() && self.participation.is_placed() { LOOK_INTERVAL } else { RETRY_PAUSE }).await;
    }

    async fn work(&mut self) -> Result<Worked, WorkError> {
        let command = Kind::Declare(self.declaration.clone());
        if self.is_recorded() || !self.participation.is_placed() || !self.leader.allows(&command) {
            return Ok(Worked::Nothing);
        }
        self.leader.propose(command).await?;
        Ok(Worked::Done)
    }
}
