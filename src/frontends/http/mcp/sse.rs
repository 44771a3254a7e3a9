//! MCP's older transport: answers come on one stream of events, and messages are posted to the URL that it names.
//!
//! A session is its stream. When that closes, its calls are cancelled.

use std::collections::HashMap;
use std::convert::Infallible;
use std::io;
use std::sync::{Arc, Mutex};

use axum::Router;
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, Query, State};
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use futures_util::{StreamExt, stream};
use http::{StatusCode, header};
use rmcp::model::{ClientJsonRpcMessage, ServerJsonRpcMessage};
use rmcp::transport::Transport;
use rmcp::{RoleServer, ServiceExt};
use tokio::sync::mpsc;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::api::Error;
use crate::frontends::http::reply::error_response;
use crate::frontends::mcp::{Server, parse_message};
use crate::util::{self, lock};

pub const MESSAGES: &str = "/messages";

struct Sessions {
    server: Server,
    inboxes: Mutex<HashMap<String, mpsc::Sender<ClientJsonRpcMessage>>>,
}

/// A session, which is dropped with its event stream.
struct Session {
    id: String,
    sessions: Arc<Sessions>,
    outbox: mpsc::Receiver<ServerJsonRpcMessage>,
    _calls: DropGuard,
}

impl Drop for Session {
    fn drop(&mut self) {
        lock(&self.sessions.inboxes).remove(&self.id);
    }
}

pub fn routes(server: Server) -> Router {
    let sessions = Arc::new(Sessions { server, inboxes: Mutex::default() });
    // The `admit` middleware has limited the body's size already.
    Router::new()
        .route("/sse", get(open))
        .route(MESSAGES, post(post_message))
        .layer(DefaultBodyLimit::disable())
        .with_state(sessions)
}

async fn open(State(sessions): State<Arc<Sessions>>) -> Response {
    let id = rmcp::transport::common::server_side_http::session_id().to_string();
    let (inbox, incoming) = mpsc::channel(4);
    let (outgoing, outbox) = mpsc::channel(16);
    let calls = CancellationToken::new();
    lock(&sessions.inboxes).insert(id.clone(), inbox);
    let serving = sessions.server.clone().serve_with_ct(Channels { incoming, outgoing }, calls.clone());
    util::spawn(async move { serving.await.ok()?.waiting().await.ok() });

    let endpoint = Event::default().event("endpoint").data(format!("{MESSAGES}?session_id={id}"));
    let messages =
        stream::unfold(Session { id, sessions, outbox, _calls: calls.drop_guard() }, async |mut session| {
            let message = serde_json::to_string(&session.outbox.recv().await?).ok()?;
            Some((Event::default().event("message").data(message), session))
        });
    Sse::new(stream::iter([endpoint]).chain(messages).map(Ok::<_, Infallible>))
        .keep_alive(KeepAlive::default())
        .into_response()
}

async fn post_message(
    State(sessions): State<Arc<Sessions>>,
    Query(query): Query<HashMap<String, String>>,
    body: Bytes,
) -> Response {
    let unknown = || {
        error_response(StatusCode::NOT_FOUND, Error::not_found("there is no such session. Open /sse again"))
    };
    let Some(inbox) = query.get("session_id").and_then(|id| lock(&sessions.inboxes).get(id).cloned()) else {
        return unknown();
    };
    match parse_message(body.into()) {
        Some(Ok(message)) => {
            inbox.send(message).await.map_or_else(|_| unknown(), |()| StatusCode::ACCEPTED.into_response())
        }
        Some(Err(error)) => (
            StatusCode::BAD_REQUEST,
            [(header::CONTENT_TYPE, "application/json")],
            serde_json::json!(error).to_string(),
        )
            .into_response(),
        None => error_response(StatusCode::BAD_REQUEST, Error::invalid("the body is not an MCP message")),
    }
}

struct Channels {
    incoming: mpsc::Receiver<ClientJsonRpcMessage>,
    outgoing: mpsc::Sender<ServerJsonRpcMessage>,
}

impl Transport<RoleServer> for Channels {
    type Error = io::Error;

    fn send(
        &mut self,
        message: ServerJsonRpcMessage,
    ) -> impl Future<Output = io::Result<()>> + Send + 'static {
        let outgoing = self.outgoing.clone();
        async move { outgoing.send(message).await.map_err(|_| io::ErrorKind::BrokenPipe.into()) }
    }

    async fn receive(&mut self) -> Option<ClientJsonRpcMessage> {
        self.incoming.recv().await
    }

    async fn close(&mut self) -> io::Result<()> {
        Ok(())
    }
}
