//! Decides one attempt to reach the network, from the denylist, the managed ceiling and the allowlist.

use super::allowlist::Allowlist;
use super::attempt::{Attempt, TrafficKind};
use super::denylist::Denylist;
use super::sandbox::{NetworkAccess, Phase};
use crate::api::{Allowance, Host, HostPattern, Result};
use crate::policy::ceiling::Ceiling;
use crate::policy::rules::{AskRule, CallAttributes, EGRESS};

/// The result for an attempt that the policy does not refuse.
#[derive(Debug, PartialEq)]
pub struct EgressAllowed {
    /// A description of what allows the attempt.
    pub by: String,
    /// The rule that asks for approval first, if there is one.
    pub ask_rule: Option<AskRule>,
}

/// A view of all the parts of the policy that bear on network access.
#[derive(Clone, Copy)]
pub struct Evaluator<'a> {
    pub allowlist: Allowlist<'a>,
    pub denylist: Denylist<'a>,
    pub ceiling: &'a Ceiling,
}

impl Evaluator<'_> {
    /// Returns what allows the attempt, or the refusal.
    pub fn check(&self, access: &NetworkAccess, attempt: &Attempt) -> Result<EgressAllowed> {
        if let TrafficKind::Address(address) = attempt.kind {
            self.denylist.check_address(access, attempt, address)?;
            return Ok(EgressAllowed { by: "the address guard".into(), ask_rule: None });
        }
        let ask_rule = self.denylist.check(access, attempt)?;
        self.check_ceiling(access, attempt)?;
        Ok(EgressAllowed { by: self.allowlist.check(access, attempt)?, ask_rule })
    }

    /// Does as [`Self::check`], and also applies the rules that are on every tool.
    pub fn check_with_general_rules(
        &self,
        access: &NetworkAccess,
        attempt: &Attempt,
    ) -> Result<EgressAllowed> {
        let general = self.denylist.rules.check(EGRESS, CallAttributes::default())?;
        let allowed = self.check(access, attempt)?;
        Ok(EgressAllowed { ask_rule: allowed.ask_rule.max(general), ..allowed })
    }

    /// Returns whether the attempt is refused only because nothing allows it, and not because something forbids it.
    pub fn is_unlisted(&self, access: &NetworkAccess, attempt: &Attempt) -> bool {
        self.check(access, attempt).is_err() && self.denylist.check(access, attempt).is_ok()
    }

    fn check_ceiling(&self, access: &NetworkAccess, attempt: &Attempt) -> Result<()> {
        let is_in = |list: &[Allowance]| list.iter().any(|entry| attempt.is_allowed_by(entry, access));
        let is_for_setup = access.phase == Phase::Setup && is_in(&self.ceiling.setup_hosts);
        if is_for_setup || self.ceiling.hosts.as_deref().is_none_or(is_in) {
            return Ok(());
        }
        // The ceiling may name a preset whose registries this sandbox has not been given yet.
        let hint = self.allowlist.hint(access, attempt);
        Err(match hint.filter(|hint| self.ceiling.permits_host(&Allowance::Preset(hint.preset))) {
            Some(hint) => self.allowlist.preset_refusal(access, attempt, hint),
            None => self.ceiling.refusal(attempt, "network.allow"),
        })
    }

    /// Returns the hosts that a page from the sandbox may load. A browser bypasses the proxy, so the list leaves out
    /// each host for which the proxy would refuse any request.
    pub fn hosts_for_browser(&self, access: &NetworkAccess) -> Vec<HostPattern> {
        let is_restricted = |pattern: &HostPattern| {
            self.denylist.restricts(pattern) || !self.ceiling.permits_host(&Allowance::Hosts(pattern.clone()))
        };
        let is_local = |pattern: &HostPattern| {
            pattern.matches(&Host::Name("localhost".into()))
                || pattern.exact().is_some_and(|host| matches!(host, Host::Address(_)))
        };
        self.allowlist
            .patterns(access)
            .filter(|pattern| {
                self.allowlist.allows_fully(access, pattern) && !is_restricted(pattern) && !is_local(pattern)
            })
            .collect()
    }

    /// Describes every network setting that can change what a set-up fetches.
    ///
    /// The text is hashed into the set-up cache's key. Renaming a type, a variant or a field that it prints through
    /// `Debug`, such as `Pinned`, `Action` or `SecretSource`, therefore invalidates every cached set-up.
    pub fn fingerprint(&self, access: &NetworkAccess) -> String {
        let Denylist { network, rules, credentials, .. } = self.denylist;
        let allowed: Vec<_> = self.allowlist.entries(access).collect();
        let credentials: Vec<_> = credentials
            .iter()
            .map(|credential| (&credential.host, &credential.source, credential.is_for(access.phase)))
            .collect();
        let rules: Vec<_> =
            rules.egress().map(|rule| (rule.host, rule.scope.to_string(), rule.rule.action)).collect();
        format!("{allowed:?} {rules:?} {:?} {:?} {credentials:?}", network.deny, network.resolve)
    }
}
