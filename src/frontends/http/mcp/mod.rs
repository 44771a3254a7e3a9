//! MCP over HTTP. Each user has a server of their own, and so sessions of their own.

mod sse;
mod streamable;

use std::sync::Arc;

use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use axum::routing::any;
use axum::{Extension, Router};
use tower_service::Service;

use super::tenants::Tenant;
use crate::api::Error;
use crate::frontends::mcp::Server;

pub fn routes() -> Router {
    ["/mcp", "/sse", sse::MESSAGES]
        .into_iter()
        .fold(Router::new(), |routes, path| routes.route(path, any(hand_over)))
}

pub fn transports(server: Server) -> Router {
    streamable::routes(server.clone()).merge(sse::routes(server))
}

async fn hand_over(Extension(tenant): Extension<Arc<Tenant>>, request: Request) -> Response {
    match tenant.mcp.clone() {
        Some(mut own) => own.call(request).await.into_response(),
        None => Error::denied("MCP is for a token that runs agents, and this one has another role")
            .into_response(),
    }
}
