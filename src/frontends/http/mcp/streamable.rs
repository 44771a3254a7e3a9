//! Streamable HTTP. Before 2026 a client has a session, and may leave without ending it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::Router;
use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use axum::routing::any;
use http::HeaderMap;
use rmcp::transport::streamable_http_server::session::local::LocalSessionManager;
use rmcp::transport::streamable_http_server::session::{SessionId, SessionManager};
use rmcp::transport::{StreamableHttpServerConfig, StreamableHttpService};

use crate::frontends::mcp::{MAX_MESSAGE, Server};
use crate::util::lock;

/// A session beyond this number evicts the least recently used session, whose client gets 404 and begins another.
const MAX_SESSIONS: usize = 512;
const SESSION_IDLE_TIMEOUT: Duration = Duration::from_secs(1800);

struct Streamable {
    service: StreamableHttpService<Server, LocalSessionManager>,
    sessions: Arc<LocalSessionManager>,
    last_used: Mutex<HashMap<SessionId, Instant>>,
}

pub fn routes(server: Server) -> Router {
    let mut sessions = LocalSessionManager::default();
    sessions.session_config.keep_alive = Some(SESSION_IDLE_TIMEOUT);
    let sessions = Arc::new(sessions);
    // The guard has checked the host already, for every route alike.
    let config = StreamableHttpServerConfig::default()
        .disable_allowed_hosts()
        .with_max_request_body_bytes(MAX_MESSAGE);
    let service = StreamableHttpService::new(move || Ok(server.clone()), sessions.clone(), config);
    let state = Streamable { service, sessions, last_used: Mutex::default() };
    Router::new().route("/mcp", any(handle)).with_state(Arc::new(state))
}

fn session_in(headers: &HeaderMap) -> Option<SessionId> {
    Some(headers.get("mcp-session-id")?.to_str().ok()?.into())
}

async fn handle(State(state): State<Arc<Streamable>>, request: Request) -> Response {
    let known = session_in(request.headers());
    if let Some(id) = &known {
        lock(&state.last_used).entry(id.clone()).and_modify(|used| *used = Instant::now());
    }
    let response = state.service.handle(request).await;
    if let Some(id) = session_in(response.headers()).filter(|_| known.is_none()) {
        state.register_and_evict(id).await;
    }
    response.into_response()
}

impl Streamable {
    async fn register_and_evict(&self, id: SessionId) {
        let least_recent = {
            let open = self.sessions.sessions.read().await;
            let mut last_used = lock(&self.last_used);
            last_used.retain(|id, _| open.contains_key(id));
            last_used.insert(id, Instant::now());
            let least_recent =
                last_used.iter().min_by_key(|(_, used)| **used).filter(|_| last_used.len() > MAX_SESSIONS);
            least_recent.map(|(id, _)| id.clone()).and_then(|id| last_used.remove_entry(&id))
        };
        if let Some((id, _)) = least_recent {
            // The session may have ended by itself meanwhile.
            let _ = self.sessions.close_session(&id).await;
        }
    }
}
