//! Whom the operator stores for, and how much.

use crate::{
    StreamId,
    archive::{Block, PartitionTotals, Tenant, TenantChange, Tenants, tenant_change::Change},
};

const PUBLISHER_PREFIX: &str = "publisher:0x";

impl Block {
    pub fn subject_for_publisher(id: &[u8]) -> String {
        format!("{PUBLISHER_PREFIX}{}", hex::encode(id))
    }

    /// `None` for a stream or an owner.
    pub fn publisher_in(subject: &str) -> Option<Vec<u8>> {
        hex::decode(subject.strip_prefix(PUBLISHER_PREFIX)?).ok().filter(|id| !id.is_empty())
    }
}

impl PartitionTotals {
    /// What they take of a quota: the messages, and the tombstones.
    pub fn used_bytes(&self) -> u64 {
        self.bytes + self.tombstones * crate::limits::TOMBSTONE_BYTES
    }
}

impl Tenants {
    /// Every member holds them in memory, and one message carries them all.
    pub const BYTES_MAX: usize = 1 << 20;

    fn place(&self, subject: &str) -> Result<usize, usize> {
        self.tenants.binary_search_by(|tenant| tenant.subject.as_str().cmp(subject))
    }

    /// `None` if the setting holds for it.
    pub fn quota_bytes(&self, subject: &str) -> Option<u64> {
        self.tenants[self.place(subject).ok()?].quota_bytes
    }

    pub fn is_listed(&self, owner: &str) -> bool {
        self.place(owner).is_ok_and(|place| self.tenants[place].is_listed)
    }

    pub fn listed(&self) -> impl Iterator<Item = &str> {
        self.tenants.iter().filter(|tenant| tenant.is_listed).map(|tenant| tenant.subject.as_str())
    }

    /// Whether new messages are stored for the stream's owner.
    pub fn admit(&self, stream: &StreamId) -> bool {
        !self.only_listed || self.is_listed(stream.owner())
    }

    pub fn change(&mut self, TenantChange { subject, change }: TenantChange) {
        let place = self.place(&subject).unwrap_or_else(|place| {
            self.tenants.insert(place, Tenant { subject, ..Tenant::default() });
            place
        });
        let tenant = &mut self.tenants[place];
        match change {
            Some(Change::QuotaBytes(bytes)) => tenant.quota_bytes = Some(bytes),
            Some(Change::DefaultQuota(_)) => tenant.quota_bytes = None,
            Some(Change::IsListed(is_listed)) => tenant.is_listed = is_listed,
            Some(Change::OnlyListed(only_listed)) => self.only_listed = only_listed,
            None => {}
        }
        if tenant.quota_bytes.is_none() && !tenant.is_listed {
            self.tenants.remove(place);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::archive::Blank;

    #[test]
    fn a_quota_and_a_listing_are_set_apart_and_leave_nothing_behind() {
        let mut tenants = Tenants::default();
        let mut change = |subject: &str, change| {
            tenants.change(TenantChange { subject: subject.into(), change: Some(change) });
            tenants.clone()
        };
        let [ours, theirs] = ["b.eth/chat", "a.eth/chat"].map(|id| id.parse::<StreamId>().unwrap());
        change("b.eth", Change::QuotaBytes(7));
        change("a.eth", Change::QuotaBytes(9));
        assert!(change("b.eth", Change::IsListed(true)).admit(&theirs));
        let closed = change("", Change::OnlyListed(true));
        assert!(closed.admit(&ours) && !closed.admit(&theirs));
        assert_eq!(["a.eth", "b.eth", "c.eth"].map(|owner| closed.quota_bytes(owner)), [Some(9), Some(7), None]);
        assert!(change("b.eth", Change::DefaultQuota(Blank {})).admit(&ours));
        change("a.eth", Change::DefaultQuota(Blank {}));
        change("b.eth", Change::IsListed(false));
        assert_eq!(change("", Change::OnlyListed(false)), Tenants::default());
    }

    #[test]
    fn no_stream_or_owner_passes_for_a_publisher() {
        assert_eq!(Block::publisher_in(&Block::subject_for_publisher(&[0xab, 1])), Some(vec![0xab, 1]));
        assert!(["0xab01", "publisher:0x", "publisher:0xab.eth"].iter().all(|it| Block::publisher_in(it).is_none()));
    }
}
