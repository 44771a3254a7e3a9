//! Requests, results and errors: the source of every schema.
//!
//! Arguments are checked as they are parsed, so a value of one of these types is valid wherever it goes.
//! The doc comments on them are what a model reads. Nothing here does I/O.

mod approvals;
pub mod audit;
mod caller;
mod changes;
mod code;
mod commands;
mod effects;
mod error;
mod files;
mod hosts;
mod images;
mod network;
mod numbers;
mod replay;
mod sandboxes;
pub mod schema;
mod settings;
mod stack;
mod storage;
mod streams;
mod text;
mod tokens;
mod values;

pub use approvals::*;
pub use caller::{Caller, Check, CheckStatus, Door, Project, expand_home};
pub use changes::*;
pub use code::*;
pub use commands::*;
pub use effects::*;
pub use error::{Code, Error, Result};
pub use files::*;
pub use hosts::*;
pub use images::*;
pub use network::*;
pub use numbers::*;
pub use replay::*;
pub use sandboxes::*;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
pub use settings::*;
pub use stack::*;
pub use storage::*;
pub use streams::*;
pub use text::{
    Lines, abridged, explain_unknown, is_printable, nearest, one_line, printable, quoted, remark, shell_word,
    size, unfinished,
};
pub use tokens::*;
pub use values::*;

/// Something that a caller can ask for.
pub trait Operation: Serialize + DeserializeOwned + JsonSchema + Into<Call> {
    const NAME: &'static str;
    type Output: Serialize + DeserializeOwned + JsonSchema;
}

/// What an operation does to the user's world. What happens inside a sandbox is no part of that world
/// until something is removed for good.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Impact {
    Reads,
    Adds,
    Alters,
    Removes,
}

/// An operation, for doors that list them.
pub struct Description {
    pub name: &'static str,
    pub title: &'static str,
    pub impact: Impact,
    pub input_schema: fn() -> Map<String, Value>,
    pub output_schema: fn() -> Map<String, Value>,
    pub parse: fn(Value) -> Result<Call>,
}

macro_rules! operations {
    ($($name:literal: $input:ident -> $output:ident, $title:literal, $impact:ident;)*) => {
        /// Any operation, with its arguments.
        #[derive(Debug, Serialize, Deserialize)]
        pub enum Call {
            $(#[serde(rename = $name)] $input($input),)*
        }

        $(
            impl Operation for $input {
                const NAME: &'static str = $name;
                type Output = $output;
            }

            impl From<$input> for Call {
                fn from(input: $input) -> Self {
                    Self::$input(input)
                }
            }
        )*

        pub const OPERATIONS: &[Description] = &[$(Description {
            name: $name,
            title: $title,
            impact: Impact::$impact,
            input_schema: schema::of_input::<$input>,
            output_schema: schema::of_output::<$output>,
            parse: |arguments| parse::<$input>(arguments).map(Call::from),
        },)*];
    };
}

operations! {
    "create": Create -> Created, "Create a sandbox", Adds;
    "exec": Exec -> CommandResult, "Run a command in a sandbox", Adds;
    "process": Process -> ProcessResult, "Follow a sandbox's command", Adds;
    "run_code": RunCode -> CodeResult, "Run code in a sandbox", Adds;
    "read_file": ReadFile -> FileContent, "Read a file in a sandbox", Reads;
    "write_file": WriteFile -> FileWritten, "Write a file in a sandbox", Adds;
    "edit_file": EditFile -> FileEdited, "Edit a file in a sandbox", Adds;
    "changes": Changes -> ChangeList, "Show a sandbox's changes", Reads;
    "apply": Apply -> Applied, "Apply a sandbox's changes to the project", Alters;
    "snapshot": Snapshot -> SnapshotTaken, "Snapshot a sandbox", Adds;
    "destroy": Destroy -> Destroyed, "Destroy a sandbox or a snapshot", Removes;
    "list": List -> Listing, "List sandboxes, snapshots and templates", Reads;
    "expose": Expose -> Exposed, "Get a URL for a sandbox's server", Adds;
    "request_access": RequestAccess -> Access, "Ask the user to allow a host", Adds;
}

/// Parses arguments, with an error that names the one at fault.
pub fn parse<T: DeserializeOwned>(arguments: Value) -> Result<T> {
    serde_path_to_error::deserialize(arguments).map_err(|error| {
        let cause = text::explain_unknown(&error.inner().to_string(), "argument");
        let cause = abridged(&cause, 400).replace("missing field", "missing argument");
        match error.path().to_string() {
            path if path == "." || cause.starts_with("unknown argument") => Error::invalid(cause),
            path => Error::invalid(format!("`{}`: {cause}", abridged(&path, 80))),
        }
    })
}
