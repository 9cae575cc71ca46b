//! Logs, metrics and traces, set up once for the process.

mod catalog;
mod readings;

use std::{io::IsTerminal, time::Duration};

use anyhow::Context;
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use opentelemetry::{KeyValue, trace::TracerProvider};
use opentelemetry_otlp::{SpanExporter, WithExportConfig, WithTonicConfig};
use opentelemetry_sdk::{
    Resource,
    propagation::TraceContextPropagator,
    trace::{Sampler, SdkTracerProvider},
};
use tonic::transport::ClientTlsConfig;
use tracing_subscriber::{EnvFilter, Layer, filter::filter_fn, layer::SubscriberExt, util::SubscriberInitExt};

pub use self::readings::Readings;
use crate::config::Telemetry;

/// The target of the spans that are exported. None of them names a stream, an account or a client.
const TRACE_TARGET: &str = "trace";
const SECONDS_BUCKETS: [f64; 12] = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0];

/// Logs go to standard error, filtered by `POMBAL_LOG` or else at `level`. `instance` names this member in traces.
pub fn start(level: &str, settings: &Telemetry, instance: &str) -> anyhow::Result<PrometheusHandle> {
    let wanted = std::env::var("POMBAL_LOG").unwrap_or_else(|_| level.to_owned());
    // openraft logs every failed heartbeat as an error. What matters of it reaches us as a fault or a change of leader.
    // object_store logs every retry, which any reader can cause.
    let filter = EnvFilter::try_new(format!("openraft=off,object_store=warn,{level},{wanted}"))
        .context("POMBAL_LOG is not a log filter; try warn, info or debug")?;
    let logs = tracing_subscriber::fmt::layer().with_writer(std::io::stderr);
    let logs = match settings.logs_json {
        true => logs.json().flatten_event(true).boxed(),
        false => logs.with_ansi(std::io::stderr().is_terminal()).boxed(),
    };
    let traces = tracer_provider(settings, instance)?.map(|provider| {
        opentelemetry::global::set_text_map_propagator(TraceContextPropagator::new());
        let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer("pombal"));
        let layer = layer.with_location(false).with_threads(false).with_tracked_inactivity(false);
        layer.with_filter(filter_fn(|metadata| metadata.target() == TRACE_TARGET))
    });
    tracing_subscriber::registry().with(logs.with_filter(filter)).with(traces).init();

    let metrics = PrometheusBuilder::new().set_buckets(&SECONDS_BUCKETS)?.install_recorder()?;
    catalog::declare();
    let upkeep = metrics.clone();
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(Duration::from_secs(5)).await;
            upkeep.run_upkeep();
        }
    });
    Ok(metrics)
}

/// Its queue is bounded, and drops spans while the collector is away.
fn tracer_provider(settings: &Telemetry, instance: &str) -> anyhow::Result<Option<SdkTracerProvider>> {
    let Some(endpoint) = &settings.otlp_endpoint else { return Ok(None) };
    let mut exporter = SpanExporter::builder().with_tonic().with_endpoint(endpoint.as_str());
    if endpoint.scheme() == "https" {
        exporter =
            exporter.with_tls_config(ClientTlsConfig::new().trust_anchors(pombal_client::tls::system_roots().roots));
    }
    let identity = [("service.instance.id", instance), ("service.version", env!("CARGO_PKG_VERSION"))];
    let resource = Resource::builder().with_service_name("pombal");
    let provider = SdkTracerProvider::builder()
        .with_batch_exporter(exporter.build().context("cannot export traces; check traces.otlp_endpoint")?)
        .with_sampler(Sampler::ParentBased(Box::new(Sampler::TraceIdRatioBased(settings.sample_ratio))))
        .with_resource(
            resource.with_attributes(identity.map(|(key, value)| KeyValue::new(key, value.to_owned()))).build(),
        );
    Ok(Some(provider.build()))
}
