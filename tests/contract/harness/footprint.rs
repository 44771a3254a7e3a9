//! Measures the host resources that a world's daemon holds.

use std::fs;

use rustix::process::Pid;

use super::{World, docker, eventually, setting};

impl World {
    /// Returns the ids of all the world's machines, pooled ones included.
    pub fn machines(&self) -> Vec<String> {
        let folders = fs::read_dir(self.state.join("sandboxes")).into_iter().flatten().flatten();
        let mut ids = Vec::from_iter(folders.map(|folder| folder.file_name().into_string().unwrap()));
        if let Some(engine) = setting("DOCKER").filter(|_| self.target.runtime.starts_with("docker")) {
            let filter = format!("label=fumehood.state={}", self.state.display());
            let listing = docker(
                &engine,
                &["ps", "-a", "--filter", &filter, "--format", r#"{{.Label "fumehood.sandbox"}}"#],
            );
            ids.extend(listing.lines().map(str::to_owned));
        }
        let pods = self.namespace.iter().flat_map(|own| own.names("pods"));
        ids.extend(pods.map(|name| name.replace("fumehood-sb-", "sb_")));
        ids
    }

    /// Waits until exactly one machine is not among `known`, and returns its id.
    #[track_caller]
    pub fn pooled_machine(&self, known: &[&str]) -> String {
        let others = || Vec::from_iter(self.machines().into_iter().filter(|id| !known.contains(&&**id)));
        eventually("there is one pooled machine", || others().len() == 1);
        others().remove(0)
    }

    /// Waits until no process, folder, cgroup or mount is left of any sandbox in the audit log.
    #[track_caller]
    pub fn assert_no_sandbox_is_left(&self) {
        let log = fs::read_to_string(self.state.join("audit/current.jsonl")).unwrap();
        let is_ours = |line: &&str| {
            let id = line.match_indices("sb_").map(|(at, _)| line[at..].split(['/', ' ']).next().unwrap());
            id.take(1).any(|id| log.contains(id))
        };
        let script =
            "find /sys/fs/cgroup -name 'fumehood-sb_*' || true; grep -sh sb_ /proc/[0-9]*/mountinfo || true";
        eventually("no folder is left", || self.machines().is_empty());
        eventually("no cgroup or mount is left", || !self.sh(script).lines().any(|line| is_ours(&line)));
        eventually("no process is left", || self.children_of_daemon().is_empty());
    }

    pub fn daemon_descriptors(&self) -> usize {
        fs::read_dir(format!("/proc/{}/fd", self.daemon().unwrap())).unwrap().count()
    }

    /// Returns a figure from the daemon's `/proc/PID/status`, such as `RssAnon`.
    pub fn daemon_kilobytes(&self, name: &str) -> usize {
        let status = fs::read_to_string(format!("/proc/{}/status", self.daemon().unwrap())).unwrap();
        status
            .lines()
            .find_map(|line| line.strip_prefix(name)?.split_whitespace().nth(1)?.parse().ok())
            .unwrap()
    }

    /// Returns the process ids of an embedded sandbox's shim and guest, while they run.
    pub fn shim_and_guest(&self, id: &str) -> Option<[Pid; 2]> {
        self.children_of_daemon().into_iter().find_map(|shim| {
            let guest = super::world::children_of(shim).pop()?;
            fs::read_to_string(format!("/proc/{guest}/mountinfo")).ok()?.contains(id).then_some([shim, guest])
        })
    }
}
