//! Bringing streams on the chain to the state that is wanted, once whoever pays has agreed.

use anyhow::{Context, ensure};
use pombal_chain::{Change, Quote};
use pombal_proto::{Address, SigningKey};

use super::connection::{CHAIN_UNREAD, Network};
use crate::format::streams::Wanted;

/// Whoever decides whether transactions are worth their cost.
pub trait Payer: Sync {
    /// Nothing is sent if this fails.
    fn approve(&self, changes: &[Change], quote: &Quote) -> anyhow::Result<()>;

    /// Each change, once it is in a block.
    fn made(&self, _change: &Change, _transaction: Option<&str>) {}
}

/// Approves everything.
pub struct AnyCost;

impl Payer for AnyCost {
    fn approve(&self, _: &[Change], _: &Quote) -> anyhow::Result<()> {
        Ok(())
    }
}

/// Changes that may now be made.
pub struct Approved<'a> {
    changes: Vec<Change>,
    quote: Quote,
    payer: &'a dyn Payer,
}

impl Network {
    /// What the chain lacks of these streams. The metadata of those that exist is left alone. The provider comes last, so
    /// that it finds each stream finished.
    pub async fn plan(&self, streams: &[Wanted], provider: Option<Address>) -> anyhow::Result<Vec<Change>> {
        let (mut changes, mut grants, mut assignments) = (Vec::new(), Vec::new(), Vec::new());
        for Wanted { stream, metadata, public, is_stored } in streams {
            let found = self.stream(stream).await?;
            if found.is_none() {
                changes.push(Change::Create { stream: stream.clone(), metadata: metadata.encode() });
            }
            if found.as_ref().is_none_or(|found| found.public != *public) {
                grants.push((stream.clone(), *public));
            }
            if let Some(provider) = provider.filter(|_| *is_stored)
                && (found.is_none() || self.providers_now(stream).await?.iter().all(|it| it.address != provider))
            {
                assignments.push(Change::AddProvider { stream: stream.clone(), provider });
            }
        }
        changes.extend((!grants.is_empty()).then_some(Change::SetPublic(grants)));
        Ok([changes, assignments].concat())
    }

    pub async fn seek_approval<'a>(
        &self,
        account: Address,
        changes: Vec<Change>,
        payer: &'a dyn Payer,
    ) -> anyhow::Result<Approved<'a>> {
        if changes.is_empty() {
            return Ok(Approved { quote: Quote::free(&changes), changes, payer });
        }
        let quote = self.settings.registry.quote(account, &changes).await.context(CHAIN_UNREAD)?;
        let Quote { total, balance, is_affordable, .. } = &quote;
        ensure!(
            is_affordable,
            "this may cost {total} of the chain's own coin, and {account} has {balance}; send it more"
        );
        payer.approve(&changes, &quote)?;
        Ok(Approved { changes, quote, payer })
    }

    pub async fn carry_out(
        &self,
        key: &SigningKey,
        Approved { changes, quote, payer }: Approved<'_>,
    ) -> anyhow::Result<()> {
        self.settings.registry.make(key, &changes, &quote, &|change, transaction| payer.made(change, transaction)).await
    }

    pub async fn change(&self, key: &SigningKey, changes: Vec<Change>, payer: &dyn Payer) -> anyhow::Result<()> {
        self.carry_out(key, self.seek_approval(key.address(), changes, payer).await?).await
    }
}
