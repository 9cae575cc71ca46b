//! Which cluster a prefix belongs to.
//!
//! A cluster that takes a prefix over writes its claim, and only then reads the backup. The owner writes its changes, and
//! only then looks for a newer claim. So whatever the owner has gone on to rely on, its successor has read. That needs no
//! conditional write, which several S3 services lack, but it does need a listing that shows every finished write.

use futures::TryStreamExt;
use pombal_proto::archive::{BucketOwner, Claim, FORMAT};
use prost::Message;

use super::{client::Bucket, error::BucketError, probe};

const FOLDER: &str = "owners";

/// Oldest first.
pub struct Owners(pub Vec<BucketOwner>);

impl Owners {
    pub fn current(&self) -> Option<&BucketOwner> {
        self.0.last()
    }

    pub fn has(&self, claim: Claim) -> bool {
        self.0.iter().any(|owner| owner.claim == Some(claim))
    }

    /// Zero if there is no owner.
    pub fn generation(&self) -> u64 {
        self.current().and_then(|owner| owner.claim).map_or(0, |claim| claim.generation)
    }
}

/// Names sort as their generations do.
fn name_of(claim: Claim) -> String {
    format!("{FOLDER}/{:016x}-{:016x}", claim.generation, claim.id)
}

impl Bucket {
    async fn owner_names(&self) -> Result<Vec<String>, BucketError> {
        let mut names: Vec<_> = self.list(FOLDER).try_collect().await?;
        names.sort();
        Ok(names)
    }

    /// Fails if the prefix is used for anything else.
    pub async fn owners(&self) -> Result<Owners, BucketError> {
        let mut owners = Vec::new();
        for name in self.owner_names().await? {
            let owner: BucketOwner = match self.get_message(&name).await {
                Err(BucketError::Damaged { url, .. }) => return Err(BucketError::OtherProvider { url }),
                owner => owner?,
            };
            self.check_format(owner.format)?;
            owners.push(owner);
        }
        if owners.is_empty()
            && let Some(name) = self.first_name_but_probes().await?
            // It may have been claimed since the first listing.
            && self.owner_names().await?.is_empty()
        {
            return Err(BucketError::OtherFiles { url: self.url.to_string(), name });
        }
        Ok(Owners(owners))
    }

    async fn first_name_but_probes(&self) -> Result<Option<String>, BucketError> {
        self.list("").try_filter(|name| std::future::ready(!name.starts_with(probe::FOLDER))).try_next().await
    }

    /// From then on, [`Bucket::confirm`] fails for every lower generation.
    pub async fn claim(&self, generation: u64, cluster_id: u64, supersedes: u64) -> Result<Claim, BucketError> {
        let claim = Claim { generation, id: rand::random_range(1..=u64::MAX) };
        let owner = BucketOwner { format: FORMAT, claim: Some(claim), cluster_id, supersedes };
        self.put(&name_of(claim), &owner.encode_to_vec()).await?;
        self.confirm(claim).await.map(|()| claim)
    }

    /// Fails unless the prefix still belongs to this claim.
    pub async fn confirm(&self, claim: Claim) -> Result<(), BucketError> {
        let url = self.url.to_string();
        match self.owner_names().await?.pop() {
            Some(newest) if newest == name_of(claim) => Ok(()),
            Some(newest) if newest > name_of(claim) => Err(BucketError::OtherCluster {
                url,
                owner: self.get_message::<BucketOwner>(&newest).await?.cluster_id,
            }),
            _ => Err(BucketError::Elsewhere { url }),
        }
    }
}
