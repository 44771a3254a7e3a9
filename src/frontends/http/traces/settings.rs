//! OpenTelemetry's standard variables for exporting traces.

use std::collections::BTreeMap;
use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue};
use percent_encoding::percent_decode_str;
use url::Url;

use crate::api::{Error, Result};

const MAX_QUEUE: u64 = 1 << 20;

pub struct Settings {
    pub endpoint: Url,
    pub headers: HeaderMap,
    pub timeout: Duration,
    pub resource: BTreeMap<String, String>,
    pub sampler: Sampler,
    pub delay: Duration,
    pub queue_size: usize,
    pub batch_size: usize,
}

#[derive(Clone, Copy)]
pub struct Sampler {
    follows_parent: bool,
    ratio: f64,
}

impl Sampler {
    /// The choice goes by the trace's id, so that each service in a trace makes the same one.
    pub fn samples(self, trace_id: u128, is_parent_sampled: Option<bool>) -> bool {
        let position = (trace_id % (1 << 64)) as f64 / 2f64.powi(64);
        is_parent_sampled
            .filter(|_| self.follows_parent)
            .unwrap_or(self.ratio >= 1.0 || position < self.ratio)
    }
}

fn invalid(name: &str) -> Error {
    Error::invalid(format!("traces cannot be sent, since OTEL_{name} is not valid. Correct that variable"))
}

/// Reads `key=value,key=value`, whose values are percent-encoded.
fn pairs(list: &str) -> impl Iterator<Item = (String, String)> {
    let pairs = list.split(',').filter_map(|pair| pair.split_once('='));
    pairs.map(|(key, value)| (key.trim().into(), percent_decode_str(value.trim()).decode_utf8_lossy().into()))
}

impl Settings {
    /// Returns `None` unless a collector is named.
    pub fn read(variable: impl Fn(&str) -> Option<String>) -> Result<Option<Self>> {
        let get = |name: &str| variable(&format!("OTEL_{name}")).filter(|value| !value.is_empty());
        let of_traces = |name: &str| get(&format!("EXPORTER_OTLP_TRACES_{name}"));
        let of_all = |name: &str| get(&format!("EXPORTER_OTLP_{name}"));
        let number =
            |value: Option<String>, default: u64| value.and_then(|it| it.parse().ok()).unwrap_or(default);
        let count =
            |name, default| usize::try_from(number(get(name), default).clamp(1, MAX_QUEUE)).unwrap_or(1);

        let below_base = || Some(format!("{}/v1/traces", of_all("ENDPOINT")?.trim_end_matches('/')));
        let Some(endpoint) = of_traces("ENDPOINT").or_else(below_base) else { return Ok(None) };
        let headers = of_traces("HEADERS").or_else(|| of_all("HEADERS")).unwrap_or_default();
        let header = |(name, value)| HeaderName::try_from(name).ok().zip(HeaderValue::try_from(value).ok());

        let mut resource = BTreeMap::new();
        resource.insert("service.name".into(), "fumehood".into());
        resource.insert("service.version".into(), env!("CARGO_PKG_VERSION").into());
        resource.extend(pairs(&get("RESOURCE_ATTRIBUTES").unwrap_or_default()));
        resource.extend(get("SERVICE_NAME").map(|name| ("service.name".into(), name)));

        let sampler = get("TRACES_SAMPLER").unwrap_or("parentbased_always_on".into());
        let ratio = match sampler.trim_start_matches("parentbased_") {
            "always_off" => 0.0,
            "traceidratio" => get("TRACES_SAMPLER_ARG").and_then(|ratio| ratio.parse().ok()).unwrap_or(1.0),
            _ => 1.0,
        };
        Ok(Some(Self {
            endpoint: endpoint.parse().map_err(|_| invalid("EXPORTER_OTLP_ENDPOINT"))?,
            headers: pairs(&headers)
                .map(header)
                .collect::<Option<_>>()
                .ok_or_else(|| invalid("EXPORTER_OTLP_HEADERS"))?,
            timeout: Duration::from_millis(number(
                of_traces("TIMEOUT").or_else(|| of_all("TIMEOUT")),
                10_000,
            )),
            resource,
            sampler: Sampler { follows_parent: sampler.starts_with("parentbased_"), ratio },
            delay: Duration::from_millis(number(get("BSP_SCHEDULE_DELAY"), 5000).max(1)),
            queue_size: count("BSP_MAX_QUEUE_SIZE", 2048),
            batch_size: count("BSP_MAX_EXPORT_BATCH_SIZE", 512),
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(variables: &[(&str, &str)]) -> Result<Option<Settings>> {
        Settings::read(|wanted| Some(variables.iter().find(|(name, _)| *name == wanted)?.1.into()))
    }

    #[test]
    fn the_standard_variables_apply() {
        let endpoint = ("OTEL_EXPORTER_OTLP_ENDPOINT", "https://example.com/otlp/");
        let settings = read(&[
            endpoint,
            ("OTEL_EXPORTER_OTLP_HEADERS", "authorization=Basic%20abc, x-team = a"),
            ("OTEL_RESOURCE_ATTRIBUTES", "zone=one"),
            ("OTEL_SERVICE_NAME", "agents"),
            ("OTEL_TRACES_SAMPLER", "parentbased_traceidratio"),
            ("OTEL_TRACES_SAMPLER_ARG", "0.5"),
        ]);
        let Settings { endpoint: url, headers, resource, sampler, .. } = settings.unwrap().unwrap();
        assert_eq!(url.as_str(), "https://example.com/otlp/v1/traces");
        assert_eq!([&headers["authorization"], &headers["x-team"]], ["Basic abc", "a"]);
        assert_eq!([&resource["service.name"], &resource["zone"]], ["agents", "one"]);
        let traces = [(1, None), (u128::MAX, None), (1, Some(false)), (u128::MAX, Some(true))];
        assert_eq!(traces.map(|(id, parent)| sampler.samples(id, parent)), [true, false, false, true]);
        assert!(read(&[]).unwrap().is_none());
        assert!(read(&[endpoint, ("OTEL_EXPORTER_OTLP_HEADERS", "a b=c")]).is_err());
    }
}
