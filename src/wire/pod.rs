//! What passes between the host and a pod before the first request.
//!
//! A pod outlives its server, and so may meet a later one. So the relay's name and bytes must never change.

use serde::{Deserialize, Serialize};

/// The argument that makes the guest binary the PID 1 of a pod's sandbox. Its first connection brings a [`Setup`], and
/// takes back a `Result<IsolationReport, SetupError>`.
pub const GUEST_MODE: &str = "pod-agent";
/// The argument that makes the guest binary the pod gateway, which is the first process of the pod's other container.
/// The next argument is the number of seconds that the gateway waits for a host.
pub const GATEWAY_MODE: &str = "pod-door";
/// The argument that makes the guest binary the relay, which an exec starts in the gateway's container. The relay
/// writes [`RELAY_READY`], and from then on its stdin and stdout are the wire.
pub const RELAY_MODE: &str = "pod-relay";
/// The argument that makes the guest binary create the workspace's folder on a volume, before the other containers
/// start.
pub const VOLUME_MODE: &str = "pod-volume";

/// The byte that the relay writes to its stdout once it is connected to the guest.
pub const RELAY_READY: u8 = b'>';
/// The byte that the relay writes to its stderr once the kubelet has told the pod to stop.
pub const TERMINATION_NOTICE: u8 = 0;
/// Where [`VOLUME_MODE`] has the volume, and the folder that it makes there.
pub const VOLUME: (&str, &str) = ("/.fumehood/volume", "workspace");
/// The variable that has the node's address.
pub const NODE_VARIABLE: &str = "FUMEHOOD_NODE";
/// The user and the group of every process in a pod, and of every file in its image.
pub const USER: u32 = 65532;

#[derive(Debug, Serialize, Deserialize)]
pub struct Setup {
    pub boot: super::Boot,
    pub env: Vec<(String, String)>,
    /// Whether only the host may write the workspace.
    pub is_workspace_sealed: bool,
}

/// What the guest found out about its isolation, before anything of the image had run.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename = "Findings")]
pub struct IsolationReport {
    #[serde(rename = "wall")]
    pub isolation: NetworkIsolation,
    pub kernel_age_seconds: u64,
}

/// What keeps commands from the pod's network.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename = "Wall")]
pub enum NetworkIsolation {
    /// Commands have user, mount and network namespaces of their own, with only loopback.
    Namespace,
    /// The pod has only loopback.
    NoInterface,
    /// Neither the API server nor the kubelet answered.
    #[serde(rename = "Silence")]
    Unreachable,
    /// Nothing isolates the commands. The text names what they could reach.
    Missing(String),
}
