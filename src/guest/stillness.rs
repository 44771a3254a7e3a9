//! Stopping every process for a while: for a pause, and so that a snapshot is of one moment.
//!
//! It goes by signals, since few runtimes give the agent a cgroup to freeze. It is no wall.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal};

use super::family::commands;
use super::vitals::Stat;
use crate::confine::powers::Power;

/// For a process in the middle of a slow system call, or a family that forks faster than it stops.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Stillness {
    holds: Cell<usize>,
    /// Not those that were stopped already, which stay so.
    stopped: RefCell<Vec<Pid>>,
}

/// When the last is dropped, the processes go on.
pub struct Hold(Rc<Stillness>);

impl Stillness {
    /// A command that starts later runs as usual.
    pub async fn hold(self: &Rc<Self>) -> Hold {
        self.holds.update(|holds| holds + 1);
        let (hold, began) = (Hold(self.clone()), Instant::now());
        while self.stop_the_moving() && began.elapsed() < PATIENCE {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        hold
    }

    /// False if there were none. Parents go first, so that no shell sees its job stop.
    fn stop_the_moving(&self) -> bool {
        let (_power, mut stopped) = (Power::raise(), self.stopped.borrow_mut());
        let mut moving = commands();
        moving.retain(|&pid| Stat::of(pid).is_some_and(|stat| stat.is_moving));
        for &pid in &moving {
            if rustix::process::kill_process(pid, Signal::STOP).is_ok() && !stopped.contains(&pid) {
                stopped.push(pid);
            }
        }
        !moving.is_empty()
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if self.0.holds.replace(self.0.holds.get() - 1) == 1 {
            let _power = Power::raise();
            for pid in self.0.stopped.take().into_iter().rev() {
                let _ = rustix::process::kill_process(pid, Signal::CONT);
            }
        }
    }
}
