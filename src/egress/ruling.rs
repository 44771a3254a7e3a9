//! What the proxy would do with a request, for `fumehood policy check`. Nothing is sent, and no name looked up.

use std::net::Ipv4Addr;

use http::HeaderMap;
use url::{Position, Url};

use super::exchange::Target;
use super::outward::Form;
use super::{credentials, route, stream};
use crate::api::audit::Decision;
use crate::api::{Caller, Destination, Error, Host, Question, Result, Ruling, WEB_PORTS};
use crate::policy::Policy;
use crate::policy::network::{Attempt, Pass, Reach, Registry, Request, Use};

pub fn rule(policy: &Policy, reach: &Reach, caller: &Caller, question: &Question) -> Result<Ruling> {
    let (target, kind) = read(question)?;
    let (to, is_uninspected) = (&target.to, target.is_tls && policy.network.is_uninspected(&target.to));
    let attempt = Attempt::new(to, if is_uninspected { Use::Uninspected } else { kind });
    let pin = policy.network.pin(&to.host);
    let address = pin.or(to.host.is_in("localhost").then(|| Ipv4Addr::LOCALHOST.into()));
    let guarded = address.map(|address| policy.judge(reach, &Attempt::new(to, Use::Address(address))));
    let Pass { by, caution } = match policy
        .judge_whole(reach, &attempt)
        .and_then(|pass| guarded.transpose().map(|_| pass))
    {
        Ok(pass) => pass,
        Err(refusal) => {
            let learnt = |known: &Registry| Registry { at: to.clone(), is_pinned: false, ..known.clone() };
            let wider = Reach { registries: reach.registries.iter().map(learnt).collect(), ..reach.clone() };
            let notes = (address.is_none() && policy.judge(&wider, &attempt).is_ok())
                .then(|| "a preset would allow it, if its registry says that its files are there".into());
            return Ok(Ruling {
                allowed: false,
                action: Decision::Deny,
                reason: refusal.message,
                notes: Vec::from_iter(notes),
            });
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
    let mut doubt = caution.map(|caution| caution.rule);
    if matches!(attempt.kind, Use::Tcp) && stream::outward_scheme(to.port, &[]).is_some() {
        doubt.get_or_insert("it could carry a push".into());
    }
    if let Use::Http(request) = &attempt.kind {
        let is_safe = credentials::is_safe_way(policy, reach, &target);
        if matches!(Form::of(request, &HeaderMap::new()), Form::Push | Form::Cargo | Form::Oci { .. }) {
            doubt.get_or_insert("it is a push or an upload".into());
        }
        for credential in credentials::of_host(policy, &[], to) {
            let is_added = is_safe && credential.covers(reach.phase, request);
            notes.push(format!("{} {} added", credential.name(), if is_added { "is" } else { "is not" }));
            if is_added && request.is_write() && !credential.names_methods() {
                doubt.get_or_insert("it is a write with a credential that names no `methods`".into());
            }
        }
    }
    let (action, reason) = match doubt {
        Some(doubt) => {
            (Decision::Ask, format!("{attempt} needs approval, unless a grant covers it: {doubt}"))
        }
        None => (Decision::Allow, format!("{attempt} is allowed by {by}")),
    };
    Ok(Ruling { allowed: action == Decision::Allow, action, reason, notes })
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
        is_query: url.path().ends_with("/git-upload-pack"),
    };
    Ok((Target { to, is_tls: matches!(url.scheme(), "https" | "wss") }, Use::Http(request)))
}
