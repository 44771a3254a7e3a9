//! Decides whether a caller may have a host that it names in `allow_hosts` or `request_access`, and whether that needs
//! approval.

use super::attempt::{Attempt, TrafficKind};
use super::evaluator::Evaluator;
use super::sandbox::{NetworkAccess, Registry};
use crate::api::{Allowance, Effect, Error, Preset, Result};

/// The most entries of `allow_hosts` that one approval request can hold.
const MAX_ASKED: usize = 20;

/// Checks hosts that the config does not allow, and returns the effects to approve.
pub fn check_new_hosts(evaluator: Evaluator<'_>, entries: &[Allowance]) -> Result<Vec<Effect>> {
    if entries.len() > MAX_ASKED {
        return Err(Error::limit(format!(
            "allow_hosts has {} entries that the user does not allow, and they can be asked about {MAX_ASKED}. Name fewer",
            entries.len()
        )));
    }
    let check =
        |entry: &Allowance| check_approvable(evaluator, entry).map(|()| Effect::Host { host: entry.clone() });
    entries.iter().map(check).collect()
}

/// Decides a `request_access` call. For a preset, `registries` is what the preset stands for, if that is known.
pub fn check_request(
    evaluator: Evaluator<'_>,
    access: &NetworkAccess,
    entry: &Allowance,
    registries: Option<&[Registry]>,
) -> Result<Option<Effect>> {
    match (entry, registries) {
        (Allowance::Preset(preset), Some(registries)) => check_preset(evaluator, *preset, registries)?,
        _ => check_approvable(evaluator, entry)?,
    }
    let is_allowed = match entry {
        Allowance::Hosts(pattern) => evaluator.allowlist.allows_fully(access, pattern),
        Allowance::Preset(preset) => evaluator.allowlist.presets(access).contains(preset),
        Allowance::Nothing => true,
    };
    Ok((!is_allowed).then(|| Effect::Host { host: entry.clone() }))
}

/// Checks that an approval would allow at least one of the preset's registries.
fn check_preset(evaluator: Evaluator<'_>, preset: Preset, registries: &[Registry]) -> Result<()> {
    let entry = Allowance::Preset(preset);
    let approved = NetworkAccess {
        granted: vec![entry.clone()],
        registries: registries.into(),
        ..NetworkAccess::default()
    };
    let check = |registry: &Registry| {
        evaluator.check(&approved, &Attempt::new(&registry.at, TrafficKind::Unknown)).map(drop)
    };
    registries.iter().map(check).reduce(Result::or).unwrap_or_else(|| {
        check_approvable(evaluator, &entry)?;
        Err(Error::not_found(format!(
            "{entry} would allow nothing: no such package manager, on the host or in the template, named a registry. Ask for the host that `blocked` names"
        )))
    })
}

/// Checks that an approval could allow the entry, so that nobody is asked in vain.
fn check_approvable(evaluator: Evaluator<'_>, entry: &Allowance) -> Result<()> {
    if !evaluator.ceiling.permits_host(entry) {
        return Err(evaluator.ceiling.refusal(entry, "network.allow"));
    }
    let Allowance::Hosts(pattern) = entry else { return Ok(()) };
    let Some(host) = pattern.exact() else { return Ok(()) };
    let check = |&port| {
        let attempt = Attempt { host: host.clone(), port: Some(port), kind: TrafficKind::Unknown };
        evaluator.denylist.check(&NetworkAccess::default(), &attempt).map(drop)
    };
    pattern.ports().iter().map(check).reduce(Result::or).unwrap_or(Ok(()))
}
