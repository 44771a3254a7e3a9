//! A world whose home, with the project and the state folder, is on a small file system that a test may fill.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use serde_json::Value;

use super::{Mcp, World, binary, succeed};

/// This leaves over 256 MiB beside the tables of ext4, so that the daemon holds its whole reserve.
const SIZE: &str = "300M";

/// The file system is mounted in a private namespace, so only the commands that this type runs can see it.
pub struct SmallDisk<'a> {
    world: &'a World,
    /// It keeps the namespace until its input closes.
    holder: Child,
}

impl<'a> SmallDisk<'a> {
    pub fn tmpfs(world: &'a World) -> Self {
        Self::mount(world, &format!("mount -t tmpfs -o size={SIZE} none disk"))
    }

    /// Only root can mount this. None of its blocks are kept for root, so that it is full for the daemon too.
    pub fn ext4(world: &'a World) -> Self {
        Self::mount(
            world,
            &format!("/usr/sbin/mkfs.ext4 -q -b 4096 -m 0 image {SIZE} >/dev/null; mount -o loop image disk"),
        )
    }

    fn mount(world: &'a World, mount: &str) -> Self {
        let own_user: &[_] = if is_root() { &["-m"] } else { &["-cm", "--keep-caps"] };
        let script =
            format!("cd ~/..; mkdir disk; {mount}; cp -a home/. disk; mount --bind disk home; echo; read _");
        let mut command = world.command("unshare");
        command.args(own_user).args(["sh", "-ec", &script]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut holder = command.spawn().unwrap();
        assert!(
            BufReader::new(holder.stdout.take().unwrap()).lines().next().is_some(),
            "nothing was mounted"
        );
        Self { world, holder }
    }

    fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let own_user: &[_] = if is_root() { &[] } else { &["--user", "--preserve-credentials"] };
        let mut command = self.world.command("nsenter");
        command.args(["--mount", "--target", &self.holder.id().to_string()]).args(own_user);
        command.args(["env", "--chdir"]).arg(&self.world.project).arg(program);
        command
    }

    /// Returns a Fumehood command that is ended if it hangs.
    fn fumehood(&self, arguments: &[&str]) -> Command {
        let mut command = self.command("timeout");
        command.arg("50").arg(binary()).args(arguments);
        command
    }

    pub fn mcp(&self) -> Mcp {
        Mcp::start(self.command(binary()).arg("mcp"))
    }

    /// Runs a script in the project, with the state folder in `$STATE`. The script must succeed.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        succeed(self.command("sh").args(["-ec", script]).env("STATE", &self.world.state))
    }

    #[track_caller]
    pub fn cli_ok(&self, arguments: &[&str]) -> String {
        succeed(&mut self.fumehood(arguments))
    }

    #[track_caller]
    pub fn cli_json(&self, arguments: &[&str]) -> Value {
        serde_json::from_str(&self.cli_ok(&[arguments, &["--json"]].concat())).unwrap()
    }

    /// Runs a Fumehood command that must fail, and returns its stderr.
    #[track_caller]
    pub fn cli_err(&self, arguments: &[&str]) -> String {
        let output = self.fumehood(arguments).output().unwrap();
        assert_eq!(output.status.code(), Some(1), "{output:?}");
        String::from_utf8(output.stderr).unwrap()
    }

    /// Takes all the free room, with the file `~/filler`.
    pub fn fill(&self) {
        self.sh("room=$(df --output=avail -B1 . | tail -n 1); touch ~/filler
            fallocate -o $(stat -c %s ~/filler) -l $((room - 1000000)) ~/filler 2>/dev/null || true
            for size in 64k 1k; do ! dd if=/dev/zero bs=$size 2>/dev/null >>~/filler; sync ~/filler; done");
    }

    pub fn free_megabytes(&self) -> u64 {
        self.sh("df --output=avail -B1 . | tail -n 1").trim().parse::<u64>().unwrap() >> 20
    }

    /// Returns what the daemon's reserve takes up.
    pub fn reserved_megabytes(&self) -> u64 {
        self.sh("stat -c %b $STATE/reserve").trim().parse::<u64>().unwrap() >> 11
    }
}

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

impl Drop for SmallDisk<'_> {
    fn drop(&mut self) {
        let _ = self.fumehood(&["shutdown"]).output();
        let log = self.command("cat").arg(self.world.state.join("daemon.log")).output();
        let log = log.map(|log| String::from_utf8_lossy(&log.stdout).into_owned()).unwrap_or_default();
        let _ = self.holder.wait();
        if std::thread::panicking() {
            eprintln!("the daemon's log:\n{log}");
        } else {
            assert!(!log.contains("panicked"), "{log}");
        }
    }
}
