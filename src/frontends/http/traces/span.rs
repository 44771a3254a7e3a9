//! The record of one request in a trace.

use std::time::SystemTime;

use http::StatusCode;

pub struct Span {
    pub(super) trace_id: u128,
    pub(super) id: u64,
    pub(super) parent: Option<u64>,
    pub(super) trace_state: String,
    pub(super) is_sampled: bool,
    pub(super) name: String,
    pub(super) attributes: Vec<(&'static str, String)>,
    pub(super) start: SystemTime,
    pub(super) end: SystemTime,
    pub(super) status: StatusCode,
}
