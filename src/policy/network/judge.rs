//! The decision on one attempt to reach out, and the words for it.

use std::fmt;
use std::net::IpAddr;

use super::address::inner_kind;
use super::{Phase, Reach, Request};
use crate::api::{Allowance, Destination, Error, Host, HostPattern, Result, WEB_PORTS, abridged};
use crate::policy::Policy;
use crate::policy::rules::{Action, EgressRule};

#[derive(Debug, Clone)]
pub struct Attempt {
    pub host: Host,
    /// `None` for a look-up of the name.
    pub port: Option<u16>,
    pub kind: Use,
}

#[derive(Debug, Clone)]
pub enum Use {
    /// Not known yet, and nothing has left. It passes if anything could.
    Unknown,
    Http(Request),
    /// TLS that the proxy does not end.
    Uninspected,
    /// Neither HTTP nor TLS around it.
    Tcp,
    /// The address that an allowed attempt is about to be carried to.
    Address(IpAddr),
}

impl Attempt {
    pub fn new(to: &Destination, kind: Use) -> Self {
        Self { host: to.host.clone(), port: Some(to.port), kind }
    }

    fn is_within(&self, pattern: &HostPattern) -> bool {
        let is_named =
            pattern.exact().is_some() && pattern.port.is_some_and(|port| !WEB_PORTS.contains(&port));
        pattern.matches(&self.host)
            && self.port.is_none_or(|port| pattern.ports().contains(&port))
            && (is_named || !matches!(self.kind, Use::Tcp))
    }

    fn is_allowed_by(&self, entry: &Allowance, reach: &Reach) -> bool {
        match entry {
            Allowance::Nothing => false,
            Allowance::Hosts(pattern) => self.is_within(pattern),
            Allowance::Preset(preset) => reach.registries.iter().any(|registry| {
                let is_download = match &self.kind {
                    Use::Unknown => true,
                    Use::Http(request) => {
                        request.is_download()
                            && registry.only.as_ref().is_none_or(|only| *only == request.target)
                    }
                    _ => false,
                };
                registry.preset == *preset
                    && registry.at.host == self.host
                    && self.port.is_none_or(|port| port == registry.at.port)
                    && is_download
            }),
        }
    }

    fn falls_under(&self, rule: &EgressRule<'_>) -> bool {
        if rule.action == Action::Allow {
            let is_in_scope = match &self.kind {
                Use::Unknown => true,
                Use::Http(request) => rule.scope.surely_holds(request),
                _ => rule.scope.is_everything(),
            };
            return is_in_scope && rule.host.as_ref().is_some_and(|pattern| self.is_within(pattern));
        }
        let is_in_scope = match &self.kind {
            Use::Unknown => rule.scope.is_everything(),
            Use::Http(request) => rule.scope.possibly_holds(request),
            // What the proxy cannot read may hold the very request that the rule forbids.
            _ => true,
        };
        is_in_scope && rule.host.as_ref().is_none_or(|pattern| pattern.concerns(&self.host, self.port))
    }

    /// The shortest entry that would allow it.
    fn entry(&self) -> String {
        match self.port.filter(|port| !WEB_PORTS.contains(port)) {
            Some(port) => format!("{}:{port}", self.host),
            None => self.host.to_string(),
        }
    }
}

/// It shows no query, which may hold anything.
impl fmt::Display for Attempt {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = self.port.map_or(self.host.to_string(), |port| format!("{}:{port}", self.host));
        match &self.kind {
            Use::Unknown | Use::Address(_) => place.fmt(formatter),
            Use::Http(request) => write!(
                formatter,
                "{} {place}{}",
                abridged(&request.methods.join("/"), 40),
                abridged(request.path(), 200)
            ),
            Use::Uninspected => write!(formatter, "uninspected TLS to {place}"),
            Use::Tcp => write!(formatter, "plain TCP to {place}"),
        }
    }
}

