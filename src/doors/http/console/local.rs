//! `fumehood console`: a server for the user alone, whose link logs in once.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::extract::State;
use axum::response::Response;
use axum::routing::post;
use axum::{Extension, Router};
use http::{HeaderMap, HeaderName};
use tokio::time::Instant;

use crate::announce::browser;
use crate::api::{self, Door, Error, Project, Result, Role};
use crate::daemon;
use crate::doors::http::auth::Auth;
use crate::doors::http::drain::Drain;
use crate::doors::http::guard::{Guard, only};
use crate::doors::http::listen::{Ends, Listener};
use crate::doors::http::{Setup, Site, reply};
use crate::threads::lock;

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
    let tables =
        ["tcp", "tcp6"].map(|name| std::fs::read_to_string(format!("/proc/net/{name}")).unwrap_or_default());
    let own = rustix::process::geteuid().as_raw();
    if owner(&tables.concat(), ends).is_some_and(|user| ![own, 0].contains(&user)) {
        return Err(Error::denied("this console is another user's. Run `fumehood console` yourself"));
    }
    let given =
        blake3::hash(only(&headers, &HeaderName::from_static("x-login")).unwrap_or_default().as_bytes());
    let spent =
        || Error::denied("this link has been used, or is another console's. Run `fumehood console` again");
    let (_, token) = lock(&login).take_if(|(code, _)| *code == given).ok_or_else(spent)?;
    reply::json(&serde_json::json!({"token": token}))
}

/// The user whose socket is the client's end, by Linux's tables. Only it has these two ports on loopback, this way round.
fn owner(tables: &str, Ends { client, server }: Ends) -> Option<u32> {
    let is_at = |field: &str, end: SocketAddr| {
        let SocketAddr::V4(end) = end else { return false };
        field.ends_with(&format!("{:08X}:{:04X}", u32::from_ne_bytes(end.ip().octets()), end.port()))
    };
    tables.lines().find_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [_, near, far, _, _, _, _, user, ..] if is_at(near, client) && is_at(far, server) => {
            user.parse().ok()
        }
        _ => None,
    })
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn the_clients_end_is_told_from_the_servers() {
        let ends = Ends { client: ([127, 0, 0, 1], 0xabcd).into(), server: ([127, 0, 0, 1], 0x1000).into() };
        let tables = "0: 0100007F:1000 0100007F:ABCD 01 0:0 00:0 0 1000 0 1\n\
            1: 0000000000000000FFFF00000100007F:ABCD 0000000000000000FFFF00000100007F:1000 01 0:0 00:0 0 1001 0 2";
        assert_eq!((owner(tables, ends), owner("", ends)), (Some(1001), None));
    }
}
