//! The shape of the messages that may pass between one release's host and another's guest.

use fumehood::wire::*;
use serde_reflection::{Tracer, TracerConfig};

/// A line for each struct, and for each variant with its number.
pub fn shape() -> String {
    let mut tracer = Tracer::new(TracerConfig::default());
    // The tracer finds structs by itself, and names any enum that is missing here.
    macro_rules! trace {
        ($($kind:ty),+) => { $(tracer.trace_simple_type::<$kind>().unwrap();)+ };
    }
    trace!(StdioMode, Input, Range, ImportMode, Request, Outbound, Expect, Put, WorkspaceEdit);
    trace!(Area, EntryKind, Piece, Child, Listing, Fetched, Change, Incident, FileKind, FailureKind, Reply);
    let lines = |(name, shape)| {
        let shape = serde_json::to_value(shape).unwrap();
        match shape["ENUM"].as_object() {
            Some(all) => all.iter().map(|(number, variant)| format!("{name} {number} {variant}\n")).collect(),
            None => format!("{name} {shape}\n"),
        }
    };
    tracer.registry().unwrap().into_iter().map(lines).collect()
}
