//! The decision on one attempt to reach out, and the words for it.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr};

use super::address::inner_kind;
use super::{Phase, PresetHint, Reach, Request};
use crate::api::{Allowance, Destination, Error, Host, HostPattern, Result, WEB_PORTS, abridged};
use crate::policy::rules::{Caution, EgressRule, Rule};
use crate::policy::{EGRESS, Facts, Policy};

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

/// An attempt that policy does not refuse.
#[derive(Debug, PartialEq)]
pub struct Pass {
    /// What allows it.
    pub by: String,
    pub caution: Option<Caution>,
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

    fn is_opened_by(&self, rule: &EgressRule<'_>) -> bool {
        let is_in_scope = match &self.kind {
            Use::Unknown => true,
            Use::Http(request) => rule.scope.surely_holds(request),
            _ => rule.scope.is_everything(),
        };
        is_in_scope && rule.opened_host().is_some_and(|pattern| self.is_within(pattern))
    }

    fn is_caught_by(&self, rule: &EgressRule<'_>) -> bool {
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
    pub fn judge(&self, reach: &Reach, attempt: &Attempt) -> Result<Pass> {
        if let Use::Address(address) = attempt.kind {
            return self
                .guard(reach, attempt, address)
                .map(|()| Pass { by: "the address guard".into(), caution: None });
        }
        let caution = self.forbid(reach, attempt)?;
        let is_in = |list: &[Allowance]| list.iter().any(|entry| attempt.is_allowed_by(entry, reach));
        let is_for_setup = reach.phase == Phase::Setup && is_in(&self.ceiling.setup_hosts);
        if !is_for_setup && self.ceiling.hosts.as_deref().is_some_and(|hosts| !is_in(hosts)) {
            // The ceiling may name a preset whose registries this sandbox has not been given yet.
            let hint = self
                .hint(reach, attempt)
                .filter(|hint| self.is_under_ceiling(&Allowance::Preset(hint.preset)));
            return Err(match hint {
                Some(hint) => self.closed_preset(reach, attempt, hint),
                None => self.ceiling.refusal(attempt, "network.allow"),
            });
        }
        Ok(Pass { by: self.allow(reach, attempt)?, caution })
    }

    /// The same, with the rules that are on every tool.
    pub fn judge_whole(&self, reach: &Reach, attempt: &Attempt) -> Result<Pass> {
        let general = self.rules.check(EGRESS, Facts::default())?;
        self.judge(reach, attempt).map(|pass| Pass { caution: pass.caution.max(general), ..pass })
    }

    /// Whether the attempt is refused only because nothing allows it, and not because something forbids it.
    pub fn is_unlisted(&self, reach: &Reach, attempt: &Attempt) -> bool {
        self.judge(reach, attempt).is_err() && self.forbid(reach, attempt).is_ok()
    }

    /// All that beats every allow and every approval. Short of that, a rule may ask.
    pub(super) fn forbid(&self, reach: &Reach, attempt: &Attempt) -> Result<Option<Caution>> {
        let refusal = |cause: String| {
            Err(Error::denied(format!("{attempt} is not allowed: {cause}. Do not work around it")))
        };
        let Attempt { host, port, kind } = attempt;
        if let Some(index) = self.network.deny.iter().position(|pattern| pattern.concerns(host, *port)) {
            let (pattern, source) = (&self.network.deny[index], self.source_of_entry("network.deny", index));
            return refusal(format!("\"{pattern}\" is in network.deny in {source}"));
        }
        let catching = self.rules.egress().filter(|rule| attempt.is_caught_by(rule));
        let caution = Rule::decide(catching.map(|rule| rule.rule), attempt)?;
        let known = match host {
            Host::Address(address) => Some(*address),
            Host::Name(_) => host.is_loopback().then(|| Ipv4Addr::LOCALHOST.into()),
        };
        if let Some(address) = known.filter(|_| port.is_some()) {
            self.guard(reach, attempt, self.network.pin(host).unwrap_or(address))?;
        }
        let only_reads =
            matches!(kind, Use::Unknown) || matches!(kind, Use::Http(request) if !request.is_write());
        if self.network.is_read_only && !only_reads {
            return refusal(format!("{} allows only downloads", self.source_of("network.read_only")));
        }
        let is_guarded = self.credentials.iter().any(|credential| attempt.is_within(&credential.host));
        if is_guarded && matches!(kind, Use::Tcp) {
            return refusal("it has a credential, so only HTTP goes there".into());
        }
        Ok(caution)
    }

    /// What allows the attempt.
    fn allow(&self, reach: &Reach, attempt: &Attempt) -> Result<String> {
        let first = |list: &[Allowance], key| {
            list.iter()
                .find(|entry| attempt.is_allowed_by(entry, reach))
                .map(|entry| format!("\"{entry}\" in {key}"))
        };
        let during_setup =
            first(&self.network.setup_allow, "network.setup_allow").filter(|_| reach.phase == Phase::Setup);
        if let Some(entry) = during_setup.or_else(|| first(&reach.granted, "an approval")) {
            return Ok(entry);
        }
        let by_rule =
            || Some(self.rules.egress().find(|rule| attempt.is_opened_by(rule))?.rule.origin.clone());
        let by_hint = || Some(self.closed_preset(reach, attempt, self.hint(reach, attempt)?));
        let entry = first(&self.network.allow, "network.allow")
            .or_else(by_rule)
            .ok_or_else(|| by_hint().unwrap_or_else(|| self.unlisted(reach, attempt)))?;
        match &reach.only {
            Some(only) if first(only, "").is_none() => Err(by_hint().unwrap_or_else(|| {
                Error::denied(format!(
                    "{attempt} is not in this sandbox's allow_hosts. Call request_access for \"{}\"",
                    attempt.entry()
                ))
            })),
            _ => Ok(entry),
        }
    }

    /// Finds the surest sign that a preset which is not open would allow the attempt.
    fn hint<'a>(&self, reach: &'a Reach, attempt: &Attempt) -> Option<&'a PresetHint> {
        let may_be_download = match &attempt.kind {
            Use::Unknown => true,
            Use::Http(request) => request.is_download(),
            _ => false,
        };
        let open = self.presets(reach);
        let fits = |hint: &&PresetHint| {
            may_be_download
                && hint.at.host == attempt.host
                && attempt.port.is_none_or(|port| port == hint.at.port)
                && !open.contains(&hint.preset)
        };
        reach.hints.iter().filter(fits).min_by_key(|hint| !hint.is_certain)
    }

    fn closed_preset(&self, reach: &Reach, attempt: &Attempt, hint: &PresetHint) -> Error {
        // One host may serve several package managers, and only the caller knows which one it ran.
        let is_alike = |other: &&PresetHint| other.at == hint.at && other.is_certain == hint.is_certain;
        let presets = reach.hints.iter().filter(is_alike).map(|other| format!("`@{}`", other.preset));
        let presets = Vec::from_iter(presets).join(" or ");
        let config = self.source.display();
        let remedy = match reach.phase {
            Phase::Setup => format!("the user can add {presets} to network.setup_allow in {config}"),
            Phase::Agent => {
                format!("call request_access with host {presets}, which covers the whole install")
            }
        };
        let entry = attempt.entry();
        Error::denied(match hint.is_certain {
            true => format!("{attempt} is not allowed. It is a package registry: {remedy}"),
            false => format!(
                "{attempt} is not allowed. If it holds a registry's packages, {remedy}. Otherwise the host to name is \"{entry}\""
            ),
        })
    }

    fn unlisted(&self, reach: &Reach, attempt: &Attempt) -> Error {
        let anything = Attempt { kind: Use::Unknown, ..attempt.clone() };
        let preset = self
            .presets(reach)
            .into_iter()
            .find(|&preset| anything.is_allowed_by(&Allowance::Preset(preset), reach));
        let (entry, config) = (attempt.entry(), self.source.display());
        let remedy = match reach.phase {
            Phase::Setup => format!("The user can add \"{entry}\" to network.setup_allow in {config}"),
            Phase::Agent => {
                format!("Call request_access, or have the user add \"{entry}\" to network.allow in {config}")
            }
        };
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
