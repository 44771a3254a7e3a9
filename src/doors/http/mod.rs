//! `fumehood serve`: MCP over HTTP, for whoever has the token. It serves one project, as an agent's door.

mod guard;
mod listen;
mod sse;
mod token;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use axum::routing::{any, get};
use http::StatusCode;
use rmcp::transport::streamable_http_server::session::local::LocalSessionManager;
use rmcp::transport::{StreamableHttpServerConfig, StreamableHttpService};
use tokio::net::TcpListener;

use self::guard::Guard;
use super::mcp::{MAX_MESSAGE, Server};
use crate::api::{Door, Error};

/// Of clients from before 2026, which may leave without a word.
const MAX_SESSIONS: usize = 512;
const SESSION_IDLE: Duration = Duration::from_secs(1800);

#[derive(clap::Args)]
pub struct Options {
    /// The address and port. With port 0 a free one is taken
    #[arg(long, value_name = "ADDRESS:PORT", default_value = "127.0.0.1:7411", value_parser = listen::address)]
    listen: SocketAddr,
    /// Speak TLS, with this certificate chain in PEM
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's key, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Speak plain HTTP beyond loopback, since a proxy in front ends TLS
    #[arg(long, conflicts_with = "tls_cert")]
    behind_tls_proxy: bool,
    /// A name that clients reach this server by, besides its address; may be repeated
    #[arg(long, value_name = "NAME", value_parser = guard::host_name)]
    allow_host: Vec<String>,
    /// An Origin header to accept, besides the server's own; may be repeated
    #[arg(long, value_name = "ORIGIN")]
    allow_origin: Vec<String>,
}

/// What the user needs to connect a client.
#[derive(serde::Serialize)]
pub struct Listening {
    pub url: String,
    pub project: PathBuf,
    /// `None` if the token is the variable's.
    pub token_file: Option<PathBuf>,
}

/// Serves until the process ends.
pub async fn serve(
    options: Options,
    folders: &[PathBuf],
    tell: impl FnOnce(Listening) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let (address, is_local) = (options.listen, options.listen.ip().is_loopback());
    let tls = options.tls_cert.as_deref().zip(options.tls_key.as_deref()).map(listen::tls).transpose()?;
    if !is_local && tls.is_none() && !options.behind_tls_proxy {
        let remedy = "Give --tls-cert and --tls-key, or --behind-tls-proxy if a proxy ends TLS";
        return Err(Error::invalid(format!(
            "{address} is beyond loopback, where plain HTTP would show the token. {remedy}"
        ))
        .into());
    } else if address.ip().is_unspecified() && options.allow_host.is_empty() {
        return Err(Error::invalid(
            "on every address, the name that clients use is unknown. Give it with --allow-host",
        )
        .into());
    }
    let (token, token_file) = token::find(!is_local || options.behind_tls_proxy)?;
    let routes = routes(Server::new(Door::Http, folders)?, Guard::new(&options, &token));
    let listener = TcpListener::bind(address).await.map_err(|error| {
        Error::unavailable(format!("cannot listen on {address}: {error}. Choose another with --listen"))
    })?;
    let url = format!("{}://{}", if tls.is_some() { "https" } else { "http" }, listener.local_addr()?);
    tell(Listening { url, project: super::project_in(folders)?.folder, token_file })?;
    match listen::accept(listener, tls, routes).await {}
}

fn routes(server: Server, guard: Guard) -> Router {
    let mut sessions = LocalSessionManager::default();
    sessions.session_config.keep_alive = Some(SESSION_IDLE);
    let (sessions, handler, guard) = (Arc::new(sessions), server.clone(), Arc::new(guard));
    // The guard has checked the host already, for every route alike.
    let config = StreamableHttpServerConfig::default()
        .disable_allowed_hosts()
        .with_max_request_body_bytes(MAX_MESSAGE);
    let service = StreamableHttpService::new(move || Ok(handler.clone()), sessions.clone(), config);
    Router::new()
        .route("/mcp", any(streamable).with_state((service, sessions)))
        .merge(sse::routes(server))
        .fallback(async || {
            refusal(
                StatusCode::NOT_FOUND,
                Error::not_found("there is nothing here. MCP is at /mcp, and its older transport at /sse"),
            )
        })
        .layer(axum::middleware::from_fn_with_state(guard.clone(), guard::admit))
        .route("/healthz", get(async || "ok\n"))
        .layer(axum::middleware::from_fn_with_state(guard, guard::screen))
}

type Streamable = (StreamableHttpService<Server, LocalSessionManager>, Arc<LocalSessionManager>);

async fn streamable(State((service, sessions)): State<Streamable>, request: Request) -> Response {
    let may_begin_session =
        ["mcp-session-id", "mcp-method"].iter().all(|name| !request.headers().contains_key(*name))
            || request.headers().get("mcp-method").is_some_and(|method| method == "initialize");
    if may_begin_session && sessions.sessions.read().await.len() >= MAX_SESSIONS {
        return too_many_sessions(MAX_SESSIONS);
    }
    service.handle(request).await.into_response()
}

fn too_many_sessions(most: usize) -> Response {
    refusal(
        StatusCode::TOO_MANY_REQUESTS,
        Error::limit(format!("{most} sessions are open, which is the most. Close some")),
    )
}

fn refusal(status: StatusCode, error: Error) -> Response {
    (status, [("x-content-type-options", "nosniff")], format!("{error}\n")).into_response()
}
