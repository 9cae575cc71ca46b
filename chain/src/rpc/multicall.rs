//! Many views in one `eth_call`, through Multicall3.
//!
//! Its calls share one allowance of gas, and one can change the state that the next one sees. So the registries' views
//! are batched only with each other, and a stranger's contract only with itself.

use alloy_primitives::Bytes as AbiBytes;
use alloy_sol_types::SolCall;
use bytes::Bytes;
use ethers_core::types::{self, H160, U64};
use pombal_proto::Address;
use serde_json::{Value, json};

use crate::{At, abi};

/// The same on every chain that has it.
pub const MULTICALL: Address = Address(alloy_primitives::hex!("cA11bde05977b3631167028862bE2a173976CA11"));
/// Ample for a gate that asks a token, and too little for a hostile contract to tie up the RPC.
const STRANGERS_GAS: u64 = 1_000_000;
const STRANGERS_GAS_PER_FURTHER_VIEW: u64 = 150_000;
const REGISTRY_VIEWS_MAX: usize = 300;
const STRANGERS_VIEWS_MAX: usize = 50;

/// A call that changes nothing.
#[derive(Clone)]
pub struct View {
    pub contract: Address,
    pub data: Bytes,
}

/// Views can share a batch only if this is equal.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct BatchKey {
    /// `None` for the registries, whose code we trust.
    pub stranger: Option<Address>,
    pub at: At,
}

/// What the views of one caller returned, all in one block. `None` is a revert.
pub struct Answers {
    pub block: u64,
    pub results: Vec<Option<Bytes>>,
}

impl View {
    pub fn of(contract: Address, call: &impl SolCall) -> View {
        View { contract, data: call.abi_encode().into() }
    }
}

impl BatchKey {
    pub fn views_max(self) -> usize {
        if self.stranger.is_some() { STRANGERS_VIEWS_MAX } else { REGISTRY_VIEWS_MAX }
    }

    /// The parameters of an `eth_call` that stands for `views` views.
    pub fn call_params(self, view: &View, views: usize) -> Value {
        let mut call = json!({ "to": H160(view.contract.0), "data": types::Bytes(view.data.clone()) });
        if self.stranger.is_some() {
            call["gas"] = json!(U64::from(STRANGERS_GAS + STRANGERS_GAS_PER_FURTHER_VIEW * (views as u64 - 1)));
        }
        match self.at {
            At::Latest => json!([call, "latest"]),
            At::Block(number) => json!([call, U64::from(number)]),
        }
    }
}

/// One view that makes all of these, and asks for the block's number first.
pub fn encode<'a>(views: impl Iterator<Item = &'a View>) -> View {
    let call = |view: &View| abi::Call3 {
        target: abi::address(view.contract),
        allowFailure: true,
        callData: AbiBytes(view.data.clone()),
    };
    let first = call(&View::of(MULTICALL, &abi::getBlockNumberCall {}));
    View::of(MULTICALL, &abi::aggregate3Call { calls: std::iter::once(first).chain(views.map(call)).collect() })
}

/// The answers for each caller, given how many views each had. `None` if it is not Multicall3 that has answered.
///
/// A caller gets `None` if one of its views may have failed only because the batch had used up the gas.
pub fn decode(key: BatchKey, data: &[u8], counts: &[usize]) -> Option<Vec<Option<Answers>>> {
    let all = abi::aggregate3Call::abi_decode_returns(data).ok()?;
    let (first, mut rest) = all.split_first().filter(|(_, rest)| rest.len() == counts.iter().sum::<usize>())?;
    let block = abi::getBlockNumberCall::abi_decode_returns(&first.returnData).ok()?.saturating_to();
    // The registries give a reason when they revert. A stranger's contract may give one for a lack of gas too.
    let is_sure =
        |result: &abi::CallResult| result.success || (key.stranger.is_none() && !result.returnData.is_empty());
    let answers = |&count: &usize| {
        let own = rest.split_off(..count)?;
        // Copied, so that a small answer does not keep the whole batch's bytes alive.
        let results = own.iter().map(|it| it.success.then(|| Bytes::copy_from_slice(&it.returnData))).collect();
        own.iter().all(is_sure).then_some(Answers { block, results })
    };
    Some(counts.iter().map(answers).collect())
}
