//! The one place where a call is allowed or refused, and recorded either way.
//!
//! Code that acts takes a [`Permit`], which only this module can make, so a forgotten check does not
//! compile. The record is written first: if it cannot be, the act does not happen.

mod acts;
mod audit;

use std::path::Path;

pub use self::acts::{Act, Build, Import, Launch, Outbound, Pull, Remove, Workspace};
use self::audit::{Audit, Event, Record};
use crate::api::{Door, Error, Project, Result, SandboxId};
use crate::policy::Policy;

/// An act that policy allowed and the audit log holds. It owns the arguments that were checked.
#[must_use]
pub struct Permit<A>(A);

impl<A> Permit<A> {
    pub fn into_inner(self) -> A {
        self.0
    }
}

impl<A> std::ops::Deref for Permit<A> {
    type Target = A;

    fn deref(&self) -> &A {
        &self.0
    }
}

/// Who asks, and under which policy.
pub struct Asker<'a> {
    pub door: Door,
    pub project: &'a Project,
    pub policy: &'a Policy,
}

pub struct Gate {
    audit: Audit,
}

impl Gate {
    pub fn open(audit_folder: &Path) -> std::io::Result<Self> {
        Ok(Self { audit: Audit::open(audit_folder)? })
    }

    /// `sandbox` is the one that the act's reference turned out to name, if any.
    pub fn admit<A: Act>(&self, asker: &Asker<'_>, sandbox: Option<&SandboxId>, act: A) -> Result<Permit<A>> {
        let policy = asker.policy;
        let decision =
            policy.rules.check(A::TOOL, act.facts(), &policy.source).and_then(|()| act.check(policy));
        let event = Event::Call {
            door: asker.door,
            tool: A::TOOL,
            arguments: act.summary(),
            decision: if decision.is_ok() { "allow" } else { "deny" },
            refusal: decision.as_ref().err().map(Error::to_string),
        };
        self.audit.write(&Record::new(&asker.project.folder, sandbox, event)).map_err(|error| {
            Error::unavailable(format!(
                "the audit log in {} cannot be written ({error}), so nothing was done. Free some space there",
                self.audit.folder().display()
            ))
        })?;
        decision.map(|()| Permit(act))
    }

    /// Records that a sandbox has ended. Ending one needs no permit, and goes ahead on a full disk.
    pub fn record_end(&self, project: &Path, sandbox: &SandboxId, cause: &str) {
        if let Err(error) = self.audit.write(&Record::new(project, Some(sandbox), Event::Ended { cause })) {
            tracing::error!(%sandbox, %error, "the end of a sandbox was not recorded");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::{Code, List};

    #[test]
    fn what_cannot_be_recorded_is_not_permitted() {
        let folder = tempfile::tempdir().unwrap();
        std::os::unix::fs::symlink("/dev/full", folder.path().join(audit::CURRENT)).unwrap();
        let project = Project { folder: "/p".into(), other_roots: vec![] };
        let asker = Asker { door: Door::Mcp, project: &project, policy: &Policy::default() };
        let refusal = Gate::open(folder.path()).unwrap().admit(&asker, None, List {}).err().unwrap();
        assert_eq!(refusal.code, Code::Unavailable);
    }
}
