//! The doors that speak HTTP: MCP, the REST API and the console, behind one guard.
//!
//! A request is observed, screened for its Host and Origin, and admitted by its token, in that order.

mod admit;
mod auth;
mod body;
pub mod console;
mod drain;
mod guard;
mod listen;
mod mcp;
mod observe;
mod reply;
pub mod rest;
mod serve;
mod tenants;
mod traces;

use std::sync::Arc;

use axum::extract::State;
use axum::middleware::from_fn_with_state;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Router};
use http::{HeaderMap, StatusCode, Uri, header};

use self::auth::Auth;
use self::drain::Drain;
use self::guard::Guard;
use self::observe::Observer;
pub use self::serve::{Listening, Options, serve};
use self::tenants::{Pace, Tenant, Tenants, Terms};
use self::traces::Traces;
use crate::api::{Door, Error, Result, Role};
use crate::daemon::{self, Client, Patience};

const METADATA: &str = "/.well-known/oauth-protected-resource";
/// Requests a second with no valid token, from everyone together. Any more get 429 in place of 401.
const STRANGERS: u32 = 20;

struct Setup {
    guard: Guard,
    auth: Auth,
    door: Door,
    per_second: u32,
    trusts_dialogs: bool,
    traces: Option<Traces>,
}

struct Site {
    guard: Guard,
    auth: Auth,
    tenants: Tenants,
    strangers: Pace,
    observer: Observer,
    drain: Drain,
    /// For the check of its health.
    client: Client,
}

impl Site {
    fn new(Setup { guard, auth, door, per_second, trusts_dialogs, traces }: Setup) -> Result<Arc<Self>> {
        daemon::raise_limits();
        let drain = Drain::default();
        Ok(Arc::new(Self {
            tenants: Tenants::new(Terms { door, per_second, trusts_dialogs, calls: drain.calls.clone() }),
            strangers: Pace::new(STRANGERS),
            observer: Observer::new(traces),
            client: Client::new(Door::Rest, Patience::NeverAsks)?,
            guard,
            auth,
            drain,
        }))
    }

    /// `pages` need no token.
    fn routes(self: &Arc<Self>, pages: Router) -> Router {
        let nothing = async || {
            Error::not_found("there is nothing here. MCP is at /mcp, and /v1/openapi.json lists the REST API")
        };
        let other_method = async || {
            reply::refusal(
                StatusCode::METHOD_NOT_ALLOWED,
                Error::invalid("this route takes another method. See the Allow header"),
            )
        };
        rest::routes()
            .merge(mcp::routes())
            .route("/metrics", get(metrics).with_state(self.clone()))
            .method_not_allowed_fallback(other_method)
            .fallback(nothing)
            .layer(from_fn_with_state(self.clone(), admit::admit))
            .route("/v1/openapi.json", get(async || reply::json(&rest::openapi())))
            .route(METADATA, get(metadata).with_state(self.clone()))
            .route(&format!("{METADATA}/mcp"), get(metadata).with_state(self.clone()))
            .merge(pages)
            .layer(from_fn_with_state(self.clone(), guard::screen))
            // A probe knows the server by any address.
            .route("/healthz", get(health).with_state(self.clone()))
            .layer(from_fn_with_state(self.clone(), observe::observe))
    }
}

async fn health(State(site): State<Arc<Site>>) -> Response {
    let checked = match site.drain.has_begun() {
        true => Err("draining\n"),
        false => site.client.check_health().await.map_err(|error| {
            tracing::error!(%error, "the daemon is out of reach");
            "the daemon is out of reach\n"
        }),
    };
    checked.map(|()| "ok\n").map_err(|cause| (StatusCode::SERVICE_UNAVAILABLE, cause)).into_response()
}

async fn metrics(
    State(site): State<Arc<Site>>,
    Extension(tenant): Extension<Arc<Tenant>>,
) -> Result<Response> {
    if tenant.identity.role == Role::Agent && !tenant.identity.is_own {
        return Err(Error::denied("the metrics cover all users. Use a token with the role `monitor`"));
    }
    let text = site.observer.metrics(tenant.client.metrics(tenant.project()).await?)?;
    Ok(([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text)
        .into_response())
}

async fn metadata(State(site): State<Arc<Site>>, uri: Uri, headers: HeaderMap) -> Result<Response> {
    let oidc =
        site.auth.oidc.as_ref().ok_or_else(|| {
            Error::not_found("this server has no OIDC issuer. Use a bearer token of its own")
        })?;
    reply::json(&oidc.metadata(&(site.guard.origin(&headers) + uri.path().trim_start_matches(METADATA))))
}
