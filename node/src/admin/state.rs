//! What the admin port looks at.

use std::sync::{Arc, atomic::AtomicBool};

use metrics_exporter_prometheus::PrometheusHandle;
use parking_lot::Mutex;
use pombal_cluster::Cluster;
use pombal_overlay::Overlay;
use pombal_proto::Address;
use tokio_util::sync::CancellationToken;

use super::activity::Activity;
use crate::{agreed::AgreedSettings, observations::OwnObservations, streams::Streams};

pub struct Admin {
    pub provider: Address,
    pub cluster: Cluster,
    pub overlay: Overlay,
    pub streams: Streams,
    pub observations: OwnObservations,
    pub metrics: PrometheusHandle,
    pub stopping: CancellationToken,
    pub settings: AgreedSettings,
    pub activity: Arc<Mutex<Activity>>,
    pub has_been_ready: AtomicBool,
}
