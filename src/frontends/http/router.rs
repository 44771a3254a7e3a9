//! The server's routes, and the order of the middleware around them.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::middleware::from_fn_with_state;
use axum::response::{IntoResponse, Response};
use axum::routing::{any, get};
use axum::{Extension, Router};
use http::{HeaderMap, StatusCode, Uri, header};
use tower_service::Service;

use super::server::{METADATA_PATH, ServerState};
use super::tenants::Tenant;
use super::{admit, guard, mcp, observe, reply, rest};
use crate::api::{Error, Metrics, Result, Role};

/// Returns all the server's routes. Those in `pages` need no token.
pub fn routes(server: &Arc<ServerState>, pages: Router) -> Router {
    let nothing = async || {
        Error::not_found("there is nothing here. MCP is at /mcp, and /v1/openapi.json lists the REST API")
    };
    let other_method = async || {
        reply::error_response(
            StatusCode::METHOD_NOT_ALLOWED,
            Error::invalid("this route takes another method. See the Allow header"),
        )
    };
    let mcp_routes =
        mcp::PATHS.into_iter().fold(Router::new(), |routes, path| routes.route(path, any(forward_to_tenant)));
    rest::routes()
        .merge(mcp_routes)
        .route("/metrics", get(metrics).with_state(server.clone()))
        .method_not_allowed_fallback(other_method)
        .fallback(nothing)
        .layer(from_fn_with_state(server.clone(), admit::admit))
        .route("/v1/openapi.json", get(async || reply::json(&rest::openapi())))
        .route(METADATA_PATH, get(metadata).with_state(server.clone()))
        .route(&format!("{METADATA_PATH}/mcp"), get(metadata).with_state(server.clone()))
        .merge(pages)
        .layer(from_fn_with_state(server.guard.clone(), guard::check_request))
        // A health probe may reach the server by any address, so its Host is not checked.
        .route("/healthz", get(health).with_state(server.clone()))
        .layer(from_fn_with_state(server.observer.clone(), observe::observe))
}

async fn health(State(server): State<Arc<ServerState>>) -> Response {
    let checked = if server.drain.has_begun() {
        Err("draining\n")
    } else {
        server.client.check_health().await.map_err(|error| {
            tracing::error!(%error, "the daemon is out of reach");
            "the daemon is out of reach\n"
        })
    };
    checked.map(|()| "ok\n").map_err(|cause| (StatusCode::SERVICE_UNAVAILABLE, cause)).into_response()
}

async fn metrics(
    State(server): State<Arc<ServerState>>,
    Extension(tenant): Extension<Arc<Tenant>>,
) -> Result<Response> {
    if tenant.identity.role == Role::Agent && !tenant.identity.has_server_token {
        return Err(Error::denied("the metrics cover all users. Use a token with the role `monitor`"));
    }
    let text = server.observer.metrics(tenant.client.call(tenant.project(), Metrics, drop).await?)?;
    Ok(([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text)
        .into_response())
}

async fn metadata(State(server): State<Arc<ServerState>>, uri: Uri, headers: HeaderMap) -> Result<Response> {
    let oidc =
        server.auth.oidc.as_ref().ok_or_else(|| {
            Error::not_found("this server has no OIDC issuer. Use a bearer token of its own")
        })?;
    reply::json(
        &oidc.metadata(&(server.guard.origin(&headers) + uri.path().trim_start_matches(METADATA_PATH))),
    )
}

/// Passes an MCP request to its user's own MCP server.
async fn forward_to_tenant(Extension(tenant): Extension<Arc<Tenant>>, request: Request) -> Response {
    match tenant.mcp.clone() {
        Some(mut own) => own.call(request).await.into_response(),
        None => Error::denied("MCP is for a token that runs agents, and this one has another role")
            .into_response(),
    }
}
