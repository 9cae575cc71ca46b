//! What the file holds, and how a change alters that. Addresses are in lower case.

use std::collections::BTreeMap;

use anyhow::{Context, bail, ensure};
use pombal_chain::{Change, Event, Subject};
use pombal_proto::{Address, StreamId};
use serde::{Deserialize, Serialize};

#[derive(Default, Serialize, Deserialize)]
pub struct Contents {
    /// The newest.
    pub block: u64,
    pub provider: String,
    pub urls: Vec<String>,
    pub entry_point_id: String,
    pub entry_point_url: String,
    pub streams: BTreeMap<String, StreamRecord>,
    pub gates: BTreeMap<String, GateRecord>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct StreamRecord {
    /// A block.
    pub changed_in: u64,
    pub metadata: String,
    pub is_stored: bool,
    pub anyone_may_publish: bool,
    pub anyone_may_subscribe: bool,
    /// Besides the owner.
    pub publishers: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct GateRecord {
    pub owner: String,
    pub members: Vec<String>,
}

impl Contents {
    fn edit(&mut self, account: Address, stream: &StreamId) -> anyhow::Result<&mut StreamRecord> {
        ensure!(stream.owner() == account.to_string(), "the stream is another account's");
        let record = self.streams.get_mut(stream.as_str()).context("there is no such stream")?;
        record.changed_in = self.block;
        Ok(record)
    }

    /// After an error the contents must not be saved.
    pub(super) fn apply(&mut self, account: Address, change: &Change) -> anyhow::Result<()> {
        self.block += 1;
        match change {
            Change::Create { stream, metadata } => {
                ensure!(
                    self.streams.insert(stream.to_string(), StreamRecord::default()).is_none(),
                    "it exists already"
                );
                self.edit(account, stream)?.metadata.clone_from(metadata);
            }
            Change::SetMetadata { stream, metadata } => self.edit(account, stream)?.metadata.clone_from(metadata),
            Change::LetAnyoneSubscribe(stream) => self.edit(account, stream)?.anyone_may_subscribe = true,
            Change::SetPublic(grants) => {
                for (stream, public) in grants {
                    let record = self.edit(account, stream)?;
                    (record.anyone_may_publish, record.anyone_may_subscribe) =
                        (public.may_publish, public.may_subscribe);
                }
            }
            Change::AddProvider { stream, provider } | Change::RemoveProvider { stream, provider } => {
                ensure!(provider.to_string() == self.provider, "the development network has only {}", self.provider);
                self.edit(account, stream)?.is_stored = matches!(change, Change::AddProvider { .. });
            }
            Change::PublishUrls(_) => bail!("the development network takes no other provider"),
        }
        Ok(())
    }

    /// Only each stream's last change shows, and as a change of everything.
    pub(super) fn events(&self, first: u64, last: u64) -> Vec<Event> {
        let mut events = Vec::new();
        for (id, record) in self.streams.iter().filter(|(_, record)| (first..=last).contains(&record.changed_in)) {
            let Ok(stream) = id.parse::<StreamId>() else { continue };
            let subjects = [
                Subject::Assignment(stream.clone()),
                Subject::Metadata(stream.clone()),
                Subject::Permission { stream, user: vec![0; 20].into() },
            ];
            events.extend(subjects.map(|subject| Event { block: record.changed_in, block_hash: [0; 32], subject }));
        }
        events
    }

    pub(super) fn is_in_gate(&self, gate: Address, user: Address) -> bool {
        let user = user.to_string();
        self.gates.get(&gate.to_string()).is_some_and(|gate| gate.owner == user || gate.members.contains(&user))
    }
}
