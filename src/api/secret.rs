//! Secret text, which stays out of `Debug` output.

use std::collections::BTreeMap;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Text that no log or error can show by accident.
#[derive(Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Secret(String);

/// The values of the client's environment variables that credentials refer to, by name.
pub type Secrets = BTreeMap<String, Secret>;

impl Secret {
    pub fn new(text: impl Into<String>) -> Self {
        Self(text.into())
    }

    pub fn reveal(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Secret")
    }
}
