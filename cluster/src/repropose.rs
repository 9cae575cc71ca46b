//! Proposes the commands again that were overwritten in this member's log. [`Overwritten`] says why.

use std::sync::Arc;

use crate::{
    leader::LeaderClient,
    log::Overwritten,
    worker::{WorkError, Worked, Worker},
};

pub struct ProposeAgain {
    pub overwritten: Arc<Overwritten>,
    pub leader: Arc<LeaderClient>,
}

impl Worker for ProposeAgain {
    const NAME: &'static str = "propose again";

    async fn wait(&mut self) {
        self.overwritten.oldest().await;
        self.leader.wait_for_quorum().await;
    }

    async fn work(&mut self) -> Result<Worked, WorkError> {
        let Some(command) = self.overwritten.oldest().await else { return Ok(Worked::Nothing) };
        self.leader.propose(command).await?;
        self.overwritten.remove_oldest();
        Ok(Worked::Done)
    }
}
