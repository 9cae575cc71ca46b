//! The header of a call, which says whom the caller believes it is calling, and which history the caller has.

use std::sync::Arc;

use pombal_proto::{
    HistoryMatch,
    archive::{Lineage, Route},
};
use pombal_store::{Store, check_format};
use tonic::Status;

use super::{
    call::{required, unavailable},
    forked_leader::ForkedLeader,
};
use crate::{folder::Folder, id::Id, participation::Participation};

/// Those of about four leaders, which is enough unless the other member has been away.
const USUAL_EPOCHS: usize = 8;

/// Makes and checks this member's routes.
pub struct Router {
    pub folder: Arc<Folder>,
    pub store: Arc<Store>,
    pub participation: Arc<Participation>,
    pub forked_leader: ForkedLeader,
}

pub fn forked() -> Status {
    Status::aborted("the two members have committed different entries, as happens after an old data folder is put back")
}

impl Router {
    /// For a call to another member of this cluster.
    pub fn to(&self, member_id: u64) -> Option<Route> {
        self.with_epochs(member_id, USUAL_EPOCHS)
    }

    pub fn with_all_epochs(&self, member_id: u64) -> Option<Route> {
        self.with_epochs(member_id, usize::MAX)
    }

    pub fn is_in_usual_epochs(&self, index: u64) -> bool {
        self.store.with_catalog(|catalog| {
            catalog.lineage().epochs.iter().nth_back(USUAL_EPOCHS - 1).is_none_or(|epoch| epoch.first_index <= index)
        })
    }

    fn with_epochs(&self, member_id: u64, count: usize) -> Option<Route> {
        let identity = self.folder.identity();
        let lineage = Some(self.store.with_catalog(|catalog| catalog.lineage().newest(count)));
        Some(Route { format: identity.format, cluster_id: identity.cluster_id, member_id, lineage })
    }

    /// Fails unless the call is meant for this member, and comes from the operator or from a member with the same history.
    pub fn check(&self, route: Option<&Route>) -> Result<(), Status> {
        self.check_lineage(self.check_recipient(route)?)
    }

    /// The first half of [`Router::check`].
    pub fn check_recipient<'a>(&self, route: Option<&'a Route>) -> Result<Option<&'a Lineage>, Status> {
        let route = required(route)?;
        let ours = self.folder.identity();
        check_format("the call", route.format)?;
        if ours.cluster_id == 0 || (route.cluster_id, route.member_id) != (ours.cluster_id, ours.member_id) {
            return Err(Status::failed_precondition(format!(
                "the call is for member {} of cluster {}, and this is member {} of cluster {}",
                Id(route.member_id),
                Id(route.cluster_id),
                Id(ours.member_id),
                Id(ours.cluster_id),
            )));
        }
        if self.participation.has_left() {
            return Err(unavailable("it is merging what it knows into the cluster, and will then join afresh"));
        }
        Ok(route.lineage.as_ref())
    }

    /// The second half.
    pub fn check_lineage(&self, theirs: Option<&Lineage>) -> Result<(), Status> {
        match theirs.map(|theirs| self.store.with_catalog(|catalog| catalog.lineage().kinship(theirs))) {
            None | Some(HistoryMatch::Same) => Ok(()),
            Some(HistoryMatch::Forked) => Err(forked()),
            Some(HistoryMatch::Unknown) => Err(Status::out_of_range("the call has too few epochs")),
        }
    }
}
