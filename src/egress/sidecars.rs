//! The proxy's interface to the sandboxes that run a sandbox's own services.

use crate::api::Result;
use crate::wire::{Channel, NetworkConfig};

/// What the guest calls the Docker Engine API, which is no host's name, and its port on the sandbox's loopback.
pub const DOCKER_API: (&str, u16) = ("/docker", 2375);

pub type DockerConnections = Box<dyn Fn(Channel) + Send + Sync>;

/// Reaches a sandbox's sidecars. Traffic to a sidecar does not go outside, so no policy applies to it.
#[async_trait::async_trait]
pub trait SidecarNetwork: Send + Sync {
    /// Returns the sidecars' names, or `None` if the sandbox can reach nothing else and so needs no proxy.
    fn unproxied(&self) -> Option<Vec<String>>;

    /// Returns the ports of the sandbox's `localhost` that lead to sidecars.
    fn published(&self) -> Vec<u16>;

    /// Returns a sidecar's ports, or `None` if no sidecar has this name.
    async fn ports(&self, name: &str) -> Option<Vec<u16>>;

    /// Returns what takes the connections to the sandbox's Docker Engine API, if it has one.
    fn docker_api(&self) -> Option<&DockerConnections>;

    /// Connects to a sidecar. Returns `None` if the address is not a sidecar's.
    async fn dial(&self, host: &str, port: u16) -> Option<Result<Channel>>;
}

pub(super) fn add_docker_api(config: &mut NetworkConfig) {
    let (name, port) = DOCKER_API;
    config.loopback.push((name.into(), port));
    config.env.push(("DOCKER_HOST".into(), format!("tcp://127.0.0.1:{port}")));
    // Ryuk removes what a test has left, for which it needs an engine's socket. Here the sandbox's end does that.
    config.env.push(("TESTCONTAINERS_RYUK_DISABLED".into(), "true".into()));
    // So that `docker build` gets the answer that names the remedy.
    config.env.push(("DOCKER_BUILDKIT".into(), "0".into()));
}
