//! The freezer stops every process for a while: for a pause, and so that a snapshot is of one moment.
//!
//! It uses signals, since few runtimes give the guest a cgroup to freeze. It is not a security boundary.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal};

use super::process_tree::commands;
use super::stats::Stat;
use crate::confine::capabilities::RaisedCapabilities;

/// How long to keep trying, for a process in a slow system call, or for processes that fork faster than they stop.
const FREEZE_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Freezer {
    guards: Cell<usize>,
    /// The processes that the freezer has stopped. A process that was stopped already is not listed, and stays stopped.
    stopped: RefCell<Vec<Pid>>,
}

/// Keeps the processes stopped. They resume when the last guard is dropped.
pub struct FreezeGuard(Rc<Freezer>);

impl Freezer {
    /// Stops every running command. A command that starts later runs as usual.
    pub async fn freeze(self: &Rc<Self>) -> FreezeGuard {
        self.guards.update(|guards| guards + 1);
        let guard = FreezeGuard(self.clone());
        let began = Instant::now();
        while self.stop_running() && began.elapsed() < FREEZE_TIMEOUT {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        guard
    }

    /// Stops the running processes, and returns false if there were none. Parents go first, so that no shell sees its
    /// job stop.
    fn stop_running(&self) -> bool {
        let _capabilities = RaisedCapabilities::raise();
        let mut stopped = self.stopped.borrow_mut();
        let mut running = commands();
        running.retain(|&pid| Stat::of(pid).is_some_and(|stat| stat.is_running));
        for &pid in &running {
            if rustix::process::kill_process(pid, Signal::STOP).is_ok() && !stopped.contains(&pid) {
                stopped.push(pid);
            }
        }
        !running.is_empty()
    }
}

impl Drop for FreezeGuard {
    fn drop(&mut self) {
        if self.0.guards.replace(self.0.guards.get() - 1) == 1 {
            let _capabilities = RaisedCapabilities::raise();
            for pid in self.0.stopped.take().into_iter().rev() {
                // The process may have been killed meanwhile.
                let _ = rustix::process::kill_process(pid, Signal::CONT);
            }
        }
    }
}
