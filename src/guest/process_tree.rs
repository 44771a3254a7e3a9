//! Finding all that a command started.
//!
//! Process groups, sessions and parent links are all shed by an ordinary daemon, and a cgroup for each command needs
//! rights that many runtimes lack. So each command gets its own huge `RLIMIT_RSS`. Linux ignores that limit, yet hands
//! it down through every fork and exec, so it serves as a tag.

use std::collections::HashSet;
use std::fs::File;
use std::io::Read;

use rustix::process::{Pid, Resource, Signal, WaitId, WaitIdOptions};

use crate::confine::capabilities::RaisedCapabilities;
use crate::wire;

/// How many sweeps of the process table a kill makes before it gives up on processes that fork faster than they die.
const MAX_SWEEPS: usize = 200;

/// All the processes that one command has started, known by their tag.
#[derive(Clone, Copy)]
pub struct ProcessTree(u64);

impl ProcessTree {
    pub fn of(pid: wire::Pid) -> Self {
        let ceiling = rustix::process::getrlimit(Resource::Rss).maximum.unwrap_or(1 << 60);
        Self(ceiling.saturating_sub(1 + u64::from(pid)))
    }

    /// Returns the tree that a process belongs to.
    pub fn around(member: Pid) -> Option<Self> {
        tag_of(member).map(Self)
    }

    /// Returns the resource limit that marks a process as a member.
    pub fn tag(self) -> (Resource, u64) {
        (Resource::Rss, self.0)
    }

    /// Signals every member once. While the `leader` lives, all processes of its session count as members too.
    pub fn signal(self, leader: Option<Pid>, signal: Signal) {
        let (mut signalled, _capabilities) = (HashSet::new(), RaisedCapabilities::raise());
        for _ in 0..MAX_SWEEPS {
            let before = signalled.len();
            for pid in all_pids() {
                let related = tag_of(pid) == Some(self.0)
                    || leader.is_some_and(|leader| rustix::process::getsid(Some(pid)) == Ok(leader));
                if related && signalled.insert(pid) {
                    // The process may have ended.
                    let _ = rustix::process::kill_process(pid, signal);
                }
            }
            // Only a kill chases new children: after any other signal they may be the clean-up.
            if signal != Signal::KILL || signalled.len() == before {
                return;
            }
        }
    }
}

/// Reads a process's tag, which is its hard limit. /proc shows it for another user's process too, which `prlimit` would
/// not.
fn tag_of(pid: Pid) -> Option<u64> {
    let limits = std::fs::read_to_string(format!("/proc/{pid}/limits")).ok()?;
    limits
        .lines()
        .find_map(|line| line.strip_prefix("Max resident set")?.split_whitespace().nth(1)?.parse().ok())
}

/// Lists the start of each command line in a leader's session.
pub fn session_command_lines(leader: Pid) -> impl Iterator<Item = String> {
    let line = |pid| {
        let mut line = Vec::new();
        File::open(format!("/proc/{pid}/cmdline"))
            .ok()?
            .take(wire::MAX_STARTED_LINE as u64)
            .read_to_end(&mut line)
            .ok()?;
        Some(String::from_utf8_lossy(&line).replace('\0', " ").trim_end().to_owned())
            .filter(|line| !line.is_empty())
    };
    all_pids()
        .into_iter()
        .filter(move |&pid| rustix::process::getsid(Some(pid)) == Ok(leader))
        .filter_map(line)
}

pub fn all_pids() -> Vec<Pid> {
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)).collect()
}

/// Returns the id of every process but the guest.
pub fn commands() -> Vec<Pid> {
    // Each command descends from the guest, and asking whether it has children is far quicker than reading /proc.
    let look = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    if matches!(rustix::process::waitid(WaitId::All, look), Err(rustix::io::Errno::CHILD)) {
        return Vec::new();
    }
    all_pids().into_iter().filter(|pid| !pid.is_init()).collect()
}

/// Makes the kernel's OOM killer pick the largest command, and never the guest. A new command cannot ask for that
/// itself, being undumpable until its exec. So on a busy machine it may have children by now, which have not inherited
/// the score.
pub fn prefer_for_oom_kill(leader: Pid) {
    const MOST: usize = 256;
    let mut pending = vec![leader.to_string()];
    for _ in 0..MOST {
        let Some(pid) = pending.pop() else { return };
        // The process may have ended already.
        let _ = std::fs::write(format!("/proc/{pid}/oom_score_adj"), "1000");
        let children =
            std::fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap_or_default();
        pending.extend(children.split_whitespace().map(String::from));
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn a_child_that_came_first_is_preferred_for_the_oom_kill_too() {
        let mut shell = Command::new("sh");
        shell.args(["-c", "exec 3<&0; cat <&3 & echo $!; wait"]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut shell = shell.spawn().unwrap();
        let child = BufReader::new(shell.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();
        prefer_for_oom_kill(Pid::from_child(&shell));
        let score = std::fs::read_to_string(format!("/proc/{child}/oom_score_adj"));
        shell.wait().unwrap();
        assert_eq!(score.unwrap(), "1000\n");
    }
}
