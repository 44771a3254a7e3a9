//! MCP over HTTP. Each user has a server of their own, and so sessions of their own.

mod sse;
mod streamable;

use axum::Router;

use crate::frontends::mcp::Server;

/// The paths that [`transports`] serves.
pub const PATHS: [&str; 3] = ["/mcp", "/sse", sse::MESSAGES];

/// Returns the routes of both transports for one user's server.
pub fn transports(server: Server) -> Router {
    streamable::routes(server.clone()).merge(sse::routes(server))
}
