//! `fumehood console`: a server for the user alone, whose link logs in once.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::extract::State;
use axum::response::Response;
use axum::routing::post;
use axum::{Extension, Router};
use http::{HeaderMap, HeaderName};
use tokio::time::Instant;

use super::assets::pages;
use crate::api::{self, Error, Frontend, Project, Result, Role};
use crate::daemon;
use crate::frontends::http::auth::Auth;
use crate::frontends::http::drain::Drain;
use crate::frontends::http::guard::{Guard, Scheme, single_header};
use crate::frontends::http::listen::{ConnectionAddresses, Listener};
use crate::frontends::http::server::{ServerSettings, ServerState};
use crate::frontends::http::{reply, router};
use crate::notify::browser;
use crate::peer::{self, Users};
use crate::util::lock;

/// The console exits when no page has been open for this long.
const IDLE_TIMEOUT: Duration = Duration::from_secs(300);
const MAX_CONNECTIONS: usize = 256;

#[derive(clap::Args)]
pub struct Options {
    /// Only print the link
    #[arg(long)]
    no_open: bool,
    /// The port on 127.0.0.1, as for `ssh -L` [default: a free one]
    #[arg(long, default_value_t = 0, hide_default_value = true)]
    port: u16,
}

/// The hash of the link's code, and the token that the code is exchanged for, once.
type Login = Arc<Mutex<Option<(blake3::Hash, String)>>>;

/// Serves the console until it is idle. Calls `announce` with the login link.
pub async fn open(
    options: Options,
    project: Project,
    announce: impl FnOnce(&str) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let code = api::random_secret()?;
    let token = api::random_secret()?;
    let address = ([127, 0, 0, 1], options.port).into();
    let server = ServerState::new(ServerSettings {
        guard: Guard::new(address, &[], &[], Scheme::Http),
        auth: Auth::new(&token, Role::Approver, project.clone()),
        frontend: Frontend::Console,
        per_second: u32::MAX,
        trusts_dialogs: false,
        traces: None,
    })?;
    server.client.check_health().await?;
    let listener = Listener::bind(address, None)
        .await
        .map_err(|error| Error { message: error.message.replace("--listen", "--port"), ..error })?;
    let login = Login::new(Some((blake3::hash(code.as_bytes()), token)).into());
    let routes = router::routes(
        &server,
        pages()?.merge(Router::new().route("/console/login", post(log_in)).with_state(login)),
    );
    // The random query defeats the browser's cache. The code is in the fragment, which reaches no request or log.
    let link = format!("{}/?{:.8}#login={code}", listener.url(), api::random_secret()?);
    announce(&link)?;
    let until_idle = async {
        if !options.no_open {
            browser::open(&daemon::state_and_caller(Frontend::Console)?.1, &project, &link).await;
        }
        wait_until_idle(&server.drain).await;
        Ok(())
    };
    crate::wire::with_background(until_idle, listener.accept(routes, MAX_CONNECTIONS, &server.drain)).await
}

async fn wait_until_idle(drain: &Drain) {
    let mut seen = Instant::now();
    while seen.elapsed() < IDLE_TIMEOUT {
        tokio::time::sleep(IDLE_TIMEOUT / 60).await;
        if !drain.streams.is_empty() {
            seen = Instant::now();
        }
    }
}

async fn log_in(
    State(login): State<Login>,
    Extension(addresses): Extension<ConnectionAddresses>,
    headers: HeaderMap,
) -> Result<Response> {
    // The link was on the browser's command line, which the machine's other users can read.
    let users = Users::with_sudo_user(std::env::var(peer::SUDO_VARIABLE).ok().as_deref());
    if users.identify(addresses.client, addresses.server).await == peer::Client::Other {
        return Err(Error::denied("this console is another user's. Run `fumehood console` yourself"));
    }
    let given = blake3::hash(
        single_header(&headers, &HeaderName::from_static("x-login")).unwrap_or_default().as_bytes(),
    );
    let used =
        || Error::denied("this link has been used, or is another console's. Run `fumehood console` again");
    let (_, token) = lock(&login).take_if(|(code, _)| *code == given).ok_or_else(used)?;
    reply::json(&serde_json::json!({"token": token}))
}
