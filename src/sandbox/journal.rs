//! What happens in one sandbox after the gate: for the audit log, and for its recording.

use std::sync::Arc;

use super::processes::Process;
use super::recording::{Recorder, Step};
use crate::api::audit::{Event, Reported};
use crate::api::{self, SandboxId};
use crate::gate::{Gate, RequestContext};
use crate::wire::{MAX_STARTED, MAX_STARTED_LINE};

pub struct Journal {
    pub id: SandboxId,
    /// The context of whoever made the sandbox.
    pub creator: RequestContext,
    pub gate: Arc<Gate>,
    pub recorder: Option<Recorder>,
}

impl Journal {
    pub fn note(&self, event: Event) {
        self.gate.audit_log.record_best_effort(&self.creator, Some(&self.id), event);
    }

    /// Adds a step to the recording. The step is not even built unless the sandbox is recorded.
    pub fn record(&self, step: impl FnOnce() -> Step) {
        if let Some(recorder) = &self.recorder {
            recorder.add(step());
        }
    }

    pub fn record_input(&self, process: api::ProcessId, bytes: &[u8]) {
        if let Some(recorder) = &self.recorder {
            recorder.add_input(process, bytes);
        }
    }

    /// Records a command's end. `started` is the guest's word, and `approvals_met` is the sandbox's count by now.
    pub fn exited(&self, process: &Process, exit_code: i32, started: &[String], approvals_met: u64) {
        let api::ProcessInfo { process_id, timed_out, duration_ms, .. } = process.describe();
        let processes = started.iter().take(MAX_STARTED).map(|line| marked_if_cut(line)).collect();
        let reported = Reported { exit_code, processes };
        self.note(Event::Exited {
            call: process.call,
            process: process_id,
            timed_out,
            duration_ms,
            reported,
        });
        let met_approval = approvals_met > process.approvals_met_before;
        self.record(|| Step::Exit { process: process_id, exit_code, met_approval });
    }

    pub fn ended(&self, cause: &str) {
        self.gate.queue.close(&self.id);
        let recording =
            self.recorder.as_ref().and_then(|recorder| recorder.close(self.creator.policy.replay_days));
        self.note(Event::Ended { cause: cause.into(), recording });
    }
}

/// The guest sends only the start of a long line. The mark lets the redactor find a secret that was cut in two.
fn marked_if_cut(line: &str) -> String {
    if line.len() < MAX_STARTED_LINE {
        return line.into();
    }
    format!("{}…", line[..line.floor_char_boundary(MAX_STARTED_LINE)].trim_end_matches('\u{fffd}'))
}
