//! One running member: starts its parts, and stops them in an order that loses nothing.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, anyhow};
use metrics_exporter_prometheus::PrometheusHandle;
use pombal_chain::Registry;
use pombal_cluster::{Cluster, Fault, Headroom, Peering, Settings, listener};
use pombal_overlay::{NodeId, Overlay};
use pombal_proto::{SigningKey, memory::Share};
use tokio::{task::JoinSet, time::timeout};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use crate::{
    access::AccessChecker,
    admin::{self, Admin},
    agreed::AgreedSettings,
    api::{self, Api},
    config::{Config, POLL_INTERVAL},
    facts::{ConfirmStreams, FactReader, OnDemand},
    ingest::Ingest,
    observations::OwnObservations,
    policy::{model, quota},
    ports::{bind, connections_max},
    quota_guard::QuotaGuard,
    streams::Streams,
    tls,
    workers::{
        agree_on_time::{CompareClocks, LatestChainTime, ReadChainTime},
        backfill::{self, FetchHistory},
        follow_chain::{self, Follower},
        forget_nonces::ForgetNonces,
        known_nodes::SaveKnownNodes,
        listen::{self, Listener},
        measure_usage::MeasureUsage,
        recheck::RecheckRows,
        retention::ExpireRows,
    },
};

/// For the other members to join this one's partitions.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(10);
/// For responses to finish, and for received messages to be committed or spooled. With the handover, this is inside the
/// 30 s that Kubernetes allows by default.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(12);

pub struct Server {
    pub cluster: Cluster,
    settings: AgreedSettings,
    overlay: Overlay,
    /// Makes the member unready, and gives up its partitions.
    leaving: CancellationToken,
    /// Closes the API.
    closing: CancellationToken,
    api: AbortOnDropHandle<()>,
    ingest: AbortOnDropHandle<()>,
    background: JoinSet<()>,
}

async fn headroom(config: &Config) -> anyhow::Result<Headroom> {
    let folder = config.data_dir.clone();
    // If the folder is unusable, opening it gives the better message.
    let space = tokio::task::spawn_blocking(move || pombal_cluster::space(&folder)).await?.unwrap_or_default();
    Ok(Headroom::new(quota::headroom(config.disk_reserve, space.size)))
}

