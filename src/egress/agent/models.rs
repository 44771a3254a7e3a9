//! Checks, before an agent's sandbox starts, that the agent will reach a model.

use std::net::SocketAddr;
use std::time::Duration;

use tokio::net::TcpStream;

use crate::api::{AgentAccess, Caller, Destination, Error, ModelRoute, PolicyCheck, Result};
use crate::egress::dialer::{self, ProxyMode};
use crate::egress::dry_run::dry_run;
use crate::policy::Policy;
use crate::policy::network::NetworkAccess;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// Fails if the policy refuses all of the agent's models, or if a base URL that the user has set does not answer.
pub async fn check_models(policy: &Policy, caller: &Caller, agent: &AgentAccess) -> Result<()> {
    let mut refusal = None;
    let mut has_model = false;
    for model in &agent.models {
        match refusal_of(policy, caller, model)? {
            Some(cause) => refusal = Some(cause),
            None => has_model = check_answers(policy, caller, model).await.map(|()| true)?,
        }
    }
    match refusal.filter(|_| !has_model) {
        Some(cause) => Err(Error::denied(format!("{} cannot reach its model: {cause}", agent.name))),
        None => Ok(()),
    }
}

fn refusal_of(policy: &Policy, caller: &Caller, model: &ModelRoute) -> Result<Option<String>> {
    if model.has_key && !policy.network.uses_credentials {
        return Ok(Some(format!(
            "{} lets no key be sent. Change that",
            policy.source_of("network.use_credentials")
        )));
    }
    let question =
        PolicyCheck { target: model.url.clone(), method: model.method.clone(), during_setup: false };
    let verdict = dry_run(policy, &NetworkAccess::default(), caller, &question)?;
    Ok((!verdict.allowed).then_some(verdict.reason))
}

/// Opens a connection to the user's own endpoint, and sends nothing. Behind an upstream proxy that would tell nothing.
async fn check_answers(policy: &Policy, caller: &Caller, model: &ModelRoute) -> Result<()> {
    let Some((set_by, url)) = model.set_by.as_ref().zip(url::Url::parse(&model.url).ok()) else {
        return Ok(());
    };
    let Some(to) = Destination::of_url(&url) else { return Ok(()) };
    let mode = if url.scheme() == "https" { ProxyMode::Tunnel } else { ProxyMode::Forward };
    if dialer::proxy_for(&dialer::proxies(policy, caller)?, policy, &to, mode).is_some() {
        return Ok(());
    }
    let at = policy
        .network
        .pin(&to.host)
        .map_or(to.to_string(), |address| SocketAddr::new(address, to.port).to_string());
    let connected = tokio::time::timeout(CONNECT_TIMEOUT, TcpStream::connect(at)).await;
    connected.unwrap_or_else(|elapsed| Err(elapsed.into())).map(drop).map_err(|error| {
        Error::unavailable(format!(
            "the model's base URL does not answer at {to}: {error}. Start that server, or correct {set_by}"
        ))
    })
}
