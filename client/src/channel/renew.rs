//! Publishing the artifacts again before providers let them expire.

use serde::Serialize;

use super::{
    artifacts::{Held, newest},
    handle::Channel,
};
use crate::{
    clock::now_millis,
    format::{
        artifact::{self, Artifact},
        streams::DEFAULT_DAYS,
    },
    network::Audience,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Renewed,
    NotDue,
    /// The channel has none.
    Absent,
}

#[derive(Debug)]
pub struct Renewal {
    pub artifact: Artifact,
    pub outcome: anyhow::Result<Outcome>,
}

impl Held {
    pub(super) fn renewed(self) -> Held {
        Held { value: artifact::renewed(self.value, now_millis()), ..self }
    }
}

impl Channel {
    /// How long providers keep the artifacts.
    pub fn artifact_days(&self) -> f64 {
        let days = self.admin.as_ref().and_then(|admin| admin.metadata.storage_days());
        days.filter(|&days| days > 0.0).unwrap_or(DEFAULT_DAYS.into())
    }

    /// Publishes each artifact that has used four fifths of its retention, or with `is_forced` each that there is. One that
    /// fails does not stop the others.
    pub async fn renew(&self, is_forced: bool) -> anyhow::Result<Vec<Renewal>> {
        self.ensure_owner()?;
        self.password()?;
        let mut renewals = Vec::new();
        for artifact in self.artifacts() {
            renewals.push(Renewal { artifact, outcome: self.renew_one(artifact, is_forced).await });
        }
        Ok(renewals)
    }

    /// Those that it can have.
    pub(super) fn artifacts(&self) -> Vec<Artifact> {
        Artifact::ALL.into_iter().filter(|&artifact| artifact != Artifact::Challenge || self.is_protected()).collect()
    }

    async fn renew_one(&self, artifact: Artifact, is_forced: bool) -> anyhow::Result<Outcome> {
        let is_due = |held: &Held| artifact::is_due(artifact::rank(&held.value).1, self.artifact_days(), now_millis());
        let next = match newest(&self.ask_all(artifact).await?)? {
            Some(held) if is_forced || is_due(&held) => held.renewed(),
            Some(_) => return Ok(Outcome::NotDue),
            // Without one, nobody can join.
            None if artifact == Artifact::Challenge => {
                Held { value: artifact::challenge(now_millis()), is_secret: true }
            }
            None => return Ok(Outcome::Absent),
        };
        self.publish_artifact(artifact, next, Audience::AnyProvider).await?;
        Ok(Outcome::Renewed)
    }
}
