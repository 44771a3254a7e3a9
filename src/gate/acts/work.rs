//! Editing a sandbox's work, looking at it, and taking it to the user's folder.

use std::collections::HashSet;

use super::act::{Act, Concerns, about, text};
use crate::api::audit::Arguments;
use crate::api::{
    self, Apply, BranchMove, ChangedFile, Changes, Digest, EditFile, Effect, GuestPath, Operation, Result,
    Transfer, UndoId,
};
use crate::policy::{ApplyPolicy, CallAttributes, Policy};

impl Act for EditFile {
    const TOOL: &'static str = Self::NAME;

    fn arguments(&self) -> Arguments {
        Arguments {
            path: Some(self.path.to_string()),
            user: super::act::text(&self.user),
            ..about(&self.sandbox_id)
        }
    }

    fn facts(&self) -> CallAttributes<'_> {
        CallAttributes { path: Some(&self.path), ..CallAttributes::default() }
    }

    fn details(&self) -> Vec<String> {
        let texts = [("old_text", &self.old_text), ("new_text", &self.new_text)];
        texts.map(|(name, text)| format!("{name} {}", api::abridged(text, 1000))).into()
    }

    fn approval_key(&self) -> Option<String> {
        Some(format!("{self:?}"))
    }
}

impl Act for Changes {
    const TOOL: &'static str = Self::NAME;

    fn arguments(&self) -> Arguments {
        about(&self.sandbox_id)
    }
}

/// An `apply`, before its changes are known. This is only ever refused: a [`ApplyPlan`] is what passes.
impl Act for Apply {
    const TOOL: &'static str = Self::NAME;

    fn arguments(&self) -> Arguments {
        Arguments { branch: text(&self.branch), ..about(&self.sandbox_id) }
    }

    fn check(&self, policy: &Policy, _: &mut Concerns) -> Result<()> {
        policy.check_apply()
    }
}

/// An `apply`, and the changes that it has been found to mean.
pub struct ApplyPlan<T> {
    pub request: Apply,
    pub folder: String,
    /// The folder is the project's or in the user's roots, and was not just approved for a copy.
    pub is_rooted: bool,
    pub digest: Digest,
    /// The flagged ones first, each with the lines that matter. A file comes again for each commit that flags other lines.
    pub files: Vec<(ChangedFile, Vec<String>)>,
    pub branch_move: Option<BranchMove>,
    /// What the digest stands for.
    pub content: T,
}

impl ApplyPlan<()> {
    pub fn with<T>(self, content: T) -> ApplyPlan<T> {
        let Self { request, folder, is_rooted, digest, files, branch_move, content: () } = self;
        ApplyPlan { request, folder, is_rooted, digest, files, branch_move, content }
    }
}

impl<T: Send + Sync> Act for ApplyPlan<T> {
    const TOOL: &'static str = Apply::NAME;

    fn arguments(&self) -> Arguments {
        Arguments { workspace: Some(self.folder.clone()), ..self.request.arguments() }
    }

    fn check(&self, policy: &Policy, concerns: &mut Concerns) -> Result<()> {
        policy.check_apply()?;
        for path in self.files.iter().flat_map(|(file, _)| file.from.iter().chain([&file.path])) {
            let path: GuestPath = format!("./{path}").parse().map_err(api::Error::invalid)?;
            let ask_rule = policy
                .rules
                .check(Self::TOOL, CallAttributes { path: Some(&path), ..CallAttributes::default() })?;
            concerns.ask_rule = concerns.ask_rule.take().max(ask_rule);
        }
        let is_flagged = self.files.iter().any(|(file, _)| !file.flags.is_empty());
        let loses_commits = self.branch_move.as_ref().is_some_and(|moved| moved.loss.is_some());
        if is_flagged || loses_commits || !self.is_rooted || policy.apply == ApplyPolicy::AskAlways {
            concerns.effects.extend(self.as_effect());
        }
        Ok(())
    }

    fn as_effect(&self) -> Option<Effect> {
        const LISTED: usize = 1000;
        Some(Effect::Apply {
            folder: self.folder.clone(),
            branch: text(&self.request.branch),
            digest: self.digest.clone(),
            total_files: HashSet::<_>::from_iter(self.files.iter().map(|(file, _)| &file.path)).len(),
            branch_move: self.branch_move.clone(),
            files: self.files.iter().take(LISTED).cloned().collect(),
        })
    }
}

pub struct Undo(pub UndoId);

impl Act for Undo {
    const TOOL: &'static str = "undo";

    fn arguments(&self) -> Arguments {
        Arguments { undo: Some(self.0.clone()), ..Arguments::default() }
    }
}

impl Act for Transfer {
    const TOOL: &'static str = "cp";

    fn arguments(&self) -> Arguments {
        Arguments {
            path: Some(self.inside.to_string()),
            source: Some(self.outside.display().to_string()),
            kind: Some(if self.is_inward { "in" } else { "out" }.into()),
            ..about(&self.sandbox_id)
        }
    }
}
