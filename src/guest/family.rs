//! Finding all that a command started.
//!
//! Process groups, sessions and parent links are all shed by an ordinary daemon, and a cgroup for each
//! command needs rights that many runtimes lack. So each command gets its own huge `RLIMIT_RSS`. Linux
//! ignores that limit, yet hands it down through every fork and exec, which makes it a surname.

use std::collections::HashSet;
use std::fs::File;
use std::io::Read;

use rustix::process::{Pid, Resource, Signal, WaitId, WaitIdOptions};

use crate::wire;

/// Sweeps of the process table before a kill gives up on a family that forks faster than it dies.
const MAX_SWEEPS: usize = 200;

#[derive(Clone, Copy)]
pub struct Family(u64);

impl Family {
    pub fn of(pid: wire::Pid) -> Self {
        let ceiling = rustix::process::getrlimit(Resource::Rss).maximum.unwrap_or(1 << 60);
        Self(ceiling.saturating_sub(1 + u64::from(pid)))
    }

    pub fn surname(self) -> (Resource, u64) {
        (Resource::Rss, self.0)
    }

    /// Signals every member once. While the `leader` lives, its whole session counts as family too.
    pub fn signal(self, leader: Option<Pid>, signal: Signal) {
        let mut signalled = HashSet::new();
        for _ in 0..MAX_SWEEPS {
            let before = signalled.len();
            for pid in everyone() {
                let related = surname(pid) == Some(self.0)
                    || leader.is_some_and(|leader| rustix::process::getsid(Some(pid)) == Ok(leader));
                if related && signalled.insert(pid) {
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

/// The hard limit. /proc shows it for another user's process too, which `prlimit` would not.
fn surname(pid: Pid) -> Option<u64> {
    let limits = std::fs::read_to_string(format!("/proc/{pid}/limits")).ok()?;
    limits
        .lines()
        .find_map(|line| line.strip_prefix("Max resident set")?.split_whitespace().nth(1)?.parse().ok())
}

/// The start of each command line in a leader's session.
pub fn session(leader: Pid) -> impl Iterator<Item = String> {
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
    everyone()
        .into_iter()
        .filter(move |&pid| rustix::process::getsid(Some(pid)) == Ok(leader))
        .filter_map(line)
}

pub fn everyone() -> Vec<Pid> {
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)).collect()
}

/// All but the agent.
pub fn commands() -> Vec<Pid> {
    // Each descends from it, and asking is far quicker than reading /proc.
    let look = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    if matches!(rustix::process::waitid(WaitId::All, look), Err(rustix::io::Errno::CHILD)) {
        return Vec::new();
    }
    everyone().into_iter().filter(|pid| !pid.is_init()).collect()
}

/// When memory ends, the kernel is to pick the largest command, and never the agent. A new one cannot ask for that
/// itself, being undumpable until its exec. So on a busy machine it may have children by now, who have not inherited it.
pub fn offer_up(leader: Pid) {
    const MOST: usize = 256;
    let mut pending = vec![leader.to_string()];
    for _ in 0..MOST {
        let Some(pid) = pending.pop() else { return };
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
    fn a_child_that_came_first_is_offered_up_too() {
        let mut shell = Command::new("sh");
        shell.args(["-c", "exec 3<&0; cat <&3 & echo $!; wait"]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut shell = shell.spawn().unwrap();
        let child = BufReader::new(shell.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();
        offer_up(Pid::from_child(&shell));
        let score = std::fs::read_to_string(format!("/proc/{child}/oom_score_adj"));
        shell.wait().unwrap();
        assert_eq!(score.unwrap(), "1000\n");
    }
}
