//! `fumehood serve`: MCP over HTTP, for whoever has the token. It serves one project, as an agent's door.

mod guard;
mod listen;
mod sse;
mod streamable;
mod token;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use http::{Method, StatusCode};
use http_body_util::BodyExt;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

use self::guard::Guard;
use super::mcp::{MAX_MESSAGE, Server};
use crate::api::{Door, Error};

/// Streams that stay open. Fewer than the connections, so that there are always some to post on.
const MAX_STREAMS: usize = 128;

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
    /// Ask for approvals in the client's own dialog. Whoever has the token can then approve
    #[arg(long)]
    trust_dialogs: bool,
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
    let routes = routes(
        Server::new(Door::Http, folders)?.with_dialogs(options.trust_dialogs),
        Guard::new(&options, &token),
    );
    let listener = TcpListener::bind(address).await.map_err(|error| {
        Error::unavailable(format!("cannot listen on {address}: {error}. Choose another with --listen"))
    })?;
    let url = format!("{}://{}", if tls.is_some() { "https" } else { "http" }, listener.local_addr()?);
    tell(Listening { url, project: super::project_in(folders)?.folder, token_file })?;
    match listen::accept(listener, tls, routes).await {}
}

fn routes(server: Server, guard: Guard) -> Router {
    let guard = Arc::new(guard);
    streamable::routes(server.clone())
        .merge(sse::routes(server))
        .fallback(async || {
            refusal(
                StatusCode::NOT_FOUND,
                Error::not_found("there is nothing here. MCP is at /mcp, and its older transport at /sse"),
            )
        })
        .layer(axum::middleware::from_fn_with_state(Arc::new(Semaphore::new(MAX_STREAMS)), count_streams))
        .layer(axum::middleware::from_fn_with_state(guard.clone(), guard::admit))
        .route("/healthz", get(async || "ok\n"))
        .layer(axum::middleware::from_fn_with_state(guard, guard::screen))
}

async fn count_streams(State(room): State<Arc<Semaphore>>, request: Request, next: Next) -> Response {
    let listens = request.headers().get("mcp-method").is_some_and(|method| method == "subscriptions/listen");
    if request.method() != Method::GET && !listens {
        return next.run(request).await;
    }
    let Ok(slot) = room.try_acquire_owned() else {
        let error =
            Error::limit(format!("{MAX_STREAMS} event streams are open, which is the most. Close some"));
        return refusal(StatusCode::TOO_MANY_REQUESTS, error);
    };
    let hold = move |frame| {
        let _while_the_body_lasts = &slot;
        frame
    };
    next.run(request).await.map(|body| Body::new(body.map_frame(hold)))
}

fn refusal(status: StatusCode, error: Error) -> Response {
    (status, [("x-content-type-options", "nosniff")], format!("{error}\n")).into_response()
}