impl Server {
    /// Everything that can be wrong with the settings is found before the data folder is touched.
    pub async fn start(
        config: &Config,
        key: SigningKey,
        registry: Arc<dyn Registry>,
        metrics: PrometheusHandle,
    ) -> anyhow::Result<Server> {
        let provider = key.address();
        let secret = config.read_cluster_secret(&key)?;
        let bucket = config.open_bucket(&key)?;
        let (server_tls, certificate_worker) = tls::server(config)?.unzip();
        let client_tls = Arc::new(config.overlay.tls()?);
        let api_listener = bind("api.listen", config.api.listen)?;
        let admin_listener = bind("admin.listen", config.admin_listen)?;
        let peering = match &config.cluster {
            Some(cluster) => Some(Peering {
                listener: bind("cluster.listen", cluster.listen)?,
                advertise: cluster.advertise.clone(),
                peers: cluster.peers.clone(),
            }),
            None => None,
        };
        let &Config { ref data_dir, log_keep, spool_bytes_max, memory, .. } = config;
        let (data_dir, declared, headroom) = (data_dir.clone(), config.declared(), headroom(config).await?);
        let cluster = Cluster::start(Settings {
            data_dir,
            provider,
            secret: secret.clone(),
            peering,
            log_keep,
            spool_bytes_max,
            declared,
            headroom,
            memory,
            bucket,
            newest_rows: model::rows_read_on_opening,
        })
        .await?;
        let settings = AgreedSettings::new(cluster.clone(), config);
        if let Err(conflict) = settings.check_chain().await {
            cluster.shutdown().await?;
            return Err(conflict);
        }

        metrics::gauge!("pombal_erasure_within_seconds").set(config.erase_within);

        let (overlay, inbox) = Overlay::start(pombal_overlay::Config {
            // Peers that still hold a dead connection to an old id would refuse us under it.
            node_id: NodeId::random(),
            endpoint: Some(config.overlay.endpoint.clone()),
            entry_points: config.overlay.entry_points.clone(),
            serve_as_entry_point: false,
            tls: client_tls,
            sockets_max: connections_max(),
            memory,
        });
        overlay.set_cluster_secret(&secret);
        let workers = cluster.workers();
        let streams = Streams::default();
        let leaving = CancellationToken::new();
        let closing = CancellationToken::new();
        let observations = OwnObservations::new(cluster.clone());
        let mut background = JoinSet::new();
        background.spawn(workers.run(SaveKnownNodes::load(overlay.clone(), &config.data_dir).await));

        let reader = Arc::new(FactReader::new(registry.clone(), streams.clone()));
        let poll_interval = config.chain.as_ref().map_or(POLL_INTERVAL, |chain| chain.poll_interval);
        let follower = Follower::new(registry.clone(), streams.clone(), reader.clone(), poll_interval);
        let following = follow_chain::start(follower, &cluster, observations.clone());
        // After the catalog has been taken over and before anything new is found, so that only new streams are acknowledged.
        let listener = Listener::new(
            cluster.clone(),
            overlay.clone(),
            streams.clone(),
            key,
            settings.clone(),
            observations.clone(),
            leaving.clone(),
        );
        let deferred = listener.deferred();
        let partition_counts = listener.partition_counts();
        background.spawn(workers.run(listener));
        background.spawn(following);

        let max_head_age = config.chain.as_ref().and_then(|chain| chain.settings.max_head_age);
        let chain_time = LatestChainTime::default();
        if max_head_age.is_some() {
            background.spawn(workers.run(ReadChainTime::new(registry.clone(), chain_time.clone())));
        }
        let has_peers = config.cluster.as_ref().is_some_and(|it| it.peers.iter().any(|peer| *peer != it.advertise));
        let clocks =
            CompareClocks::new(cluster.clone(), chain_time, observations.clone(), has_peers || max_head_age.is_some());
        let time_is_settled = clocks.settled();
        background.spawn(workers.run(clocks));

        let checker = Arc::new(AccessChecker::new(registry.clone(), streams.clone(), Some(settings.clone())));
        let on_demand = Arc::new(OnDemand::new(reader, settings.clone()));
        let quota_guard = QuotaGuard::new(cluster.clone(), settings.clone());
        let head_lag = max_head_age.unwrap_or_default();
        background.spawn(workers.run(ConfirmStreams::new(on_demand.clone())));
        background.spawn(workers.run(RecheckRows::new(cluster.clone(), registry.clone(), streams.clone(), head_lag)));
        background.spawn(workers.run(ExpireRows::new(
            cluster.clone(),
            registry.clone(),
            settings.clone(),
            config.retention_interval,
        )));
        background.spawn(workers.run(ForgetNonces { cluster: cluster.clone(), registry: registry.clone() }));
        background.spawn(workers.run(MeasureUsage::new(cluster.clone(), quota_guard.clone(), streams.clone(), config)));
        let context = backfill::Context::new(
            cluster.clone(),
            overlay.clone(),
            registry.clone(),
            streams.clone(),
            checker.clone(),
            quota_guard.clone(),
            config,
        )?;
        background.spawn(workers.run(FetchHistory::new(context, observations.clone(), partition_counts)));
        background.extend(certificate_worker.map(|worker| worker.run(workers)));

        let ingest = Ingest::new(
            cluster.clone(),
            streams.clone(),
            checker.clone(),
            on_demand.clone(),
            deferred,
            quota_guard.clone(),
            config,
        );
        let ingest = async move {
            // Messages wait in the inbox meanwhile, each with the instant of its arrival.
            time_is_settled.await;
            ingest.run(inbox).await
        };
        let chain = api::ChainView {
            registry,
            streams: streams.clone(),
            checker,
            on_demand,
            observations: observations.clone(),
        };
        let api = Arc::new(Api::new(cluster.clone(), chain, overlay.clone(), quota_guard, config));
        let api_listener = listener::Listener::new(api_listener, "api", connections_max(), memory.of(Share::Requests));
        let api = api::server::serve(api_listener, server_tls.map(Into::into), api, closing.clone());
        let admin = Admin {
            provider,
            cluster: cluster.clone(),
            overlay: overlay.clone(),
            streams,
            observations,
            metrics,
            stopping: leaving.clone(),
            settings: settings.clone(),
            activity: Default::default(),
            has_been_ready: Default::default(),
        };
        background.spawn(admin::serve(admin_listener, admin));

        tracing::info!(%provider, url = config.api.public_url.as_str(), "serving");
        let api = AbortOnDropHandle::new(tokio::spawn(api));
        let ingest = AbortOnDropHandle::new(tokio::spawn(ingest));
        Ok(Server { cluster, settings, overlay, leaving, closing, api, ingest, background })
    }

    /// Runs until `stop` resolves or a part fails. A member that has lost a part must not go on looking healthy.
    pub async fn run_until(self, stop: impl Future<Output = ()>) -> anyhow::Result<()> {
        let Server { cluster, settings, overlay, leaving, closing, mut api, mut ingest, mut background } = self;
        let ended = |part: &str| Err(anyhow!("{part} ended unexpectedly, which is a bug; restart this member"));
        let outcome = tokio::select! {
            () = stop => Ok(()),
            fault = cluster.fault() => Err(fault.into()),
            conflict = settings.chain_conflict() => Err(conflict),
            _ = &mut api => ended("the API"),
            _ = &mut ingest => ended("ingest"),
            _ = background.join_next() => ended("a background job"),
        };

        leaving.cancel();
        let is_sound = outcome
            .as_ref()
            .err()
            .is_none_or(|error| matches!(error.downcast_ref(), Some(Fault::Removed(_) | Fault::Merged(_))));
        if is_sound {
            let handover = timeout(HANDOVER_TIMEOUT, listen::handed_over(&cluster));
            if tokio::join!(cluster.step_down(), handover).1.is_err() {
                tracing::warn!("stopping before the other members have joined this one's partitions");
            }
        } else {
            closing.cancel();
            cluster.step_down().await;
        }
        closing.cancel();
        overlay.shutdown().await;
        let finish =
            async |task: AbortOnDropHandle<()>| task.is_finished() || timeout(DRAIN_TIMEOUT, task).await.is_ok();
        if !tokio::join!(finish(ingest), async { is_sound && finish(api).await }).0 {
            tracing::error!("stopping with received messages that could not be written; this member loses them");
        }
        background.shutdown().await;
        let flushed =
            cluster.shutdown().await.context("cannot flush the rows; the next start recovers them from the log");
        outcome.and(flushed)
    }
}
