//! What a member does when its peers are in another cluster.
//!
//! A recovery or a restore makes a new cluster, and notes its predecessors. A member of one of those may know rows and
//! erasures that the new cluster lacks, so it merges into it, even if enough are left to form a majority of their own.
//! Where several members have each been recovered, the clusters merge into the one with most peers, or else the highest id.

use pombal_proto::archive::{HelloResponse, Identity};

use crate::id::Id;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Stay,
    MergeInto(Id),
    /// Most peers are in this cluster, which has nothing to do with ours.
    Foreign(Id),
}

/// A member counts as empty until a leader has sent it something.
pub fn cluster_of(hello: &HelloResponse) -> Option<Id> {
    Id::known(hello.identity.as_ref().filter(|_| hello.has_log)?.cluster_id)
}

/// `voters` is their number in this member's cluster, `listed` is the number of `cluster.peers`, and
/// `hellos` are the answers of all who were asked.
pub fn judge(own: &Identity, predecessors: &[u64], voters: usize, listed: usize, hellos: &[&HelloResponse]) -> Verdict {
    // A member that is still joining has yet to learn its cluster's predecessors.
    let same_cluster = hellos.iter().filter(|hello| cluster_of(hello) == Some(Id(own.cluster_id)));
    let predecessors: Vec<_> = same_cluster.flat_map(|hello| &hello.predecessors).chain(predecessors).collect();
    let is_ours = |id: &u64| *id == own.cluster_id || predecessors.contains(&id);
    let of_provider =
        hellos.iter().filter(|hello| hello.identity.as_ref().is_some_and(|it| it.provider == own.provider));
    let others = of_provider.filter_map(|hello| Some((cluster_of(hello)?, hello))).filter(|(id, _)| !is_ours(&id.0));
    if let Some((successor, _)) = others.clone().find(|(_, hello)| hello.predecessors.contains(&own.cluster_id)) {
        return Verdict::MergeInto(successor);
    }
    match others.clone().find(|(id, _)| others.clone().filter(|(other, _)| other == id).count() * 2 > listed) {
        Some((id, hello)) if hello.predecessors.iter().any(is_ours) => Verdict::MergeInto(id),
        Some((id, _)) => Verdict::Foreign(id),
        None if voters * 2 > listed => Verdict::Stay,
        None => {
            let siblings = others.filter(|(_, hello)| hello.predecessors.iter().any(is_ours)).map(|(id, _)| id);
            siblings.max().filter(|id| id.0 > own.cluster_id).map_or(Verdict::Stay, Verdict::MergeInto)
        }
    }
}

#[test]
fn a_member_merges_into_its_successor_and_never_into_its_predecessor_or_a_stranger() {
    let identity = |cluster_id| Identity { cluster_id, ..Identity::default() };
    let hello = |(cluster_id, predecessors): (u64, &[u64])| HelloResponse {
        identity: Some(identity(cluster_id)),
        has_log: cluster_id != 0,
        predecessors: predecessors.into(),
        ..HelloResponse::default()
    };
    // This member is of cluster 2, which was recovered from cluster 1.
    let verdict = |peers: [(u64, &[u64]); 2]| {
        let hellos = peers.map(hello);
        judge(&identity(2), &[1], 1 + peers.iter().filter(|peer| peer.0 == 2).count(), 3, &hellos.each_ref())
    };
    assert_eq!(verdict([(2, &[1]), (3, &[1, 2])]), Verdict::MergeInto(Id(3)));
    assert_eq!(verdict([(1, &[]), (1, &[])]), Verdict::Stay);
    assert_eq!(verdict([(4, &[1]), (5, &[1])]), Verdict::MergeInto(Id(5)));
    assert_eq!(verdict([(4, &[1]), (2, &[1])]), Verdict::Stay);
    assert_eq!(verdict([(4, &[1]), (4, &[1])]), Verdict::MergeInto(Id(4)));
    assert_eq!(verdict([(9, &[]), (2, &[1])]), Verdict::Stay);
    assert_eq!(verdict([(9, &[]), (9, &[])]), Verdict::Foreign(Id(9)));

    // It has only just joined, and most of the five have yet to merge.
    let hellos = [hello((2, &[1])), hello((1, &[])), hello((1, &[])), hello((1, &[]))];
    assert_eq!(judge(&identity(2), &[], 1, 5, &hellos.each_ref()), Verdict::Stay);
}
