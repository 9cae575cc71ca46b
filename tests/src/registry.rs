//! Transactions that go to the registries directly, which the SDK would send slowly or not at all.

use pombal_proto::Address;
use serde_json::json;

use crate::{Account, Provider, Testbed};

impl Provider {
    /// One that has no member, and whose URLs lead to something else that the test has started.
    pub async fn stand_in(testbed: &Testbed, urls: &[&str]) -> Provider {
        let account = testbed.sdk.new_account().await;
        let metadata = json!([json!({ "urls": urls }).to_string()]);
        testbed.sdk.transact(&account, &testbed.registries.nodes, "createOrUpdateNodeSelf(string)", metadata).await;
        Provider { account, members: Vec::new() }
    }
}

impl Account {
    /// Creates `count` streams that everyone may read and write, and returns their ids.
    pub async fn create_open_streams(
        &self,
        testbed: &Testbed,
        name: &str,
        count: usize,
        partitions: u32,
    ) -> Vec<String> {
        let (sdk, registry) = (&testbed.sdk, &testbed.registries.streams);
        let paths: Vec<_> = (0..count).map(|number| format!("/{name}/{number}")).collect();
        let metadata = json!({ "partitions": partitions }).to_string();
        let creations = paths.iter().map(|path| json!([path, metadata])).collect();
        sdk.transact_at_once(self, registry, "createStream(string,string)", creations).await;

        let streams: Vec<_> = paths.iter().map(|path| format!("{}{path}", self.address)).collect();
        let forever = u64::from(u32::MAX);
        let grants = streams.iter().map(|stream| json!([stream, forever, forever])).collect();
        sdk.transact_at_once(self, registry, "setPublicPermission(string,uint256,uint256)", grants).await;
        streams
    }

    /// Creates and assigns open channels, each with an owner of its own and a retention of one day. `count` is a multiple of
    /// five.
    pub async fn create_many_channels(&self, testbed: &Testbed, count: usize, provider: &Provider) {
        const PER_TRANSACTION: usize = 5;
        const TRANSACTIONS_PER_BLOCK: usize = 60;
        let factory = testbed.sdk.deploy(self, "ChannelFactory", json!([])).await;
        let call = json!([testbed.registries.streams, testbed.registries.storage, provider.address(), PER_TRANSACTION]);
        for calls in vec![call; count / PER_TRANSACTION].chunks(TRANSACTIONS_PER_BLOCK) {
            testbed
                .sdk
                .transact_at_once(self, &factory, "create(address,address,address,uint256)", calls.to_vec())
                .await;
        }
    }

    /// All in one block.
    pub async fn assign(&self, testbed: &Testbed, streams: &[String], provider: &Provider) {
        self.change_storage(testbed, "addStorageNode(string,address)", streams, provider).await;
    }

    /// Unlike [`Account::assign`], it may run beside other transactions and a chain that keeps mining.
    pub async fn assign_one(&self, testbed: &Testbed, stream: &str, provider: &Provider) {
        let pair = json!([stream, provider.address()]);
        testbed.sdk.transact(self, &testbed.registries.storage, "addStorageNode(string,address)", pair).await;
    }

    /// All in one block.
    pub async fn unassign(&self, testbed: &Testbed, streams: &[String], provider: &Provider) {
        self.change_storage(testbed, "removeStorageNode(string,address)", streams, provider).await;
    }

    async fn change_storage(&self, testbed: &Testbed, signature: &str, streams: &[String], provider: &Provider) {
        let pairs = streams.iter().map(|stream| json!([stream, provider.address()])).collect();
        testbed.sdk.transact_at_once(self, &testbed.registries.storage, signature, pairs).await;
    }

    /// Whether everyone may publish, and whether everyone may subscribe.
    pub async fn set_public(&self, testbed: &Testbed, stream: &str, may_publish: bool, may_subscribe: bool) {
        let [publish, subscribe] = [may_publish, may_subscribe].map(|may| if may { u32::MAX } else { 0 });
        let (registry, signature) = (&testbed.registries.streams, "setPublicPermission(string,uint256,uint256)");
        testbed.sdk.transact(self, registry, signature, json!([stream, publish, subscribe])).await;
    }

    pub async fn set_publisher(&self, testbed: &Testbed, stream: &str, user: Address, may_publish: bool) {
        let signature = format!("{}Permission(string,address,uint8)", if may_publish { "grant" } else { "revoke" });
        testbed.sdk.transact(self, &testbed.registries.streams, &signature, json!([stream, user.to_string(), 2])).await;
    }

    pub async fn delete_stream(&self, testbed: &Testbed, stream: &str) {
        testbed.sdk.transact(self, &testbed.registries.streams, "deleteStream(string)", json!([stream])).await;
    }
}
