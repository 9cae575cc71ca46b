//! Carries a trace from one member to another. Without a collector the spans are disabled, and this does nothing.

use std::collections::HashMap;

use opentelemetry::global::get_text_map_propagator;
use tonic::Request;
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

const HEADER: &str = "traceparent";

/// A request that continues the current span.
pub fn carrying<T>(message: T) -> Request<T> {
    let mut request = Request::new(message);
    let span = Span::current();
    let mut headers = HashMap::new();
    if !span.is_disabled() {
        get_text_map_propagator(|propagator| propagator.inject_context(&span.context(), &mut headers));
    }
    if let Some(value) = headers.get(HEADER).and_then(|text: &String| text.parse().ok()) {
        request.metadata_mut().insert(HEADER, value);
    }
    request
}

/// Makes `span` a child of the caller's.
pub fn continuing<T>(request: &Request<T>, span: Span) -> Span {
    if let Some(text) = request.metadata().get(HEADER).and_then(|value| value.to_str().ok()) {
        let headers = HashMap::from([(HEADER.to_owned(), text.to_owned())]);
        let _ = span.set_parent(get_text_map_propagator(|propagator| propagator.extract(&headers)));
    }
    span
}

/// Work that serves many requests at once can be in only one trace: that of the first which is recorded.
pub fn first_recorded<'a>(mut spans: impl Iterator<Item = &'a Span>) -> Span {
    use opentelemetry::trace::TraceContextExt;
    let is_recorded = |span: &&Span| !span.is_disabled() && span.context().span().span_context().is_sampled();
    spans.find(is_recorded).cloned().unwrap_or_else(Span::none)
}
