//! Everything that allows network access: `network.allow`, `network.setup_allow`, rules and approvals. The errors
//! here tell the caller which entry would allow a refused attempt.

use std::collections::BTreeSet;
use std::path::Path;

use super::attempt::{Attempt, TrafficKind};
use super::sandbox::{NetworkAccess, Phase, PresetHint};
use super::settings::NetworkPolicy;
use crate::api::{Allowance, Error, Host, HostPattern, Preset, Result, WEB_PORTS};
use crate::policy::rules::{EgressRule, Rules};

/// A view of the parts of the policy that allow network access.
#[derive(Clone, Copy)]
pub struct Allowlist<'a> {
    pub network: &'a NetworkPolicy,
    pub rules: &'a Rules,
    /// The user's config file, which refusals name.
    pub config: &'a Path,
}

impl Allowlist<'_> {
    /// Returns every entry that could allow anything to this sandbox.
    pub fn entries<'a>(&'a self, access: &'a NetworkAccess) -> impl Iterator<Item = Allowance> + 'a {
        let during_setup = self.network.setup_allow.iter().filter(|_| access.phase == Phase::Setup);
        let by_rule = self.rules.egress().filter_map(EgressRule::allowed_host).cloned();
        let usual = self.network.allow.iter().cloned().chain(by_rule.map(Allowance::Hosts));
        let narrowed: Vec<_> = match &access.allow_hosts {
            Some(only) => {
                only.iter().filter(|entry| usual.clone().any(|wide| wide.covers(entry))).cloned().collect()
            }
            None => usual.collect(),
        };
        during_setup.chain(&access.granted).cloned().chain(narrowed)
    }

    pub fn presets(&self, access: &NetworkAccess) -> BTreeSet<Preset> {
        let preset = |entry| if let Allowance::Preset(preset) = entry { Some(preset) } else { None };
        self.entries(access).filter_map(preset).collect()
    }

    /// Returns the ports on which `host` may be allowed. With `None`, returns those of every host.
    pub fn ports(&self, access: &NetworkAccess, host: Option<&Host>) -> BTreeSet<u16> {
        let patterns = self.patterns(access).filter(|pattern| host.is_none_or(|host| pattern.matches(host)));
        let registries =
            access.registries.iter().filter(|registry| host.is_none_or(|host| registry.at.host == *host));
        patterns
            .flat_map(|pattern| pattern.ports().to_vec())
            .chain(registries.map(|registry| registry.at.port))
            .collect()
    }

    pub fn patterns<'a>(&'a self, access: &'a NetworkAccess) -> impl Iterator<Item = HostPattern> + 'a {
        self.entries(access)
            .filter_map(|entry| if let Allowance::Hosts(pattern) = entry { Some(pattern) } else { None })
    }

    /// Returns the entries of a caller's `allow_hosts` that the config does not allow.
    pub fn unconfigured(&self, asked: &[Allowance]) -> Vec<Allowance> {
        let access = NetworkAccess::default();
        let is_unconfigured = |entry: &&Allowance| {
            **entry != Allowance::Nothing && !self.entries(&access).any(|wide| wide.covers(entry))
        };
        asked.iter().filter(is_unconfigured).cloned().collect()
    }

    /// Returns a description of the entry or rule that allows the attempt, or a refusal that says what to ask for.
    pub fn check(&self, access: &NetworkAccess, attempt: &Attempt) -> Result<String> {
        let first = |list: &[Allowance], key| {
            list.iter()
                .find(|entry| attempt.is_allowed_by(entry, access))
                .map(|entry| format!("\"{entry}\" in {key}"))
        };
        let during_setup =
            first(&self.network.setup_allow, "network.setup_allow").filter(|_| access.phase == Phase::Setup);
        if let Some(entry) = during_setup.or_else(|| first(&access.granted, "an approval")) {
            return Ok(entry);
        }
        let by_rule =
            || Some(self.rules.egress().find(|rule| attempt.is_allowed_by_rule(rule))?.rule.origin.clone());
        let by_hint = || Some(self.preset_refusal(access, attempt, self.hint(access, attempt)?));
        let entry = first(&self.network.allow, "network.allow")
            .or_else(by_rule)
            .ok_or_else(|| by_hint().unwrap_or_else(|| self.unlisted_refusal(access, attempt)))?;
        match &access.allow_hosts {
            Some(only) if first(only, "").is_none() => Err(by_hint().unwrap_or_else(|| {
                Error::denied(format!(
                    "{attempt} is not in this sandbox's allow_hosts. Call request_access for \"{}\"",
                    attempt.entry()
                ))
            })),
            _ => Ok(entry),
        }
    }

    /// Finds the surest sign that a preset which the sandbox lacks would allow the attempt.
    pub fn hint<'a>(&self, access: &'a NetworkAccess, attempt: &Attempt) -> Option<&'a PresetHint> {
        let may_be_download = match &attempt.kind {
            TrafficKind::Unknown => true,
            TrafficKind::Http(request) => request.is_download(),
            _ => false,
        };
        let open = self.presets(access);
        let fits = |hint: &&PresetHint| {
            may_be_download
                && hint.at.host == attempt.host
                && attempt.port.is_none_or(|port| port == hint.at.port)
                && !open.contains(&hint.preset)
        };
        access.hints.iter().filter(fits).min_by_key(|hint| !hint.is_certain)
    }

    pub fn preset_refusal(&self, access: &NetworkAccess, attempt: &Attempt, hint: &PresetHint) -> Error {
        // One host may serve several package managers, and only the caller knows which one it ran.
        let is_alike = |other: &&PresetHint| other.at == hint.at && other.is_certain == hint.is_certain;
        let presets = access.hints.iter().filter(is_alike).map(|other| format!("`@{}`", other.preset));
        let presets = Vec::from_iter(presets).join(" or ");
        let config = self.config.display();
        let remedy = match access.phase {
            Phase::Setup => format!("the user can add {presets} to network.setup_allow in {config}"),
            Phase::Agent => {
                format!("call request_access with host {presets}, which covers the whole install")
            }
        };
        let entry = attempt.entry();
        Error::denied(if hint.is_certain {
            format!("{attempt} is not allowed. It is a package registry: {remedy}")
        } else {
            format!(
                "{attempt} is not allowed. If it holds a registry's packages, {remedy}. Otherwise the host to name is \"{entry}\""
            )
        })
    }

    fn unlisted_refusal(&self, access: &NetworkAccess, attempt: &Attempt) -> Error {
        let anything = Attempt { kind: TrafficKind::Unknown, ..attempt.clone() };
        let preset = self
            .presets(access)
            .into_iter()
            .find(|&preset| anything.is_allowed_by(&Allowance::Preset(preset), access));
        let entry = attempt.entry();
        let config = self.config.display();
        let remedy = match access.phase {
            Phase::Setup => format!("The user can add \"{entry}\" to network.setup_allow in {config}"),
            Phase::Agent => {
                format!("Call request_access, or have the user add \"{entry}\" to network.allow in {config}")
            }
        };
        Error::denied(match (&attempt.kind, preset) {
            (TrafficKind::Tcp, _) if attempt.port.is_some_and(|port| WEB_PORTS.contains(&port)) => {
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

    /// Returns whether something allows these hosts for every method and path.
    pub fn allows_fully(&self, access: &NetworkAccess, pattern: &HostPattern) -> bool {
        let entry = Allowance::Hosts(pattern.clone());
        let is_in = |list: &[Allowance]| list.iter().any(|wide| wide.covers(&entry));
        let mut by_rule = self
            .rules
            .egress()
            .filter(|rule| rule.scope.is_everything())
            .flat_map(|rule| rule.allowed_host());
        let is_configured = is_in(&self.network.allow) || by_rule.any(|wide| wide.covers(pattern));
        is_in(&access.granted) || is_configured && access.allow_hosts.as_deref().is_none_or(is_in)
    }
}
