//! `[network]`: what a sandbox may reach. Nothing is allowed unless something allows it, and deny beats allow.

mod access;
mod address;
mod credentials;
mod judge;
mod scope;
#[cfg(test)]
pub(super) mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use schemars::JsonSchema;
use serde::Deserialize;

pub use self::credentials::{Credential, CredentialSpec, SecretSource};
pub use self::judge::{Attempt, Pass, Use};
pub use self::scope::{Request, Scope, Words};
use super::Policy;
use super::keys::HostFile;
use super::rules::{Action, EgressRule};
use crate::api::{Allowance, Destination, Host, HostPattern, Preset, Secret, Whole};

#[derive(Debug)]
pub struct NetworkPolicy {
    pub(super) allow: Vec<Allowance>,
    pub(super) setup_allow: Vec<Allowance>,
    pub(super) deny: Vec<HostPattern>,
    pub uninspected: Vec<HostPattern>,
    pub(super) resolve: BTreeMap<Pinned, IpAddr>,
    pub extra_ca: Vec<HostFile>,
    /// In place of the client's own variables. It may hold a login.
    pub proxy: Option<Secret>,
    pub(super) is_read_only: bool,
    pub uses_credentials: bool,
    pub max_connections: Whole<1, 200>,
    pub max_sent_mb: Whole<1, { 1 << 30 }>,
}

/// A host, or `*.` and a domain, in its normal form.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "HostPattern")]
pub struct Pinned(String);

impl TryFrom<HostPattern> for Pinned {
    type Error = String;

    fn try_from(pattern: HostPattern) -> Result<Self, String> {
        match pattern.to_string() {
            text if pattern.port.is_none() && text != "*" => Ok(Self(text)),
            text => Err(format!("{text:?} cannot be pinned: give a name, without a port")),
        }
    }
}

impl NetworkPolicy {
    /// The address that the user gave it, or else the nearest domain above it.
    pub fn pin(&self, host: &Host) -> Option<IpAddr> {
        let name = host.to_string();
        let above = name.match_indices('.').map(|(dot, _)| format!("*{}", &name[dot..]));
        [name.clone()]
            .into_iter()
            .chain(above)
            .find_map(|key| self.resolve.get(&Pinned(key)))
            .map(IpAddr::to_canonical)
    }

    pub fn is_uninspected(&self, to: &Destination) -> bool {
        self.uninspected.iter().any(|pattern| pattern.concerns(&to.host, Some(to.port)))
    }

    /// A credential needs the proxy to read its host's requests.
    pub(super) fn check_inspected(&self, own: &HostPattern) -> Result<(), String> {
        let hides = |pattern: &&HostPattern| {
            pattern.meets(own) && pattern.port.is_none_or(|port| own.ports().contains(&port))
        };
        self.uninspected.iter().find(hides).map_or(Ok(()), |pattern| {
            Err(format!("a credential cannot be added for {own}: \"{pattern}\" is in network.uninspected"))
        })
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    // The user's own `setup` commands.
    Setup,
    #[default]
    Agent,
}

/// What one sandbox brings to a decision.
#[derive(Debug, Clone, Default)]
pub struct Reach {
    pub phase: Phase,
    /// Its `allow_hosts`. What `network.allow` and the rules allow must be in here too.
    pub only: Option<Vec<Allowance>>,
    /// What the user has approved for it alone.
    pub granted: Vec<Allowance>,
    pub registries: Vec<Registry>,
    /// They allow nothing, and only let a refusal name the preset to ask for.
    pub hints: Vec<PresetHint>,
}

/// A sign that a refused destination belongs to a preset.
#[derive(Debug, Clone, PartialEq)]
pub struct PresetHint {
    pub preset: Preset,
    pub at: Destination,
    /// The user's package manager named the destination. Otherwise only the client's `User-Agent` suggests it.
    pub is_certain: bool,
}

/// A place that a preset stands for.
#[derive(Debug, Clone, PartialEq)]
pub struct Registry {
    pub preset: Preset,
    pub at: Destination,
    /// The user's own settings name its host, so it may be private.
    pub is_pinned: bool,
    /// The one path and query that a registry's redirect led to.
    pub only: Option<String>,
}

impl Policy {
    /// What could allow anything to this sandbox.
    fn allowances<'a>(&'a self, reach: &'a Reach) -> impl Iterator<Item = Allowance> + 'a {
        let during_setup = self.network.setup_allow.iter().filter(|_| reach.phase == Phase::Setup);
        let by_rule = self.rules.egress().filter_map(EgressRule::opened_host).cloned();
        let usual = self.network.allow.iter().cloned().chain(by_rule.map(Allowance::Hosts));
        let narrowed: Vec<_> = match &reach.only {
            Some(only) => {
                only.iter().filter(|entry| usual.clone().any(|wide| wide.covers(entry))).cloned().collect()
            }
            None => usual.collect(),
        };
        during_setup.chain(&reach.granted).cloned().chain(narrowed)
    }

