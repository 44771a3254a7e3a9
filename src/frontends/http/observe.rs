//! Records each request in the log, in the metrics and as a span. None of them holds a token, a query or a body.

use std::io::{self, Write};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use axum::extract::{MatchedPath, Request, State};
use axum::middleware::Next;
use axum::response::Response;
use http::Method;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Registry, Unit};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use super::traces::Traces;
use crate::api::{self, Code, Error, Result};

/// The most lines that may wait for stderr. A reader that stalls loses the rest, and holds up no request.
const BACKLOG: usize = 4096;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
    Off,
}

/// A response extension that names the user.
#[derive(Clone)]
pub struct User(pub String);

type Labels = Vec<(&'static str, String)>;

pub struct Observer {
    registry: Registry,
    requests: Family<Labels, Counter>,
    durations: Family<Labels, Histogram>,
    pub traces: Option<Traces>,
}

impl Observer {
    pub fn new(traces: Option<Traces>) -> Self {
        let mut registry = Registry::with_prefix("fumehood_http");
        let requests = Family::default();
        let durations =
            Family::<_, _>::new_with_constructor(|| Histogram::new(exponential_buckets(0.001, 3.0, 11)));
        registry.register("requests", "Requests that were answered", requests.clone());
        registry.register_with_unit(
            "request_duration",
            "Until the answer began",
            Unit::Seconds,
            durations.clone(),
        );
        Self { registry, requests, durations, traces }
    }

    /// Appends the server's metrics to the daemon's, which are in `text`.
    pub fn metrics(&self, mut text: String) -> Result<String> {
        prometheus_client::encoding::text::encode(&mut text, &self.registry).map_err(Error::internal)?;
        Ok(text)
    }
}

pub async fn observe(State(observer): State<Arc<Observer>>, request: Request, next: Next) -> Response {
    let began = Instant::now();
    let Observer { requests, durations, traces, .. } = &*observer;
    let route = request.extensions().get::<MatchedPath>().map_or("other", MatchedPath::as_str).to_owned();
    let is_known_method =
        [Method::GET, Method::POST, Method::PUT, Method::DELETE, Method::HEAD].contains(request.method());
    let method = if is_known_method { request.method().as_str() } else { "other" }.to_owned();
    let path =
        api::one_line(&api::abridged(&crate::policy::secret_text::redacted(request.uri().path()), 200));
    let is_probe = route == "/healthz";
    let span = traces
        .as_ref()
        .filter(|_| !is_probe)
        .map(|traces| traces.begin(request.headers(), &method, &route, &path));

    let response = next.run(request).await;
    let status = response.status();
    let took = began.elapsed();
    let user = response.extensions().get::<User>().map(|user| user.0.as_str());
    let trace_id = traces.as_ref().zip(span).map(|(traces, span)| traces.end(span, status, user));
    if !(is_probe && status.is_success()) {
        let code = response.extensions().get::<Code>().map(Code::to_string);
        let ms = took.as_micros() as f64 / 1e3;
        tracing::info!(method, path, status = status.as_u16(), ms, user, code, trace_id, "request");
    }
    let mut labels = vec![("method", method), ("route", route)];
    durations.get_or_create(&labels).observe(took.as_secs_f64());
    labels.push(("status", status.as_str().into()));
    requests.get_or_create(&labels).inc();
    response
}

/// Queues log lines for the thread that writes stderr. An empty line asks that thread to confirm that all earlier lines
/// are written.
#[derive(Clone)]
struct QueueWriter(mpsc::SyncSender<Vec<u8>>);

impl Write for QueueWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        // The line is dropped if the backlog is full.
        let _ = self.0.try_send(line.into());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The server's log. Dropping it waits a moment for the last lines.
pub struct Log {
    writer: QueueWriter,
    confirmations: mpsc::Receiver<()>,
}

impl Log {
    pub fn start(format: LogFormat) -> Self {
        let (lines, waiting) = mpsc::sync_channel::<Vec<u8>>(BACKLOG);
        let (flushed, confirmations) = mpsc::channel();
        std::thread::spawn(move || {
            for line in waiting {
                // The log has nowhere to report its own failures.
                if line.is_empty() {
                    let _ = flushed.send(());
                } else {
                    let _ = io::stderr().write_all(&line);
                }
            }
        });
        let writer = QueueWriter(lines.clone());
        let targets = Targets::new().with_target("fumehood", LevelFilter::INFO);
        let log = tracing_subscriber::fmt().with_writer(move || writer.clone()).with_target(false);
        match format {
            LogFormat::Text => log.finish().with(targets).init(),
            LogFormat::Json => log
                .json()
                .flatten_event(true)
                .with_current_span(false)
                .with_span_list(false)
                .finish()
                .with(targets)
                .init(),
            LogFormat::Off => {}
        }
        Self { writer: QueueWriter(lines), confirmations }
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        if self.writer.write(&[]).is_ok() {
            // A stalled stderr must not hold up the exit.
            let _ = self.confirmations.recv_timeout(Duration::from_secs(1));
        }
    }
}
