//! Brings the user's edits in without a call, so that a dev server behind `expose` sees them.

use std::time::Duration;

use tokio::time::Instant;

use super::copy::WorkingCopy;
use super::sync;
use crate::api::Result;
use crate::gate::CallContext;

/// How often the kernel's queue of changes is read.
const INTERVAL: Duration = Duration::from_millis(150);
/// An editor saves in several steps, which should arrive as one edit.
const SAVE_TIME: Duration = Duration::from_millis(30);
/// Where the whole folder must be scanned, the pause is this many times as long as the scan, within the bounds below.
const PAUSE_PER_SCAN: u32 = 20;
const MIN_SCAN_PAUSE: Duration = Duration::from_millis(500);
const MAX_SCAN_PAUSE: Duration = Duration::from_secs(30);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(3);

/// What one check for the user's edits has come to.
pub struct Poll {
    /// Some file or folder was brought in.
    pub has_edits: bool,
    /// How long to wait before the next check.
    pub pause: Duration,
}

impl Poll {
    pub const IDLE: Self = Self { has_edits: false, pause: INTERVAL };
}

/// Brings in whatever the user has changed, unless the sandbox is paused.
pub async fn poll(copy: &WorkingCopy, context: &CallContext, is_paused: impl Fn() -> bool) -> Poll {
    if is_paused() || !may_be_behind(copy) {
        return Poll::IDLE;
    }
    tokio::time::sleep(SAVE_TIME).await;
    let began = Instant::now();
    // The next call tries again, and its notes tell of a failure that lasts.
    let after_failure =
        |_| Poll { has_edits: false, pause: scan_pause(began.elapsed()).max(PAUSE_AFTER_FAILURE) };
    catch_up(copy, context, is_paused).await.unwrap_or_else(after_failure)
}

/// Brings in whatever has changed, under the policy as it is now.
async fn catch_up(copy: &WorkingCopy, context: &CallContext, is_paused: impl Fn() -> bool) -> Result<Poll> {
    let mut state = copy.state.lock().await;
    let context = copy.context(context)?;
    sync::rebind(copy, &CallContext { request: context.with_current_policy()?, ..context }, &mut state)?;
    let began = Instant::now();
    let Some(view) = sync::view_to_follow(copy, &mut state).await? else { return Ok(Poll::IDLE) };
    // A mirror that is still unsure right after a scan gets no events, or its folder is being written without a break.
    let pause = if state.mirror.unchanged().is_some() { INTERVAL } else { scan_pause(began.elapsed()) };
    let has_edits = !state.has_seen(&view) && !is_paused() && sync::to_view(copy, &mut state, view).await?;
    Ok(Poll { has_edits, pause })
}

/// Checks the host folder with one read of the kernel's queue. It returns false while a call has the workspace.
fn may_be_behind(copy: &WorkingCopy) -> bool {
    copy.state.try_lock().is_ok_and(|state| {
        state.mirror.unchanged().is_none_or(|view| !state.has_seen(&view)) && state.absence().is_none()
    })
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