    pub fn presets(&self, reach: &Reach) -> BTreeSet<Preset> {
        let preset = |entry| if let Allowance::Preset(preset) = entry { Some(preset) } else { None };
        self.allowances(reach).filter_map(preset).collect()
    }

    /// The ports on which this host, or any, may be allowed.
    pub fn ports(&self, reach: &Reach, host: Option<&Host>) -> BTreeSet<u16> {
        let patterns = self.patterns(reach).filter(|pattern| host.is_none_or(|host| pattern.matches(host)));
        let registries =
            reach.registries.iter().filter(|registry| host.is_none_or(|host| registry.at.host == *host));
        patterns
            .flat_map(|pattern| pattern.ports().to_vec())
            .chain(registries.map(|registry| registry.at.port))
            .collect()
    }

    /// What a page from the sandbox may load. A browser goes round the proxy, so that leaves out each
    /// host for which the proxy would refuse any request.
    pub fn open_to_pages(&self, reach: &Reach) -> Vec<HostPattern> {
        let is_restricted = |pattern: &HostPattern| {
            let restricts = |rule: EgressRule<'_>| {
                rule.rule.action != Action::Allow && rule.host.as_ref().is_none_or(|host| host.meets(pattern))
            };
            let guarded = self.credentials.iter().map(|credential| &credential.host);
            self.rules.egress().any(restricts)
                || self.network.is_read_only
                || !self.is_under_ceiling(&Allowance::Hosts(pattern.clone()))
                || self.network.deny.iter().chain(guarded).any(|other| other.meets(pattern))
        };
        let is_local = |pattern: &HostPattern| {
            pattern.matches(&Host::Name("localhost".into()))
                || pattern.exact().is_some_and(|host| matches!(host, Host::Address(_)))
        };
        self.patterns(reach)
            .filter(|pattern| self.is_open(reach, pattern) && !is_restricted(pattern) && !is_local(pattern))
            .collect()
    }

    fn patterns<'a>(&'a self, reach: &'a Reach) -> impl Iterator<Item = HostPattern> + 'a {
        self.allowances(reach)
            .filter_map(|entry| if let Allowance::Hosts(pattern) = entry { Some(pattern) } else { None })
    }

    /// All that can change what a set-up fetches.
    pub fn network_fingerprint(&self, reach: &Reach) -> String {
        let allowed: Vec<_> = self.allowances(reach).collect();
        let credentials: Vec<_> =
            self.credentials.iter().map(|one| (&one.host, &one.source, one.is_for(reach.phase))).collect();
        let rules: Vec<_> =
            self.rules.egress().map(|rule| (rule.host, rule.scope.to_string(), rule.rule.action)).collect();
        format!("{allowed:?} {rules:?} {:?} {:?} {credentials:?}", self.network.deny, self.network.resolve)
    }
}
