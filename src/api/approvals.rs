//! Requests for the user's approval, and their answers. No tool takes or returns an answer.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::values::display_as_serialized;
use super::{ApprovalId, Effect, Error, Grant, SandboxId, quoted};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Approval {
    pub id: ApprovalId,
    pub project: String,
    /// There is none for what makes a sandbox.
    pub sandbox_id: Option<SandboxId>,
    pub tool: String,
    /// Each names its kind in `effect`.
    #[schemars(with = "Vec<serde_json::Map<String, serde_json::Value>>")]
    pub effects: Vec<Effect>,
    /// The rule that asks, and its reason.
    pub rule: Option<String>,
    /// The agent's own word.
    pub reason: Option<String>,
    /// The ways to approve it. A plain approval is the first.
    pub choices: Vec<Extent>,
    pub requested_at: String,
    pub expires_at: String,
    /// A command line that approves it.
    pub command: String,
}

/// How far an approval goes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Extent {
    Once,
    Sandbox,
    Always,
}

display_as_serialized!(Extent);

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Answer {
    /// `None` is the first way that the request offers.
    Approve(Option<Extent>),
    Deny,
    /// A client's own refusal, which some give without asking anyone. So the command line can still approve.
    Decline,
    /// A client's dialog closed with no answer.
    Dismiss,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ApprovalTask {
    List,
    /// `via` is where the user gave it.
    Answer {
        id: ApprovalId,
        answer: Answer,
        via: String,
    },
    /// Lasts until the request is settled. If `holds`, whatever waits for it waits as long.
    Attend {
        id: ApprovalId,
        holds: bool,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Answered {
    #[serde(flatten)]
    pub approval: Approval,
    /// `None` unless it was approved.
    pub approved: Option<Extent>,
    /// The file that the approval was written to.
    pub config: Option<String>,
}

impl Approval {
    /// One line, that follows "wants to".
    pub fn headline(&self) -> String {
        self.effects.iter().map(Effect::to_string).collect::<Vec<_>>().join(", and ")
    }

    /// For whoever has waited as long as they can.
    pub fn pending(&self) -> Error {
        Error::pending(format!(
            "the user has yet to approve the request to {}. Ask them to run `{}` in their own terminal, and then try again. Never run that yourself",
            super::abridged(&self.headline(), 400),
            self.command
        ))
    }

    /// For what goes on by itself once it is approved.
    pub fn held(&self) -> Error {
        Error::pending(format!(
            "the request to {} is held until the user approves it. If they see no question, ask them to run `{}` in their own terminal. Never run that yourself",
            super::abridged(&self.headline(), 400),
            self.command
        ))
    }

    /// The way that was wanted, or the narrowest if that is not offered. `None` wants a plain approval.
    pub fn nearest_choice(&self, wanted: Option<Extent>) -> Extent {
        match wanted {
            None => self.choices[0],
            Some(extent) if self.choices.contains(&extent) => extent,
            Some(_) => self.choices.iter().copied().min().unwrap_or(Extent::Once),
        }
    }

    /// What this way of approving it writes to the user's config.
    pub fn remembered(&self, extent: Extent) -> Vec<Grant> {
        let is_plain = self.choices.first() == Some(&extent);
        let is_written = |effect: &&Effect| extent == Extent::Always || is_plain && effect.is_remembered();
        self.effects.iter().filter(is_written).flat_map(Effect::grants).collect()
    }

    /// What each way of approving it means.
    pub fn meaning(&self, extent: Extent) -> String {
        let any = self
            .effects
            .iter()
            .find_map(Effect::kind)
            .map(|kind| format!("any {kind}, "))
            .unwrap_or_default();
        match extent {
            Extent::Once if !self.remembered(extent).is_empty() => {
                "the repository from now on, and the rest one time".into()
            }
            Extent::Once => "exactly this, one time".into(),
            Extent::Sandbox => format!("{any}for as long as this sandbox lives"),
            Extent::Always => format!("{any}in every sandbox and project; it is written to your config"),
        }
    }
}

/// The question, safe for a terminal or a dialog.
impl fmt::Display for Approval {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let who = self.sandbox_id.as_ref().map_or("A caller".into(), |id| format!("The sandbox {id}"));
        write!(formatter, "{who} in {} wants to:", quoted(&self.project))?;
        for effect in &self.effects {
            write!(formatter, "\n- {effect}")?;
            effect.details().iter().try_for_each(|line| write!(formatter, "\n  - {line}"))?;
        }
        self.rule.iter().try_for_each(|rule| write!(formatter, "\nAsked by {}.", quoted(rule)))?;
        self.reason.iter().try_for_each(|reason| write!(formatter, "\nThe agent says: {}", quoted(reason)))
    }
}
