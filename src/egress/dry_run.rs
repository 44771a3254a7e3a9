//! Says what the proxy would do with a request, for `fumehood policy check`. Nothing is sent, and no name is looked
//! up.

use std::net::Ipv4Addr;

use http::HeaderMap;
use url::{Position, Url};

use super::dialer::{self, ProxyMode};
use super::inspect::RequestKind;
use super::target::Target;
use super::{credentials, stream};
use crate::api::audit::Decision;
use crate::api::{Caller, Destination, Error, Host, PolicyCheck, PolicyCheckResult, Result, WEB_PORTS};
use crate::policy::Policy;
use crate::policy::network::{Attempt, EgressAllowed, NetworkAccess, Registry, Request, TrafficKind};

pub fn dry_run(
    policy: &Policy,
    reach: &NetworkAccess,
    caller: &Caller,
    question: &PolicyCheck,
) -> Result<PolicyCheckResult> {
    let (target, kind) = parse_question(question)?;
    let to = &target.to;
    let is_uninspected = target.is_tls && policy.network.is_uninspected(&target.to);
    let attempt = Attempt::new(to, if is_uninspected { TrafficKind::Uninspected } else { kind });
    let pin = policy.network.pin(&to.host);
    let address = pin.or(to.host.is_in("localhost").then(|| Ipv4Addr::LOCALHOST.into()));
    let address_verdict =
        address.map(|address| policy.check_egress(reach, &Attempt::new(to, TrafficKind::Address(address))));
    let EgressAllowed { by, ask_rule: caution } = match policy
        .check_egress_with_general_rules(reach, &attempt)
        .and_then(|pass| address_verdict.transpose().map(|_| pass))
    {
        Ok(pass) => pass,
        Err(refusal) => {
            let learnt = |known: &Registry| Registry { at: to.clone(), is_pinned: false, ..known.clone() };
            let wider =
                NetworkAccess { registries: reach.registries.iter().map(learnt).collect(), ..reach.clone() };
            let notes = (address.is_none() && policy.check_egress(&wider, &attempt).is_ok())
                .then(|| "a preset would allow it, if its registry says that its files are there".into());
            return Ok(PolicyCheckResult {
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
    let is_plain_http = !target.is_tls && matches!(attempt.kind, TrafficKind::Http(_));
    let mode = if is_plain_http { ProxyMode::Forward } else { ProxyMode::Tunnel };
    if dialer::proxy_for(&dialer::proxies(policy, caller)?, policy, to, mode).is_some() {
        notes.push("it goes through the upstream proxy".into());
    }
    let mut approval_reason = caution.map(|caution| caution.rule);
    if matches!(attempt.kind, TrafficKind::Tcp) && stream::push_scheme(to.port, &[]).is_some() {
        approval_reason.get_or_insert("it could carry a push".into());
    }
    if let TrafficKind::Http(request) = &attempt.kind {
        let is_safe = credentials::is_secure_path(policy, reach, &target);
        if matches!(
            RequestKind::of(request, &HeaderMap::new()),
            RequestKind::Push | RequestKind::Cargo | RequestKind::Oci { .. }
        ) {
            approval_reason.get_or_insert("it is a push or an upload".into());
        }
        for credential in credentials::of_host(policy, &[], to) {
            let is_added = is_safe && credential.covers(reach.phase, request);
            notes.push(format!("{} {} added", credential.name(), if is_added { "is" } else { "is not" }));
            if is_added && request.is_write() && !credential.names_methods() {
                approval_reason
                    .get_or_insert("it is a write with a credential that names no `methods`".into());
            }
        }
    }
    let (action, reason) = match approval_reason {
        Some(approval_reason) => {
            (Decision::Ask, format!("{attempt} needs approval, unless a grant covers it: {approval_reason}"))
        }
        None => (Decision::Allow, format!("{attempt} is allowed by {by}")),
    };
    Ok(PolicyCheckResult { allowed: action == Decision::Allow, action, reason, notes })
}

/// Parses the question's target. A bare host is taken as HTTPS. With a port of its own, or with another scheme, the
/// target is plain TCP.
fn parse_question(PolicyCheck { target, method, .. }: &PolicyCheck) -> Result<(Target, TrafficKind)> {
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
        return Ok((Target::new(to, false), TrafficKind::Tcp));
    }
    let request = Request {
        methods: vec![method.to_ascii_uppercase()],
        target: url[Position::BeforePath..Position::AfterQuery].into(),
        sends_data: url.scheme().starts_with("ws"),
        is_query: url.path().ends_with("/git-upload-pack"),
        is_over_ssh: false,
    };
    Ok((Target::new(to, matches!(url.scheme(), "https" | "wss")), TrafficKind::Http(request)))
}
