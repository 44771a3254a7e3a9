//! Makes system calls of a world's own daemon fail, with `strace`.

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use rustix::process::Pid;

use super::World;

/// Tampers with the daemon's threads, and with the processes that it starts meanwhile, until it is dropped.
pub struct Strace {
    tracer: Child,
    trace: PathBuf,
}

impl Strace {
    /// Returns whether `strace` is installed, and may attach to a process that it has not started.
    pub fn is_possible() -> bool {
        let mut sleeper = Command::new("sleep").arg("60").spawn().unwrap();
        let attached = Self::start(Command::new("strace"), Pid::from_child(&sleeper), "/dev/null".into());
        let _ = sleeper.kill().and_then(|()| sleeper.wait());
        attached.is_some()
    }

    /// Has these system calls tampered with, in the words of `strace --inject`, such as `error=EIO:when=3`. Each thread counts its
    /// own calls. If there are `files`, only calls on those count.
    pub fn inject(world: &World, calls: &str, tampering: &str, files: &[PathBuf]) -> Self {
        let mut command = world.command("strace");
        command.arg(format!("--trace={calls}")).arg(format!("--inject={calls}:{tampering}"));
        for file in files {
            command.arg("--trace-path").arg(file);
        }
        Self::start(command, world.daemon().unwrap(), world.home.with_file_name("trace"))
            .expect("strace attaches")
    }

    fn start(mut command: Command, process: Pid, trace: PathBuf) -> Option<Self> {
        command.args(["--follow-forks", "--decode-fds=path", "--string-limit=0"]);
        command.arg(format!("--attach={process}")).arg("--output").arg(&trace);
        let mut strace = Self { tracer: command.stderr(Stdio::piped()).spawn().ok()?, trace };
        // The pipe stays open, since `strace` announces each later thread there too.
        let mut said = BufReader::new(strace.tracer.stderr.as_mut()?).lines();
        said.any(|line| line.is_ok_and(|line| line.contains("attached"))).then_some(strace)
    }

    /// Returns the lines of the trace that show a failed call or a killed process.
    pub fn injected(&self) -> Vec<String> {
        let trace = std::fs::read_to_string(&self.trace).unwrap();
        let is_injected = |line: &&str| line.ends_with("(INJECTED)") || line.ends_with("= ?");
        trace.lines().filter(is_injected).map(str::to_owned).collect()
    }
}

impl Drop for Strace {
    fn drop(&mut self) {
        // The kernel then lets go of every process. Asked to do that itself, `strace` hangs on a daemon that is dying.
        let _ = self.tracer.kill().and_then(|()| self.tracer.wait());
    }
}
