//! Creating the inbox, or whatever part of it is missing.

use pombal_chain::Change;
use pombal_proto::{Address, StreamId};
use serde_json::Value;

use crate::{
    Client, Payer,
    format::streams::{self, DEFAULT_DAYS, Metadata, check_days},
};

/// What there is, with the fields that an inbox needs. Others stay.
fn repaired(found: &Metadata, wanted: &Metadata, sets_days: bool) -> Metadata {
    let mut metadata = found.clone();
    if wanted.description.iter().any(|(name, value)| found.description.get(name) != Some(value)) {
        metadata.set_description(Value::from(wanted.description.clone()));
    }
    if found.partitions() < wanted.partitions() {
        metadata.outer.insert("partitions".into(), wanted.partitions().into());
    }
    if let Some(days) = wanted.outer.get("storageDays").filter(|_| sets_days || found.storage_days().is_none()) {
        metadata.outer.insert("storageDays".into(), days.clone());
    }
    metadata
}

impl Client {
    /// An inbox that exists keeps its providers and its retention, unless `provider` adds one or `days` changes that.
    pub async fn create_inbox(
        &self,
        provider: Option<Address>,
        days: Option<u32>,
        payer: &dyn Payer,
    ) -> anyhow::Result<StreamId> {
        days.map(check_days).transpose()?;
        let network = &self.network;
        let wanted = streams::of_inbox(self.address(), &self.key().public_key(), days.unwrap_or(DEFAULT_DAYS));
        let inbox = wanted[0].stream.clone();
        let mut changes = Vec::new();
        let mut providers = Vec::new();
        for stream in &wanted {
            let Some(found) = network.stream(&stream.stream).await? else { continue };
            let metadata = repaired(&found.metadata, &stream.metadata, days.is_some());
            if metadata != found.metadata {
                changes.push(Change::SetMetadata { stream: found.id, metadata: metadata.encode() });
            }
            if stream.is_stored {
                providers = network.providers_now(&inbox).await?;
            }
        }
        let added = match provider.is_some() || providers.is_empty() {
            true => Some(network.choose_provider(provider).await?),
            false => None,
        };
        changes.extend(network.plan(&wanted, added.as_ref().map(|provider| provider.address)).await?);
        network.change(self.key(), changes, payer).await?;
        providers.extend(added.filter(|added| providers.iter().all(|known| known.address != added.address)));
        network.note_providers(&inbox, providers);
        Ok(inbox)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repair_adds_what_is_missing_and_keeps_the_rest() {
        let [inbox, _] = streams::of_inbox(Address([1; 20]), &[2; 33], 30);
        let old =
            Metadata::parse(r#"{"partitions":4,"storageDays":7,"x":1,"description":"{\"a\":\"pombo\",\"y\":2}"}"#);
        let new = Metadata::parse(&repaired(&old, &inbox.metadata, false).encode());
        assert_eq!((new.partitions(), new.storage_days(), new.text("pk")), (13, Some(7.0), inbox.metadata.text("pk")));
        assert!(new.outer["x"] == 1 && new.description["y"] == 2);
        assert_eq!(repaired(&new, &inbox.metadata, false), new);
        assert_eq!(repaired(&new, &inbox.metadata, true).storage_days(), Some(30.0));
    }
}