impl Policy {
    /// What allows the attempt, or the refusal.
    pub fn judge(&self, reach: &Reach, attempt: &Attempt) -> Result<String> {
        if let Use::Address(address) = attempt.kind {
            return self.guard(reach, attempt, address).map(|()| "the address guard".into());
        }
        if let Some(pattern) =
            self.network.deny.iter().find(|pattern| pattern.concerns(&attempt.host, attempt.port))
        {
            return Err(Error::denied(format!(
                "{attempt} is not allowed: the user has \"{pattern}\" in network.deny in {}. Do not work around it",
                self.source.display()
            )));
        }
        let strictest = self
            .rules
            .egress()
            .filter(|rule| attempt.falls_under(rule))
            .min_by_key(|rule| std::cmp::Reverse(rule.action));
        strictest.map_or(Ok(()), |rule| rule.verdict(attempt, &self.source))?;
        if let Host::Address(address) = attempt.host {
            self.guard(reach, attempt, self.network.pin(&attempt.host).unwrap_or(address))?;
        }
        let is_guarded = self.credentials.iter().any(|credential| attempt.is_within(&credential.host));
        if is_guarded && matches!(attempt.kind, Use::Tcp) {
            return Err(Error::denied(format!(
                "{attempt} is not allowed: it has a credential, so only HTTP goes there"
            )));
        }

        let first = |list: &[Allowance], key| {
            list.iter()
                .find(|entry| attempt.is_allowed_by(entry, reach))
                .map(|entry| format!("\"{entry}\" in {key}"))
        };
        if let Some(entry) =
            first(&self.network.setup_allow, "network.setup_allow").filter(|_| reach.phase == Phase::Setup)
        {
            return Ok(entry);
        }
        let by_rule = || strictest.map(|rule| format!("rule {}", rule.number));
        let entry = first(&self.network.allow, "network.allow")
            .or_else(by_rule)
            .ok_or_else(|| self.unlisted(reach, attempt))?;
        match &reach.only {
            Some(only) if first(only, "").is_none() => Err(Error::denied(format!(
                "{attempt} is not in this sandbox's allow_hosts. Create one that has \"{}\" there",
                attempt.entry()
            ))),
            _ => Ok(entry),
        }
    }

    fn unlisted(&self, reach: &Reach, attempt: &Attempt) -> Error {
        let anything = Attempt { kind: Use::Unknown, ..attempt.clone() };
        let preset = self
            .presets(reach)
            .into_iter()
            .find(|&preset| anything.is_allowed_by(&Allowance::Preset(preset), reach));
        let key = if reach.phase == Phase::Setup { "network.setup_allow" } else { "network.allow" };
        let remedy =
            format!("The user can add \"{}\" to {key} in {}", attempt.entry(), self.source.display());
        Error::denied(match (&attempt.kind, preset) {
            (Use::Tcp, _) if attempt.port.is_some_and(|port| WEB_PORTS.contains(&port)) => {
                format!("{attempt} is not allowed: only HTTP and HTTPS go to that port")
            }
            (_, Some(preset)) => {
                format!("{attempt} is not allowed: @{preset} allows only downloads. {remedy}")
            }
            _ if attempt.port.is_none() => {
                format!("{attempt} is not allowed. {remedy}, with its port unless that is 80 or 443")
            }
            _ => format!("{attempt} is not allowed. {remedy}"),
        })
    }

    /// Only the user's own word that a name is private lets it be.
    fn guard(&self, reach: &Reach, attempt: &Attempt, address: IpAddr) -> Result<()> {
        let Attempt { host, port, .. } = attempt;
        let is_registry = |registry: &super::Registry| {
            registry.is_pinned && registry.at.host == *host && Some(registry.at.port) == *port
        };
        let is_pinned = self.network.pin(host) == Some(address.to_canonical())
            || reach.registries.iter().any(is_registry);
        inner_kind(address).filter(|_| !is_pinned).map_or(Ok(()), |kind| {
            Err(Error::denied(format!(
                "{host} is at {kind} address, which no sandbox may reach. If that is meant, the user can pin a name to it with network.resolve in {}",
                self.source.display()
            )))
        })
    }
}
