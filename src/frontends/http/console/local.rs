//! `fumehood console`: a server for the user alone, whose link logs in once.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::extract::State;
use axum::response::Response;
use axum::routing::post;
use axum::{Extension, Router};
use http::{HeaderMap, HeaderName};
use tokio::time::Instant;

use crate::api::{self, Door, Error, Project, Result, Role};
use crate::daemon;
use crate::frontends::http::auth::Auth;
use crate::frontends::http::drain::Drain;
use crate::frontends::http::guard::{Guard, only};
use crate::frontends::http::listen::{Ends, Listener};
use crate::frontends::http::{Setup, Site, reply};
use crate::notify::browser;
use crate::peer::{self, Users};
use crate::util::lock;

/// It ends when no page has been open for this long.
const LINGER: Duration = Duration::from_secs(300);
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

/// The link's code, and the token that it is good for.
type Login = Arc<Mutex<Option<(blake3::Hash, String)>>>;

/// `tell` gets the link.
pub async fn open(
    options: Options,
    project: Project,
    tell: impl FnOnce(&str) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let (code, token, address) =
        (api::random_secret()?, api::random_secret()?, ([127, 0, 0, 1], options.port).into());
    let site = Site::new(Setup {
        guard: Guard::new(address, &[], &[], false),
        auth: Auth::new(&token, Role::Approver, project.clone()),
        door: Door::Console,
        per_second: u32::MAX,
        trusts_dialogs: false,
        traces: None,
    })?;
    site.client.check_health().await?;
    let listener = Listener::bind(address, None)
        .await
        .map_err(|error| Error { message: error.message.replace("--listen", "--port"), ..error })?;
    let login = Login::new(Some((blake3::hash(code.as_bytes()), token)).into());
    let routes = site
        .routes(super::pages()?.merge(Router::new().route("/console/login", post(log_in)).with_state(login)));
    // The query keeps the browser's cache out of it, and a fragment is in no request or log.
    let link = format!("{}/?{:.8}#login={code}", listener.url(), api::random_secret()?);
    tell(&link)?;
    let life = async {
        if !options.no_open {
            browser::open(&daemon::surroundings(Door::Console)?.1, &project, &link).await;
        }
        unwatched(&site.drain).await;
        Ok(())
    };
    crate::wire::beside(life, listener.accept(routes, MAX_CONNECTIONS, &site.drain)).await
}

async fn unwatched(drain: &Drain) {
    let mut seen = Instant::now();
    while seen.elapsed() < LINGER {
        tokio::time::sleep(LINGER / 60).await;
        if !drain.streams.is_empty() {
            seen = Instant::now();
        }
    }
}

async fn log_in(
    State(login): State<Login>,
    Extension(ends): Extension<Ends>,
    headers: HeaderMap,
) -> Result<Response> {
    // The link was on the browser's command line, which the machine's other users can read.
    let users = Users::with_sudo_user(std::env::var(peer::SUDO_VARIABLE).ok().as_deref());
    if users.identify(ends.client, ends.server).await == peer::Client::Other {
        return Err(Error::denied("this console is another user's. Run `fumehood console` yourself"));
    }
    let given =
        blake3::hash(only(&headers, &HeaderName::from_static("x-login")).unwrap_or_default().as_bytes());
    let spent =
        || Error::denied("this link has been used, or is another console's. Run `fumehood console` again");
    let (_, token) = lock(&login).take_if(|(code, _)| *code == given).ok_or_else(spent)?;
    reply::json(&serde_json::json!({"token": token}))
}
