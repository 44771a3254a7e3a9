//! What the proxy would do with a request, for `fumehood policy check`. Nothing is sent, and no name looked up.

use std::net::Ipv4Addr;

use url::{Position, Url};

use super::exchange::Target;
use super::{credentials, route};
use crate::api::{Caller, Destination, Error, Host, Question, Result, Ruling, WEB_PORTS};
use crate::policy::network::{Attempt, Reach, Registry, Request, Use};
use crate::policy::{EGRESS, Facts, Policy};

pub fn rule(policy: &Policy, reach: &Reach, caller: &Caller, question: &Question) -> Result<Ruling> {
    let (target, kind) = read(question)?;
    let (to, is_uninspected) = (&target.to, target.is_tls && policy.network.is_uninspected(&target.to));
    let attempt = Attempt::new(to, if is_uninspected { Use::Uninspected } else { kind });
    let pin = policy.network.pin(&to.host);
    let address = pin.or(to.host.is_in("localhost").then(|| Ipv4Addr::LOCALHOST.into()));
    let guarded = address
        .map_or(Ok(String::new()), |address| policy.judge(reach, &Attempt::new(to, Use::Address(address))));
    let verdict = policy
        .rules
        .check(EGRESS, Facts::default(), &policy.source)
        .and_then(|()| policy.judge(reach, &attempt));
    let by = match verdict.and_then(|by| guarded.map(|_| by)) {
        Ok(by) => by,
        Err(refusal) => {
            let learnt = |known: &Registry| Registry { at: to.clone(), is_pinned: false, ..known.clone() };
            let wider = Reach { registries: reach.registries.iter().map(learnt).collect(), ..reach.clone() };
            let notes = (address.is_none() && policy.judge(&wider, &attempt).is_ok())
                .then(|| "a preset would allow it, if its registry says that its files are there".into());
            return Ok(Ruling { allowed: false, reason: refusal.message, notes: Vec::from_iter(notes) });
        }
    };

    let is_registry = reach.registries.iter().any(|registry| registry.is_pinned && registry.at == *to);
    let mut notes = Vec::from_iter(match pin {
        Some(address) => Some(format!("network.resolve pins it to {address}")),
        None => (matches!(to.host, Host::Name(_)) && !is_registry)
            .then(|| "its address must be a public one".into()),
    });
    if route::proxy_for(
        &route::proxies(policy, caller)?,
        policy,
        to,
        !target.is_tls && matches!(attempt.kind, Use::Http(_)),
    )
    .is_some()
    {
        notes.push("it goes through the upstream proxy".into());
    }
    if let Use::Http(request) = &attempt.kind {
        let is_safe = credentials::is_safe_way(policy, reach, &target);
        notes.extend(credentials::of_host(policy, &[], to).into_iter().map(|credential| {
            let verb = if is_safe && credential.covers(reach.phase, request) { "is" } else { "is not" };
            format!("{} {verb} added", credential.name())
        }));
    }
    Ok(Ruling { allowed: true, reason: format!("{attempt} is allowed by {by}"), notes })
}

/// A bare host is taken as HTTPS. With a port of its own, or with another scheme, it is plain TCP.
fn read(Question { target, method, .. }: &Question) -> Result<(Target, Use)> {
    let malformed = || {
        Error::invalid(format!("{:?} is not a URL, or a host and a port", crate::api::abridged(target, 200)))
    };
    let url = Url::parse(&if target.contains("://") { target.clone() } else { format!("https://{target}") })
        .map_err(|_| malformed())?;
    let host = url.host_str().and_then(|host| host.parse().ok()).ok_or_else(malformed)?;
    let to = Destination {
        host,
        port: url.port_or_known_default().or((url.scheme() == "ssh").then_some(22)).ok_or_else(malformed)?,
    };
    let is_bare = !target.contains('/') && !WEB_PORTS.contains(&to.port);
    if is_bare || !["http", "https", "ws", "wss"].contains(&url.scheme()) {
        return Ok((Target { to, is_tls: false }, Use::Tcp));
    }
    let request = Request {
        methods: vec![method.to_ascii_uppercase()],
        target: url[Position::BeforePath..Position::AfterQuery].into(),
        sends: url.scheme().starts_with("ws"),
    };
    Ok((Target { to, is_tls: matches!(url.scheme(), "https" | "wss") }, Use::Http(request)))
}
