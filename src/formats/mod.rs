//! Parses other tools' descriptions of a development machine: `compose.yaml` and `devcontainer.json`.
//!
//! An agent can edit these files, so they get no more than a caller could ask for. What would weaken a sandbox is
//! refused by name, and any other key that has no effect is named. Nothing here does I/O.

pub mod compose;
pub mod devcontainer;
mod source_file;
mod values;

pub use self::source_file::MAX_SIZE;
