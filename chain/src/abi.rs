//! The functions and events that we use, of the registries, of Pombo's gate and of Multicall3.

use alloy_sol_types::{SolCall, sol};
use pombal_proto::Address;

use crate::Unreachable;

/// The registry's number for the permission to subscribe.
pub const SUBSCRIBE: u8 = 3;
/// How the stream registry spells the public.
pub const PUBLIC: [u8; 20] = [0; 20];

sol! {
    #[derive(Default)]
    struct Permission {
        bool canEdit;
        bool canDelete;
        uint256 publishExpiration;
        uint256 subscribeExpiration;
        bool canGrant;
    }

    function exists(string id) returns (bool);
    function getStreamMetadata(string id) returns (string);
    function streamIdToVersion(string id) returns (uint32);
    // With the public's permissions merged in.
    function getPermissionsForUserId(string id, bytes user) returns (Permission);
    // The user's own.
    function getDirectPermissionsForUserId(string id, bytes user) returns (Permission);
    function createStream(string path, string metadata);
    function updateStreamMetadata(string id, string metadata);
    function setMultipleStreamPermissionsForUserIds(string[] ids, bytes[][] users, Permission[][] permissions);
    function grantPublicPermission(string id, uint8 permission);
    event StreamCreated(string id, string metadata);
    event StreamUpdated(string id, string metadata);
    event StreamDeleted(string id);
    event PermissionUpdated(string id, address user, bool edit, bool remove, uint256 publish, uint256 subscribe, bool grant);
    event PermissionUpdatedForUserId(string id, bytes user, bool edit, bool remove, uint256 publish, uint256 subscribe, bool grant);

    function isStorageNodeOf(string id, address provider) returns (bool);
    function addStorageNode(string id, address provider);
    function removeStorageNode(string id, address provider);
    event Added(string id, address indexed provider);
    event Removed(string id, address indexed provider);

    struct Node {
        address provider;
        string metadata;
        uint256 lastSeen;
    }

    function getNode(address provider) returns (Node);
    function getNodes() returns (Node[]);
    function createOrUpdateNodeSelf(string metadata);
    event NodeUpdated(address indexed provider, string metadata, uint256 indexed isNew, uint256 lastSeen);
    event NodeRemoved(address indexed provider);

    function owner() returns (address);
    function readOnly() returns (bool);
    function wireIdentity() returns (uint8);
    function checkAccess(address user) returns (bool);
    function moderators(address user) returns (bool);
    function banned(address user) returns (bool);
    function isValidSignature(bytes32 hash, bytes signature) returns (bytes4);

    struct Call3 {
        address target;
        bool allowFailure;
        bytes callData;
    }

    struct CallResult {
        bool success;
        bytes returnData;
    }

    function aggregate3(Call3[] calls) returns (CallResult[]);
    function getBlockNumber() returns (uint256);
}

pub fn address(address: Address) -> alloy_primitives::Address {
    address.0.into()
}

/// A registry that answers nonsense has not answered.
pub fn decode<C: SolCall>(data: &[u8]) -> Result<C::Return, Unreachable> {
    C::abi_decode_returns(data).map_err(|_| {
        Unreachable("a registry's answer cannot be decoded; check the registry addresses under [chain]".into())
    })
}

impl Node {
    /// As the provider wrote them. There are none if its metadata is not what clients expect.
    pub fn urls(&self) -> Vec<String> {
        #[derive(Default, serde::Deserialize)]
        struct Metadata {
            urls: Vec<String>,
        }
        serde_json::from_str::<Metadata>(&self.metadata).unwrap_or_default().urls
    }
}

#[cfg(test)]
mod tests {
    use alloy_sol_types::SolValue;

    use super::*;

    #[test]
    fn metadata_that_is_not_utf8_is_still_read() {
        let encoded = alloy_primitives::Bytes::from_static(b"{\"n\":\"\xff\"}").abi_encode();
        assert_eq!(decode::<getStreamMetadataCall>(&encoded).unwrap(), "{\"n\":\"\u{fffd}\"}");
    }
}
