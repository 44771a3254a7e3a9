//! Parses a caller's arguments.

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::error::{Error, Result};
use super::text::{abridged, explain_unknown};

/// Parses arguments, with an error that names the one at fault.
pub fn parse<T: DeserializeOwned>(arguments: Value) -> Result<T> {
    serde_path_to_error::deserialize(arguments).map_err(|error| {
        let cause = explain_unknown(&error.inner().to_string(), "argument");
        let cause = abridged(&cause, 400).replace("missing field", "missing argument");
        match error.path().to_string() {
            path if path == "." || cause.starts_with("unknown argument") => Error::invalid(cause),
            path => Error::invalid(format!("`{}`: {cause}", abridged(&path, 80))),
        }
    })
}
