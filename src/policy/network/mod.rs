//! `[network]`: what a sandbox may reach. Nothing is allowed unless something allows it, and deny beats allow.

mod address;
mod credentials;
mod judge;
mod scope;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use serde::Deserialize;

pub use self::credentials::{Credential, CredentialSpec, SecretSource};
pub use self::judge::{Attempt, Use};
pub use self::scope::{Request, Scope, Words};
use super::Policy;
use super::config::HostFile;
use super::rules::{Action, EgressRule};
use crate::api::{Allowance, Destination, Error, Host, HostPattern, Preset, Result, Secret, Whole};

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct NetworkPolicy {
    allow: Vec<Allowance>,
    setup_allow: Vec<Allowance>,
    deny: Vec<HostPattern>,
    pub uninspected: Vec<HostPattern>,
    resolve: BTreeMap<Pinned, IpAddr>,
    pub extra_ca: Vec<HostFile>,
    /// In place of the client's own variables. It may hold a login.
    pub proxy: Option<Secret>,
    pub max_connections: Whole<1, 200>,
    pub max_sent_mb: Whole<1, { 1 << 30 }>,
}

impl Default for NetworkPolicy {
    fn default() -> Self {
        Self {
            allow: Vec::new(),
            setup_allow: Vec::new(),
            deny: Vec::new(),
            uninspected: Vec::new(),
            resolve: BTreeMap::new(),
            extra_ca: Vec::new(),
            proxy: None,
            max_connections: Whole::of::<200>(),
            max_sent_mb: Whole::of::<1024>(),
        }
    }
}

/// A host, or `*.` and a domain, in its normal form.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "HostPattern")]
struct Pinned(String);

impl TryFrom<HostPattern> for Pinned {
    type Error = String;

    fn try_from(pattern: HostPattern) -> std::result::Result<Self, String> {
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
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// The user's own `setup` commands.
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
    pub registries: Vec<Registry>,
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
        let by_rule = self
            .rules
            .egress()
            .filter(|rule| rule.action == Action::Allow)
            .flat_map(|rule| rule.host.clone());
        let usual = self.network.allow.iter().cloned().chain(by_rule.map(Allowance::Hosts));
        let narrowed: Vec<_> = match &reach.only {
            Some(only) => {
                only.iter().filter(|entry| usual.clone().any(|wide| covers(&wide, entry))).cloned().collect()
            }
            None => usual.collect(),
        };
        during_setup.cloned().chain(narrowed)
    }

    /// A caller's list can only narrow the user's.
    pub fn check_allow_hosts(&self, asked: &[Allowance]) -> Result<()> {
        let reach = Reach::default();
        let is_beyond = |entry: &&Allowance| {
            **entry != Allowance::Nothing && !self.allowances(&reach).any(|wide| covers(&wide, entry))
        };
        asked.iter().find(is_beyond).map_or(Ok(()), |entry| {
            Err(Error::denied(format!(
                "allow_hosts has {entry}, which the user does not allow. Leave it out, or have the user add \"{entry}\" to network.allow in {}",
                self.source.display()
            )))
        })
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
        let is_whole = |pattern: &HostPattern| {
            let by_rule =
                self.rules.egress().filter(|rule| rule.action == Action::Allow && rule.scope.is_everything());
            self.network.allow.iter().any(|wide| covers(wide, &Allowance::Hosts(pattern.clone())))
                || by_rule.flat_map(|rule| rule.host).any(|wide| wide.covers(pattern))
        };
        let is_restricted = |pattern: &HostPattern| {
            let restricts = |rule: EgressRule<'_>| {
                rule.action != Action::Allow && rule.host.as_ref().is_none_or(|host| host.meets(pattern))
            };
            let guarded = self.credentials.iter().map(|credential| &credential.host);
            self.rules.egress().any(restricts)
                || self.network.deny.iter().chain(guarded).any(|other| other.meets(pattern))
        };
        let is_local = |pattern: &HostPattern| {
            pattern.matches(&Host::Name("localhost".into()))
                || pattern.exact().is_some_and(|host| matches!(host, Host::Address(_)))
        };
        self.patterns(reach)
            .filter(|pattern| is_whole(pattern) && !is_restricted(pattern) && !is_local(pattern))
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
            self.rules.egress().map(|rule| (rule.host, rule.scope.to_string(), rule.action)).collect();
        format!("{allowed:?} {rules:?} {:?} {:?} {credentials:?}", self.network.deny, self.network.resolve)
    }
}

fn covers(wide: &Allowance, narrow: &Allowance) -> bool {
    match (wide, narrow) {
        (Allowance::Hosts(wide), Allowance::Hosts(narrow)) => wide.covers(narrow),
        _ => wide == narrow,
    }
}
