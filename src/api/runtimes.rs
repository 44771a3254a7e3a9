//! The runtimes that a caller can choose, and the isolation that each gives.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::macros::display_as_serialized;

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum RuntimeChoice {
    #[default]
    Auto,
    Embedded,
    Docker,
    DockerRunc,
    Firecracker,
    Kubernetes,
}

// The variants are ordered from the weakest to the strongest.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Isolation {
    #[default]
    SharedKernel,
    UserKernel,
    Vm,
}

impl RuntimeChoice {
    /// Returns the weakest isolation that this choice can give.
    pub fn isolation(self) -> Isolation {
        match self {
            Self::Auto | Self::Embedded | Self::DockerRunc | Self::Kubernetes => Isolation::SharedKernel,
            Self::Docker => Isolation::UserKernel,
            Self::Firecracker => Isolation::Vm,
        }
    }
}

display_as_serialized!(RuntimeChoice, Isolation);
