//! Traces, logs, metrics and the status page, none of which may tell who read what.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Mutex},
};

use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTraceServiceRequest, ExportTraceServiceResponse,
    trace_service_server::{TraceService, TraceServiceServer},
};
use pombal_tests::{Journal, Provider, Testbed, Transport, eventually, free_port, holds, publisher::Publisher};
use tonic::{Request, Response, Status};

#[derive(Clone, Default)]
struct Collector(Arc<Mutex<Vec<ExportTraceServiceRequest>>>);

#[tonic::async_trait]
impl TraceService for Collector {
    async fn export(
        &self,
        request: Request<ExportTraceServiceRequest>,
    ) -> Result<Response<ExportTraceServiceResponse>, Status> {
        self.0.lock().unwrap().push(request.into_inner());
        Ok(Response::new(Default::default()))
    }
}

impl Collector {
    /// Whether one trace has a span called `first` from one member, and one called `second` from another.
    fn has_trace(&self, first: &str, second: &str) -> bool {
        let (requests, mut traces) = (self.0.lock().unwrap(), HashMap::<_, HashSet<_>>::new());
        for batch in requests.iter().flat_map(|request| &request.resource_spans) {
            let attributes = &batch.resource.as_ref().unwrap().attributes;
            let member = format!("{:?}", attributes.iter().find(|it| it.key == "service.instance.id").unwrap().value);
            for span in batch.scope_spans.iter().flat_map(|scope| &scope.spans) {
                traces.entry(&span.trace_id).or_default().insert((span.name.as_str(), member.clone()));
            }
        }
        let member_of =
            |spans: &HashSet<(&str, String)>, name| spans.iter().find(|it| it.0 == name).map(|it| it.1.clone());
        traces.values().any(|spans| matches!([first, second].map(|name| member_of(spans, name)), [Some(one), Some(other)] if one != other))
    }
}

#[tokio::test]
async fn a_trace_follows_a_request_to_the_leader_and_nothing_names_a_reader() {
    let testbed = Testbed::start().await;
    let (collector, address) = (Collector::default(), ([127, 0, 0, 1], free_port()).into());
    tokio::spawn(tonic::transport::Server::builder().serve(address, TraceServiceServer::new(collector.clone())));
    let endpoint = format!("http://{address}");
    let variables = [
        ("POMBAL_TRACES__OTLP_ENDPOINT", endpoint.as_str()),
        ("POMBAL_TRACES__SAMPLE_RATIO", "1"),
        ("POMBAL_LOG__FORMAT", "json"),
    ];
    let provider = Provider::launch_with(&testbed, 3, Transport::Tls, &variables).await;
    let mut journal = Journal::assign(&testbed, &provider, Publisher::start(&testbed).await).await;
    journal.add(&provider, 2, 100).await;

    let follower = &provider.members[(provider.leader().await + 1) % 3];
    follower.purge(&journal.key, &journal.stream, 0, &[journal.rows[0].0.target()]).await.unwrap().results();
    let spans_two = async || {
        holds!(collector.has_trace("request", "confirm_leadership") && collector.has_trace("request", "commit"))
    };
    eventually("a read and a purge are traced across two members", spans_two).await;

    // The owner's address is in the stream's id, which logs may name.
    let stranger = pombal_tests::signed::throwaway_key();
    follower.stored(&stranger, &journal.stream, 0, &[journal.rows[1].0.target()]).await.unwrap().results();
    assert!(provider.members.iter().all(|member| !member.log().contains(&stranger.address().to_string()[2..])));

    let account = &journal.key.address().to_string()[2..];
    let metrics = String::from_utf8(follower.admin("/metrics").await.unwrap().into()).unwrap();
    assert!(!metrics.contains(account) && !format!("{:?}", collector.0.lock().unwrap()).contains(account));
    for name in metrics.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()) {
        assert!(metrics.contains(&format!("# HELP {name} ")), "{name} is not in the catalog of metrics");
    }
    for line in follower.log().lines() {
        assert!(serde_json::from_str::<serde_json::Value>(line).is_ok_and(|it| it["message"].is_string()), "{line}");
    }

    let page = String::from_utf8(follower.admin("/").await.unwrap().into()).unwrap();
    for expected in [provider.address(), &journal.stream, "3 of 3 members answer", "Reachable", "leader", "<svg"] {
        assert!(page.contains(expected), "no {expected} in {page}");
    }
    assert!(!page.contains("<script") && !page.contains("://"), "{page}");
}
