//! What passes between the host and a pod before the first request.
//!
//! A pod outlives its server, and so may meet a later one. So the relay's name and bytes must never change.

use serde::{Deserialize, Serialize};

/// The arguments that make the guest binary each of a pod's programs. This one is the sandbox's PID 1. Its first
/// connection brings a [`Setup`], and takes back a `Result<Findings, SetupError>`.
pub const AGENT_MODE: &str = "pod-agent";
/// The first process of the container beside it. The seconds that it waits for a host follow.
pub const DOOR_MODE: &str = "pod-door";
/// What an exec starts in that container. It writes [`OPEN`], and from then on its stdin and stdout are the wire.
pub const RELAY_MODE: &str = "pod-relay";
/// Before the others start, makes the folder of a volume that is to be the workspace.
pub const VOLUME_MODE: &str = "pod-volume";

pub const OPEN: u8 = b'>';
/// What the relay writes to its stderr once the kubelet has told the pod to stop.
pub const NOTICE: u8 = 0;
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
    /// Only the host is to write the workspace.
    pub is_workspace_sealed: bool,
}

/// What the agent found before anything of the image had run.
#[derive(Debug, Serialize, Deserialize)]
pub struct Findings {
    pub wall: Wall,
    pub kernel_age_seconds: u64,
}

/// What keeps commands from the pod's network.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Wall {
    /// They have user, mount and network namespaces of their own, with only loopback.
    Namespace,
    /// The pod has only loopback.
    NoInterface,
    /// Neither the API server nor the kubelet answered.
    Silence,
    /// Nothing: this one answered.
    Missing(String),
}
