//! Finds, or asks systemd for, a cgroup in which this daemon may create others.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use rustix::fs::Access;

use super::{Group, set};
use crate::util::program;

const CONTROLLERS: [&str; 3] = ["cpu", "memory", "pids"];
const BUSCTL_TIMEOUT: Duration = Duration::from_secs(60);
const SCOPE_TIMEOUT: Duration = Duration::from_secs(2);

/// The parent of every sandbox's cgroups.
pub struct Hierarchy(Group);

impl Hierarchy {
    /// Finds the parent cgroup. On v2 this may move the daemon into another cgroup, so it runs before the daemon has
    /// children.
    pub fn find() -> Self {
        let [cpu, memory, pids] = CONTROLLERS.map(|controller| own_cgroup(Some(controller)));
        if memory.is_some() {
            let usable = |folder: Option<PathBuf>| folder.filter(|folder| writable(folder));
            let cpu = cpu.filter(|folder| folder.join("cpu.cfs_quota_us").exists());
            return Self(Group {
                unified: false,
                cpu: usable(cpu),
                memory: usable(memory),
                pids: usable(pids),
            });
        }
        let parent = prepare_own_cgroup().or_else(|| enter_scope().and_then(|()| prepare_own_cgroup()));
        let [cpu, memory, pids] = CONTROLLERS.map(|controller| {
            parent
                .clone()
                .filter(|parent| set(parent, "cgroup.subtree_control", format!("+{controller}")).is_ok())
        });
        Self(Group { unified: true, cpu, memory, pids })
    }

    pub fn group(&self, name: &str) -> Group {
        self.0.child(name)
    }

    /// Explains why a controller is missing, and how to get it.
    pub fn remedy(&self) -> &'static str {
        if !self.0.unified {
            "this machine has cgroup v1, which gives an ordinary user no limits. Boot it with systemd.unified_cgroup_hierarchy=1"
        } else if self.0.folders().is_empty() {
            "Fumehood cannot reach a systemd user session. Install dbus-user-session, and run `sudo loginctl \
             enable-linger $USER`, then `fumehood shutdown`"
        } else {
            "systemd does not delegate that controller. Set `Delegate=cpu memory pids` with `sudo systemctl edit user@.service`"
        }
    }
}

fn writable(folder: &Path) -> bool {
    rustix::fs::access(folder, Access::WRITE_OK).is_ok()
}

/// Returns this process's v2 cgroup, if it can be made a parent. Only the root cgroup may hold both processes and
/// limited children, so anywhere else the daemon must be alone, and moves into a leaf.
fn prepare_own_cgroup() -> Option<PathBuf> {
    let own = own_cgroup(None).filter(|own| writable(own))?;
    if !own.join("cgroup.type").exists() {
        return Some(own);
    }
    let members = fs::read_to_string(own.join("cgroup.procs")).ok()?;
    if members.trim() != std::process::id().to_string() {
        return None;
    }
    let leaf = own.join("daemon");
    fs::create_dir_all(&leaf).and_then(|()| set(&leaf, "cgroup.procs", 0)).ok()?;
    Some(own)
}

/// Has systemd move this process into a delegated scope of its own. That also takes it out of the IDE's
/// scope, which is killed whole when the IDE closes. `busctl` is wherever systemd is.
fn enter_scope() -> Option<()> {
    let user = rustix::process::geteuid();
    let pid = std::process::id().to_string();
    let scope = format!("fumehood-{pid}.scope");
    let mut command = Command::new("busctl");
    command
        .args([if user.is_root() { "--system" } else { "--user" }, "--timeout=2", "call"])
        .args(["org.freedesktop.systemd1", "/org/freedesktop/systemd1", "org.freedesktop.systemd1.Manager"])
        .args(["StartTransientUnit", "ssa(sv)a(sa(sv))", &scope, "fail", "5"])
        .args(["PIDs", "au", "1", &pid])
        .args(["Delegate", "b", "true"])
        // Each sandbox has its own limit, and systemd's default would be shared by them all.
        .args(["TasksMax", "t", &u64::MAX.to_string()])
        .args(["Description", "s", "Fumehood's daemon and sandboxes"])
        .args(["CollectMode", "s", "inactive-or-failed", "0"])
        .env("XDG_RUNTIME_DIR", format!("/run/user/{}", user.as_raw()))
        .stdin(Stdio::null());
    program::output(&mut command, BUSCTL_TIMEOUT).ok().filter(|output| output.status.success())?;
    // The call only queues a job.
    let started = Instant::now();
    while !own_cgroup(None)?.ends_with(&scope) {
        if started.elapsed() > SCOPE_TIMEOUT {
            return None;
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    Some(())
}

/// Returns the folder of this process's cgroup: in a v1 controller's hierarchy, or else in the v2 hierarchy.
fn own_cgroup(controller: Option<&str>) -> Option<PathBuf> {
    let read = |file| fs::read_to_string(file).ok();
    locate(controller, &read("/proc/self/cgroup")?, &read("/proc/self/mountinfo")?)
}

fn locate(controller: Option<&str>, memberships: &str, mountinfo: &str) -> Option<PathBuf> {
    let lists = |list: &str| list.split(',').any(|item| item == controller.unwrap_or_default());
    let member = memberships.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        lists(controllers).then_some(Path::new(path))
    })?;
    // The last mount is the one on top.
    mountinfo.lines().rev().find_map(|line| {
        let (mount, source) = line.split_once(" - ")?;
        let (mount, source): (Vec<_>, Vec<_>) = (mount.split(' ').collect(), source.split(' ').collect());
        let fits = match source[..] {
            ["cgroup2", ..] => controller.is_none(),
            ["cgroup", _, options] => lists(options),
            _ => false,
        };
        let within =
            member.strip_prefix(mount.get(3)?).ok().filter(|within| fits && !within.starts_with(".."))?;
        Some(Path::new(mount.get(4)?).join(within))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_own_cgroup_is_found_on_v1_v2_and_in_a_container() {
        let mounts = "30 1 0:26 / /sys/fs/cgroup/unified rw shared:4 - cgroup2 cgroup2 rw\n\
                      31 1 0:27 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n\
                      32 1 0:28 / /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n\
                      33 1 0:29 /docker/1 /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory";
        let memberships = "4:cpuset:/\n3:cpu,cpuacct:/a:b\n2:memory:/docker/1/x\n0::/user.slice/app.scope";
        let found = |controller| locate(controller, memberships, mounts);
        assert_eq!(found(Some("cpu")), Some("/sys/fs/cgroup/cpu,cpuacct/a:b".into()));
        assert_eq!(found(Some("memory")), Some("/sys/fs/cgroup/memory/x".into()));
        assert_eq!(found(None), Some("/sys/fs/cgroup/unified/user.slice/app.scope".into()));
        assert_eq!(found(Some("pids")), None);
    }
}
