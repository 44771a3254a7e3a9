//! The proxy's interface to the sandboxes that run a sandbox's own services.

use crate::api::Result;
use crate::wire::Channel;

/// Reaches a sandbox's sidecars. Traffic to a sidecar does not go outside, so no policy applies to it.
#[async_trait::async_trait]
pub trait SidecarNetwork: Send + Sync {
    /// Returns the sidecars' names, or `None` if the sandbox can reach nothing else and so needs no proxy.
    fn unproxied(&self) -> Option<Vec<String>>;

    /// Returns the ports of the sandbox's `localhost` that lead to sidecars.
    fn published(&self) -> Vec<u16>;

    /// Returns a sidecar's ports, or `None` if no sidecar has this name.
    async fn ports(&self, name: &str) -> Option<Vec<u16>>;

    /// Connects to a sidecar. Returns `None` if the address is not a sidecar's.
    async fn dial(&self, host: &str, port: u16) -> Option<Result<Channel>>;
}
