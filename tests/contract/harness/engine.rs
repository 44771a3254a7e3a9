//! Docker daemons that a test may misconfigure and restart.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal};
use serde_json::{Value, json};

use super::world::succeed;
use super::{Mcp, World, eventually};

/// Runs a `docker` command that must succeed, and returns its output.
#[track_caller]
pub fn docker(socket: &Path, arguments: &[&str]) -> String {
    succeed(client(socket).args(arguments)).trim_end().into()
}

fn client(socket: &Path) -> Command {
    let mut command = Command::new("docker");
    command.env_clear().env("PATH", "/usr/bin:/usr/local/bin").env("DOCKER_CONFIG", "/nonexistent");
    command.env("DOCKER_HOST", format!("unix://{}", socket.display()));
    command
}

/// A private `dockerd`, which has no bridge and leaves the firewall alone.
pub struct OwnEngine {
    pub socket: PathBuf,
    folder: PathBuf,
    process: Child,
}

impl OwnEngine {
    pub fn is_possible() -> bool {
        rustix::process::geteuid().is_root() && Path::new("/usr/sbin/dockerd").exists()
    }

    pub fn start(world: &World, runtimes: Value) -> Self {
        let folder = world.home.with_file_name("e");
        let socket = folder.join("docker.sock");
        let settings = json!({
            "hosts": [format!("unix://{}", socket.display())], "pidfile": folder.join("pid"),
            "data-root": folder.join("data"), "exec-root": folder.join("run"),
            "bridge": "none", "iptables": false, "ip-forward": false, "ip-masq": false,
            "runtimes": runtimes,
        });
        world.write(folder.join("daemon.json"), settings.to_string());
        let engine = Self { process: spawn(&folder), socket, folder };
        engine.await_answer();
        engine
    }

    pub fn restart(&mut self) {
        self.stop();
        self.process = spawn(&self.folder);
        self.await_answer();
    }

    pub fn fumehood(&self, world: &World) -> Command {
        let mut command = world.fumehood();
        command.env("DOCKER_HOST", format!("unix://{}", self.socket.display()));
        command
    }

    pub fn mcp(&self, world: &World) -> Mcp {
        Mcp::start(self.fumehood(world).arg("mcp"))
    }

    pub fn containers(&self) -> String {
        docker(&self.socket, &["ps", "--all", "--format", "{{.Names}}"])
    }

    fn await_answer(&self) {
        eventually("the engine answers", || {
            client(&self.socket).arg("ps").output().unwrap().status.success()
        });
    }

    fn stop(&mut self) {
        let _ = rustix::process::kill_process(Pid::from_child(&self.process), Signal::TERM);
        let _ = self.process.wait();
    }
}

/// Starts `dockerd` in a mount namespace of its own, so that its mounts end with it.
fn spawn(folder: &Path) -> Child {
    let mut command = Command::new("unshare");
    command.args(["--mount", "/usr/sbin/dockerd", "--config-file"]).arg(folder.join("daemon.json"));
    command.env_clear().env("PATH", "/usr/sbin:/usr/bin").process_group(0);
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap()
}

impl Drop for OwnEngine {
    fn drop(&mut self) {
        self.stop();
    }
}
