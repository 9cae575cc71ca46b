//! The few pieces of the contracts' ABI that we use.

use ethers_core::{
    abi::{self, ParamType, Token},
    types::{H160, H256, U256},
};
use pombal_proto::{Address, StreamId, keccak256};

use super::Unreachable;

pub const ADDED: &str = "Added(string,address)";
pub const REMOVED: &str = "Removed(string,address)";
pub const NODE_UPDATED: &str = "NodeUpdated(address,string,uint256,uint256)";
pub const NODE_REMOVED: &str = "NodeRemoved(address)";

/// Each has the stream id as its first field.
pub const STREAM_EVENTS: [&str; 5] = [
    "StreamCreated(string,string)",
    "StreamUpdated(string,string)",
    "StreamDeleted(string)",
    "PermissionUpdated(string,address,bool,bool,uint256,uint256,bool)",
    "PermissionUpdatedForUserId(string,bytes,bool,bool,uint256,uint256,bool)",
];

/// The registry's number for the permission to subscribe.
pub const SUBSCRIBE: u8 = 3;

pub fn topic(event: &str) -> H256 {
    H256(keccak256(event.as_bytes()))
}

pub fn selector(function: &str) -> [u8; 4] {
    let hash = keccak256(function.as_bytes());
    [hash[0], hash[1], hash[2], hash[3]]
}

pub fn call(function: &str, arguments: &[Token]) -> Vec<u8> {
    [&selector(function)[..], &abi::encode(arguments)].concat()
}

pub fn string(text: impl ToString) -> Token {
    Token::String(text.to_string())
}

pub fn address(address: Address) -> Token {
    Token::Address(H160(address.0))
}

/// A registry that answers nonsense has not answered.
fn undecodable() -> Unreachable {
    Unreachable("a registry's answer cannot be decoded; check the registry addresses under [chain]".into())
}

/// The number at position `at`, held to 64 bits.
pub fn number(data: &[u8], at: usize) -> Result<u64, Unreachable> {
    let word = data.as_chunks::<32>().0.get(at).ok_or_else(undecodable)?;
    Ok(U256::from_big_endian(word).try_into().unwrap_or(u64::MAX))
}

pub fn boolean(data: &[u8]) -> Result<bool, Unreachable> {
    Ok(number(data, 0)? != 0)
}

/// A leading string. Solidity's strings need not be UTF-8.
pub fn text(data: &[u8]) -> Result<String, Unreachable> {
    let bytes = abi::decode(&[ParamType::Bytes], data).ok().and_then(|mut tokens| tokens.pop()?.into_bytes());
    Ok(String::from_utf8_lossy(&bytes.ok_or_else(undecodable)?).into_owned())
}

/// `None` for an id that is too long for any client to find.
pub fn stream_id(event_data: &[u8]) -> Option<StreamId> {
    text(event_data).ok()?.parse().ok()
}

#[derive(Default)]
pub struct Permission {
    pub can_delete: bool,
    pub publish_until: u64,
    pub subscribe_until: u64,
}

pub fn permission(data: &[u8]) -> Result<Permission, Unreachable> {
    Ok(Permission {
        can_delete: number(data, 1)? != 0,
        publish_until: number(data, 2)?,
        subscribe_until: number(data, 3)?,
    })
}

fn node_layout() -> ParamType {
    ParamType::Tuple(vec![ParamType::Address, ParamType::String, ParamType::Uint(256)])
}

fn node_fields(node: Token) -> Option<(Address, String)> {
    let mut fields = node.into_tuple()?.into_iter();
    Some((Address(fields.next()?.into_address()?.0), fields.next()?.into_string()?))
}

/// The metadata in a `Node`, which is empty for an unknown one.
pub fn node_metadata(data: &[u8]) -> Result<String, Unreachable> {
    let node = abi::decode(&[node_layout()], data).ok().and_then(|mut tokens| node_fields(tokens.pop()?));
    Ok(node.ok_or_else(undecodable)?.1)
}

/// The address and metadata of each in a list of `Node`s.
pub fn nodes(data: &[u8]) -> Result<Vec<(Address, String)>, Unreachable> {
    let list =
        abi::decode(&[ParamType::Array(node_layout().into())], data).ok().and_then(|mut it| it.pop()?.into_array());
    Ok(list.ok_or_else(undecodable)?.into_iter().filter_map(node_fields).collect())
}
