//! The error that every operation returns, and its stable codes.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::macros::display_as_serialized;

pub type Result<T> = std::result::Result<T, Error>;

/// A failed call, as its caller sees it: a stable code, then the cause and the next step.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema, thiserror::Error)]
#[error("{code}: {message}")]
pub struct Error {
    pub code: Code,
    pub message: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    InvalidArgument,
    NotFound,
    Denied,
    ApprovalPending,
    Conflict,
    LimitExceeded,
    Unavailable,
    Internal,
}

display_as_serialized!(Code);

macro_rules! constructors {
    ($($name:ident => $code:ident),*) => {
        impl Error {
            $(pub fn $name(message: impl std::fmt::Display) -> Self {
                Self { code: Code::$code, message: message.to_string() }
            })*
        }
    };
}

constructors! {
    invalid => InvalidArgument,
    not_found => NotFound,
    denied => Denied,
    pending => ApprovalPending,
    conflict => Conflict,
    limit => LimitExceeded,
    unavailable => Unavailable,
    internal => Internal
}
