//! OpenTelemetry spans, by OTLP over HTTP. The standard variables turn them on, and set all else.

use std::collections::HashMap;
use std::time::Duration;

use http::{HeaderMap, StatusCode};
use opentelemetry::KeyValue;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{Span as _, SpanKind, Status, Tracer, TracerProvider};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{self, SdkTracer, SdkTracerProvider};

use crate::api::{Error, Result};

const ENDPOINTS: [&str; 2] = ["OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"];

pub struct Traces {
    provider: SdkTracerProvider,
    tracer: SdkTracer,
}

pub struct Span(trace::Span);

impl Traces {
    /// `None` unless a collector is named.
    pub fn start() -> Result<Option<Self>> {
        let is_set = |name| std::env::var_os(name).is_some_and(|value| !value.is_empty());
        if !ENDPOINTS.into_iter().any(is_set) {
            return Ok(None);
        }
        let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        let exporter = opentelemetry_otlp::SpanExporter::builder().with_http().build();
        let exporter = exporter.map_err(|error| {
            Error::invalid(format!("traces cannot be sent: {error}. Check the OTEL_ variables"))
        })?;
        let mut resource =
            Resource::builder().with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION")));
        if !is_set("OTEL_SERVICE_NAME") {
            resource = resource.with_service_name("fumehood");
        }
        let provider = SdkTracerProvider::builder()
            .with_batch_exporter(exporter)
            .with_resource(resource.build())
            .build();
        Ok(Some(Self { tracer: provider.tracer("fumehood"), provider }))
    }

    /// It continues the caller's trace, if the request names one.
    pub fn begin(&self, headers: &HeaderMap, method: &str, route: &str, path: &str) -> Span {
        let header = |name: &str| Some((name.to_owned(), headers.get(name)?.to_str().ok()?.to_owned()));
        let parent = TraceContextPropagator::new().extract(&HashMap::<_, _>::from_iter(
            ["traceparent", "tracestate"].into_iter().filter_map(header),
        ));
        let about = [("http.request.method", method), ("http.route", route), ("url.path", path)];
        let span = self.tracer.span_builder(format!("{method} {route}")).with_kind(SpanKind::Server);
        Span(
            span.with_attributes(about.map(|(key, value)| KeyValue::new(key, value.to_owned())))
                .start_with_context(&self.tracer, &parent),
        )
    }

    /// Sends the spans that still wait.
    pub fn stop(&self) {
        let _ = self.provider.shutdown_with_timeout(Duration::from_secs(2));
    }
}

impl Span {
    /// Returns the trace's id.
    pub fn end(mut self, status: StatusCode, user: Option<&str>) -> String {
        self.0.set_attribute(KeyValue::new("http.response.status_code", i64::from(status.as_u16())));
        self.0.set_attributes(user.map(|user| KeyValue::new("enduser.id", user.to_owned())));
        if status.is_server_error() {
            self.0.set_status(Status::error(""));
        }
        self.0.span_context().trace_id().to_string()
    }
}
