//! A span for each request, sent to an OpenTelemetry collector by OTLP over HTTP. The standard variables turn it on.

mod otlp;
mod settings;
mod span;

use std::time::{Duration, SystemTime};

use futures_util::future::{BoxFuture, FutureExt, Shared};
use http::{HeaderMap, StatusCode, header};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use self::settings::Settings;
use self::span::Span;
use crate::api::{Error, Result};
use crate::egress::roots;
use crate::util;

const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Traces {
    sampler: settings::Sampler,
    queue: mpsc::Sender<Span>,
    stopping: CancellationToken,
    exporter: Shared<BoxFuture<'static, ()>>,
}

/// What a `traceparent` header says.
#[derive(Debug, Clone, Copy, PartialEq)]
struct Parent {
    trace_id: u128,
    id: u64,
    is_sampled: bool,
}

impl Parent {
    fn parse(header: &str) -> Option<Self> {
        let mut fields = header.trim().split('-');
        let mut hex = |digits: usize| {
            let field = fields.next().filter(|field| field.len() == digits && !field.starts_with('+'))?;
            u128::from_str_radix(field, 16).ok()
        };
        let [version, trace_id, id, flags] = [hex(2)?, hex(32)?, hex(16)?, hex(2)?];
        let parent = Self { trace_id, id: id.try_into().ok()?, is_sampled: flags & 1 == 1 };
        (version != 0xff && trace_id != 0 && id != 0).then_some(parent)
    }
}

impl Traces {
    /// Returns `None` unless a collector is named.
    pub fn start() -> Result<Option<Self>> {
        let Some(settings) = Settings::read(|name| std::env::var(name).ok())? else { return Ok(None) };
        let client = reqwest::Client::builder()
            .tls_backend_preconfigured(roots::client(rustls_native_certs::load_native_certs().certs)?)
            .default_headers(settings.headers.clone())
            .timeout(settings.timeout);
        let client = client.build().map_err(Error::internal)?;
        let (queue, spans) = mpsc::channel(settings.queue_size);
        let sampler = settings.sampler;
        let stopping = CancellationToken::new();
        let exporter = util::spawn(export(client, settings, spans, stopping.clone()));
        Ok(Some(Self { sampler, queue, stopping, exporter: exporter.map(drop).boxed().shared() }))
    }

    /// The span continues the caller's trace, if the request names one.
    pub fn begin(&self, headers: &HeaderMap, method: &str, route: &str, path: &str) -> Span {
        let header = |name: &str| headers.get(name)?.to_str().ok();
        let parent = header("traceparent").and_then(Parent::parse);
        let random = || getrandom::u64().unwrap_or_default().max(1);
        let trace_id =
            parent.map_or_else(|| u128::from(random()) << 64 | u128::from(random()), |it| it.trace_id);
        let attributes = [("http.request.method", method), ("http.route", route), ("url.path", path)];
        let start = SystemTime::now();
        Span {
            trace_id,
            id: random(),
            parent: parent.map(|parent| parent.id),
            trace_state: parent.and(header("tracestate")).unwrap_or_default().into(),
            is_sampled: self.sampler.samples(trace_id, parent.map(|parent| parent.is_sampled)),
            name: format!("{method} {route}"),
            attributes: attributes.map(|(key, value)| (key, value.into())).into(),
            start,
            end: start,
            status: StatusCode::OK,
        }
    }

    /// Returns the trace's id. The span is dropped if the queue is full.
    pub fn end(&self, mut span: Span, status: StatusCode, user: Option<&str>) -> String {
        let trace_id = format!("{:032x}", span.trace_id);
        span.attributes.extend(user.map(|user| ("enduser.id", user.into())));
        if span.is_sampled && self.queue.try_send(Span { end: SystemTime::now(), status, ..span }).is_err() {
            tracing::debug!("a span was dropped, since the collector is behind");
        }
        trace_id
    }

    /// Sends the spans that still wait.
    pub async fn stop(&self) {
        self.stopping.cancel();
        if tokio::time::timeout(SHUTDOWN_TIMEOUT, self.exporter.clone()).await.is_err() {
            tracing::warn!("the last spans were not sent");
        }
    }
}

/// Sends a batch when it is full, and after each delay.
async fn export(
    client: reqwest::Client,
    settings: Settings,
    mut spans: mpsc::Receiver<Span>,
    stopping: CancellationToken,
) {
    while !(stopping.is_cancelled() && spans.is_empty()) {
        let mut batch = Vec::new();
        let fill = async {
            while batch.len() < settings.batch_size
                && let Some(span) = spans.recv().await
            {
                batch.push(span);
            }
        };
        tokio::select! {
            biased;
            () = fill => {}
            () = tokio::time::sleep(settings.delay) => {}
            () = stopping.cancelled() => {}
        }
        if batch.is_empty() && spans.is_closed() {
            return;
        } else if batch.is_empty() {
            continue;
        }
        let request =
            client.post(settings.endpoint.clone()).header(header::CONTENT_TYPE, "application/x-protobuf");
        let sent = request.body(otlp::encode(&settings.resource, &batch)).send().await;
        if let Err(error) = sent.and_then(reqwest::Response::error_for_status) {
            tracing::warn!(error = %error.without_url(), "spans were not sent to the collector");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_valid_traceparent_is_continued() {
        let valid = "00-0000000000000000000000000000000a-000000000000000b-01";
        assert_eq!(Parent::parse(valid), Some(Parent { trace_id: 10, id: 11, is_sampled: true }));
        for (old, new) in [("00-0", "ff-0"), ("a", "0"), ("b", "0"), ("b", "x"), ("-01", ""), ("0a", "a")] {
            assert_eq!(Parent::parse(&valid.replacen(old, new, 1)), None, "{old} {new}");
        }
    }
}
