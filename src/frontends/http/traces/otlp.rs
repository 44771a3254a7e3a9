//! Spans as an `ExportTraceServiceRequest` in protobuf. The numbers are those of OTLP's `trace.proto`.

use std::collections::BTreeMap;
use std::time::{SystemTime, UNIX_EPOCH};

use super::span::Span;

const KIND_SERVER: u64 = 2;
const STATUS_ERROR: u64 = 2;

#[derive(Default)]
struct Message(Vec<u8>);

impl Message {
    fn varint(mut self, mut value: u64) -> Self {
        while value >= 0x80 {
            self.0.push(value.to_le_bytes()[0] | 0x80);
            value >>= 7;
        }
        self.0.push(value.to_le_bytes()[0]);
        self
    }

    fn number(self, field: u64, value: u64) -> Self {
        self.varint(field << 3).varint(value)
    }

    fn bytes(self, field: u64, value: &[u8]) -> Self {
        let mut message = self.varint(field << 3 | 2).varint(value.len() as u64);
        message.0.extend(value);
        message
    }

    fn time(self, field: u64, time: SystemTime) -> Self {
        let nanoseconds = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos();
        let mut message = self.varint(field << 3 | 1);
        message.0.extend(&nanoseconds.to_le_bytes()[..8]);
        message
    }

    fn attribute(self, field: u64, key: &str, value: &Self) -> Self {
        self.bytes(field, &Self::default().bytes(1, key.as_bytes()).bytes(2, &value.0).0)
    }

    fn text_attribute(self, field: u64, key: &str, text: &str) -> Self {
        self.attribute(field, key, &Self::default().bytes(1, text.as_bytes()))
    }
}

pub fn encode(resource: &BTreeMap<String, String>, spans: &[Span]) -> Vec<u8> {
    let new = Message::default;
    let resource = resource.iter().fold(new(), |message, (key, text)| message.text_attribute(1, key, text));
    let scope = new().bytes(1, &new().bytes(1, b"fumehood").0);
    let scope_spans = spans.iter().fold(scope, |message, span| message.bytes(2, &encode_span(span).0));
    new().bytes(1, &new().bytes(1, &resource.0).bytes(2, &scope_spans.0).0).0
}

fn encode_span(span: &Span) -> Message {
    let new = Message::default;
    let status = if span.status.is_server_error() { new().number(3, STATUS_ERROR) } else { new() };
    let message = new()
        .bytes(1, &span.trace_id.to_be_bytes())
        .bytes(2, &span.id.to_be_bytes())
        .bytes(3, span.trace_state.as_bytes())
        .bytes(4, &span.parent.map(|id| id.to_be_bytes().to_vec()).unwrap_or_default())
        .bytes(5, span.name.as_bytes())
        .number(6, KIND_SERVER)
        .time(7, span.start)
        .time(8, span.end)
        .attribute(9, "http.response.status_code", &new().number(3, span.status.as_u16().into()))
        .bytes(15, &status.0);
    span.attributes.iter().fold(message, |message, (key, text)| message.text_attribute(9, key, text))
}
