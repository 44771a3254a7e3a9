//! Whether a caller may have a host that it names, with approval or without.

use super::{Attempt, Reach, Registry, Use};
use crate::api::{Allowance, Effect, Error, HostPattern, Preset, Result};
use crate::policy::Policy;

/// Entries of `allow_hosts` that one question can hold.
const MAX_ASKED: usize = 20;

impl Policy {
    /// The entries of a caller's `allow_hosts` that the config does not allow.
    pub fn beyond_config(&self, asked: &[Allowance]) -> Vec<Allowance> {
        let reach = Reach::default();
        let is_beyond = |entry: &&Allowance| {
            **entry != Allowance::Nothing && !self.allowances(&reach).any(|wide| wide.covers(entry))
        };
        asked.iter().filter(is_beyond).cloned().collect()
    }

    /// Of hosts that the config does not allow.
    pub fn check_new_hosts(&self, entries: &[Allowance]) -> Result<Vec<Effect>> {
        if entries.len() > MAX_ASKED {
            return Err(Error::limit(format!(
                "allow_hosts has {} entries that the user does not allow, and they can be asked about {MAX_ASKED}. Name fewer",
                entries.len()
            )));
        }
        let check =
            |entry: &Allowance| self.check_approvable(entry).map(|()| Effect::Host { host: entry.clone() });
        entries.iter().map(check).collect()
    }

    /// Decides a `request_access`. For a preset, `registries` is what it stands for, if that is known.
    pub fn check_access(
        &self,
        reach: &Reach,
        entry: &Allowance,
        registries: Option<&[Registry]>,
    ) -> Result<Option<Effect>> {
        match (entry, registries) {
            (Allowance::Preset(preset), Some(registries)) => self.check_preset(*preset, registries)?,
            _ => self.check_approvable(entry)?,
        }
        let is_open = match entry {
            Allowance::Hosts(pattern) => self.is_open(reach, pattern),
            Allowance::Preset(preset) => self.presets(reach).contains(preset),
            Allowance::Nothing => true,
        };
        Ok((!is_open).then(|| Effect::Host { host: entry.clone() }))
    }

    /// A preset is worth a question only if an approval would open at least one of its registries.
    fn check_preset(&self, preset: Preset, registries: &[Registry]) -> Result<()> {
        let entry = Allowance::Preset(preset);
        let approved =
            Reach { granted: vec![entry.clone()], registries: registries.into(), ..Reach::default() };
        let check =
            |registry: &Registry| self.judge(&approved, &Attempt::new(&registry.at, Use::Unknown)).map(drop);
        registries.iter().map(check).reduce(Result::or).unwrap_or_else(|| {
            self.check_approvable(&entry)?;
            Err(Error::not_found(format!(
                "{entry} would allow nothing: no such package manager, on the host or in the template, named a registry. Ask for the host that `blocked` names"
            )))
        })
    }

    /// Nobody is asked about what no approval could open.
    fn check_approvable(&self, entry: &Allowance) -> Result<()> {
        if !self.is_under_ceiling(entry) {
            return Err(self.ceiling.refusal(entry, "network.allow"));
        }
        let Allowance::Hosts(pattern) = entry else { return Ok(()) };
        let Some(host) = pattern.exact() else { return Ok(()) };
        let check = |&port| {
            let attempt = Attempt { host: host.clone(), port: Some(port), kind: Use::Unknown };
            self.forbid(&Reach::default(), &attempt).map(drop)
        };
        pattern.ports().iter().map(check).reduce(Result::or).unwrap_or(Ok(()))
    }

    pub(super) fn is_under_ceiling(&self, entry: &Allowance) -> bool {
        self.ceiling.hosts.as_ref().is_none_or(|hosts| hosts.iter().any(|wide| wide.covers(entry)))
    }

    /// Whether something allows it for every method and path.
    pub(super) fn is_open(&self, reach: &Reach, pattern: &HostPattern) -> bool {
        let entry = Allowance::Hosts(pattern.clone());
        let is_in = |list: &[Allowance]| list.iter().any(|wide| wide.covers(&entry));
        let mut by_rule =
            self.rules.egress().filter(|rule| rule.scope.is_everything()).flat_map(|rule| rule.opened_host());
        let is_configured = is_in(&self.network.allow) || by_rule.any(|wide| wide.covers(pattern));
        is_in(&reach.granted) || is_configured && reach.only.as_deref().is_none_or(is_in)
    }
}
