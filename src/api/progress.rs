//! The progress reports that a slow call sends before its result.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Approval;

/// A report on the progress of a slow call.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Progress {
    /// A step has done so many bytes of its total. The total is zero if it is not known.
    Step { what: String, done: u64, total: u64 },
    /// A line of a build's output.
    Line(String),
    /// The call waits for the user to answer this request.
    #[serde(rename = "Asking")]
    AwaitingApproval(Box<Approval>),
}

impl fmt::Display for Progress {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Step { what, total: 0, .. } | Self::Line(what) => what.fmt(formatter),
            Self::AwaitingApproval(approval) => {
                write!(formatter, "waiting for approval to {}: {}", approval.headline(), approval.command)
            }
            Self::Step { what, done, total } => {
                write!(formatter, "{what}, {} of {} MB", done >> 20, total.div_ceil(1 << 20))
            }
        }
    }
}
