//! The header of a call, which says whom the caller believes it is calling.

use pombal_proto::archive::Route;
use pombal_store::check_format;
use tonic::Status;

use super::call::required;
use crate::{folder::Folder, id::Id};

/// For a call from the member in `folder` to another of its cluster.
pub fn to(folder: &Folder, member_id: u64) -> Option<Route> {
    let identity = folder.identity();
    Some(Route { format: identity.format, cluster_id: identity.cluster_id, member_id })
}

/// Fails unless the call is meant for the member in `folder`.
pub fn check(folder: &Folder, route: Option<Route>) -> Result<(), Status> {
    let route = required(route)?;
    let ours = folder.identity();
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
    Ok(())
}
