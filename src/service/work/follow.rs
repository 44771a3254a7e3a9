//! Bringing the user's edits in without a call, so that a dev server behind `expose` sees them.
//!
//! It takes no lease, so the sandbox still expires, and it never wakes a paused sandbox.

use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::time::Instant;

use super::{Work, sync};
use crate::api::{Result, WorkspaceMode};
use crate::service::sandbox::Sandbox;
use crate::service::{Context, Service, lasting};

/// How often the kernel's queue of changes is read.
const INTERVAL: Duration = Duration::from_millis(150);
/// An editor saves in several steps, which should arrive as one edit.
const SAVE_TIME: Duration = Duration::from_millis(30);
/// Where the whole folder must be scanned, the pause is this many times as long as the scan, within the bounds below.
const PAUSE_PER_SCAN: u32 = 20;
const MIN_SCAN_PAUSE: Duration = Duration::from_millis(500);
const MAX_SCAN_PAUSE: Duration = Duration::from_secs(30);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(3);

impl Service {
    /// Follows the user's edits until the sandbox ends. A mounted folder has them already.
    pub(in crate::service) fn follow_edits(self: &Arc<Self>, context: &Context, sandbox: &Arc<Sandbox>) {
        if sandbox.work.as_ref().is_some_and(|work| work.mode != WorkspaceMode::Mount) {
            sandbox.guest.tasks().spawn(self.clone().follow(context.detached(), Arc::downgrade(sandbox)));
        }
    }

    async fn follow(self: Arc<Self>, context: Context, sandbox: Weak<Sandbox>) {
        let mut pause = INTERVAL;
        loop {
            tokio::time::sleep(pause).await;
            let Some(sandbox) = sandbox.upgrade() else { return };
            let Some(work) = &sandbox.work else { return };
            if sandbox.is_paused() || !may_be_behind(work) {
                pause = INTERVAL;
                continue;
            }
            tokio::time::sleep(SAVE_TIME).await;
            let began = Instant::now();
            // The next call tries again, and its notes tell of a failure that lasts.
            pause = self
                .catch_up(&context, &sandbox, work)
                .await
                .unwrap_or_else(|_| scan_pause(began.elapsed()).max(PAUSE_AFTER_FAILURE));
        }
    }

    /// Brings in whatever has changed, under the policy as it is now. Returns how long to wait before the next check.
    async fn catch_up(&self, context: &Context, sandbox: &Sandbox, work: &Work) -> Result<Duration> {
        let mut state = work.state.lock().await;
        let context = context.within(&sandbox.info.project)?;
        self.rebind(&Context { asker: context.afresh()?, ..context }, &mut state)?;
        let began = Instant::now();
        let view = sync::current(sandbox, work, &state).await?;
        // A mirror that is still unsure right after a scan gets no events, or its folder is being written without a break.
        let pause = if state.mirror.unchanged().is_some() { INTERVAL } else { scan_pause(began.elapsed()) };
        if !view.tree().is(&state.seen) && !sandbox.is_paused() {
            let has_edits = sync::to_view(sandbox, work, &mut state, view).await?;
            drop(state);
            if has_edits {
                lasting::note_exchange(sandbox).await;
            }
        }
        Ok(pause)
    }
}

/// This costs one read of the kernel's queue. It is false while a call has the workspace.
fn may_be_behind(work: &Work) -> bool {
    work.state
        .try_lock()
        .is_ok_and(|state| state.mirror.unchanged().is_none_or(|view| !view.tree().is(&state.seen)))
}

fn scan_pause(scan: Duration) -> Duration {
    (scan * PAUSE_PER_SCAN).clamp(MIN_SCAN_PAUSE, MAX_SCAN_PAUSE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_scan_is_repeated_more_rarely() {
        let pauses = [1, 100, 60_000].map(|scan| scan_pause(Duration::from_millis(scan)).as_millis());
        assert_eq!(pauses, [500, 2000, 30_000]);
    }
}
