//! The least that most tests of the cluster need: one public stream, and someone who writes to it.

use bytes::Bytes;
use pombal_proto::SigningKey;
use serde_json::json;

use crate::{
    Provider, Testbed,
    publisher::{Note, Publisher},
    random_bytes,
};

/// Partition 0 of a stream that only its owner writes to.
pub struct Journal {
    pub stream: String,
    pub key: SigningKey,
    pub publisher: Publisher,
    /// What the provider should hold.
    pub rows: Vec<(Note, Bytes)>,
}

impl Journal {
    /// Only transactions, so the provider need not be running.
    pub async fn assign(testbed: &Testbed, provider: &Provider, publisher: Publisher) -> Journal {
        let (sdk, registries) = (&testbed.sdk, &testbed.registries);
        let owner = sdk.new_account().await;
        let stream = format!("{}/journal", owner.address);
        sdk.transact(
            &owner,
            &registries.streams,
            "createStream(string,string)",
            json!(["/journal", r#"{"partitions":1}"#]),
        )
        .await;
        sdk.transact(&owner, &registries.streams, "grantPublicPermission(string,uint8)", json!([stream, 3])).await;
        sdk.transact(
            &owner,
            &registries.storage,
            "addStorageNode(string,address)",
            json!([stream, provider.address()]),
        )
        .await;
        Journal { stream, key: owner.signing_key(), publisher, rows: Vec::new() }
    }

    /// Of random content.
    pub fn note(&self, bytes: usize) -> Note {
        Note::binary(&self.stream, 0, random_bytes(bytes).into())
    }

    /// Publishes, and waits until every running member serves all the rows.
    pub async fn add(&mut self, provider: &Provider, count: usize, bytes: usize) {
        self.publisher.join(&self.stream, 0, provider.running().count().min(2)).await;
        for _ in 0..count {
            let note = self.note(bytes);
            self.rows.push((note.clone(), self.publisher.publish(&note, &self.key).await));
        }
        self.assert_served(provider).await;
    }

    pub async fn assert_served(&self, provider: &Provider) {
        let served = provider.agreed_history(&self.stream, 0, self.rows.len()).await.messages;
        assert!(served.iter().eq(self.rows.iter().map(|(_, message)| message)), "other rows are served");
    }
}
