//! Runs a program on the host, such as git or a credential helper, and never for longer than a timeout.

use std::io::{self, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStderr, ChildStdin, ChildStdout, Command, Output, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process_group};

/// The most that is kept of a program's standard error.
const MAX_STDERR: u64 = 1 << 20;
/// How long standard error may stay open after the exit. A program may leave a daemon behind that has it too.
const STDERR_TIMEOUT: Duration = Duration::from_millis(500);

/// A running program. It is killed, with all that it has started, at its timeout or when this is dropped.
pub struct Program {
    child: Child,
    timeout: Duration,
    orders: mpsc::Sender<Order>,
    /// Returns whether the timeout came.
    timer: Option<std::thread::JoinHandle<bool>>,
}

/// What the thread that times a program is told.
enum Order {
    Kill,
    Spare,
}

impl Program {
    /// Starts a program with piped output. The caller chooses its standard input.
    pub fn spawn(command: &mut Command, timeout: Duration) -> io::Result<Self> {
        let child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0).spawn()?;
        let group = Pid::from_child(&child);
        let (orders, received) = mpsc::channel();
        let timer = std::thread::spawn(move || {
            let order = received.recv_timeout(timeout);
            if !matches!(order, Ok(Order::Spare)) {
                // The group may have ended by itself.
                kill_process_group(group, Signal::KILL).ok();
            }
            order.is_err()
        });
        Ok(Self { child, timeout, orders, timer: Some(timer) })
    }

    /// Takes the program's standard input, if the caller has asked for a pipe.
    pub fn take_stdin(&mut self) -> Option<ChildStdin> {
        self.child.stdin.take()
    }

    /// Takes the program's standard output, for a caller that reads it as it comes.
    pub fn take_stdout(&mut self) -> Option<ChildStdout> {
        self.child.stdout.take()
    }

    /// Writes `input` to a piped standard input, and waits for the end. Output past `max_stdout` bytes is not read.
    pub fn finish(mut self, input: &[u8], max_stdout: u64) -> io::Result<Output> {
        let stdin = self.take_stdin();
        let stdout = self.take_stdout();
        let stderr = read_in_background(self.child.stderr.take());
        let stdout = std::thread::scope(|scope| {
            // A program may exit without reading its input.
            stdin.map(|mut stdin| scope.spawn(move || stdin.write_all(input)));
            read_start(stdout, max_stdout)
        });
        let status = self.child.wait()?;
        if self.stop_timer(Order::Spare) {
            let cause = format!("it did not finish within {}", humantime::format_duration(self.timeout));
            return Err(io::Error::new(io::ErrorKind::TimedOut, cause));
        }
        let stderr = std::iter::from_fn(|| stderr.recv_timeout(STDERR_TIMEOUT).ok()).flatten().collect();
        Ok(Output { status, stdout: stdout?, stderr })
    }

    /// Does as [`Self::finish`] on another thread. Dropping the future kills the program.
    pub async fn finish_async(self, input: Vec<u8>, max_stdout: u64) -> io::Result<Output> {
        let _kill_if_cancelled = KillOnDrop(self.orders.clone());
        super::tasks::blocking(move || Ok(self.finish(&input, max_stdout))).await.map_err(io::Error::other)?
    }

    /// Returns whether the timeout had come.
    fn stop_timer(&mut self, order: Order) -> bool {
        // The timer has gone if the timeout has come.
        self.orders.send(order).ok();
        self.timer.take().is_some_and(|timer| timer.join().unwrap_or_default())
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        if self.timer.is_some() {
            self.stop_timer(Order::Kill);
            self.child.wait().ok();
        }
    }
}

struct KillOnDrop(mpsc::Sender<Order>);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        // The timer has gone if the program has finished.
        self.0.send(Order::Kill).ok();
    }
}

fn read_start(pipe: Option<impl Read>, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    pipe.map(|pipe| pipe.take(limit).read_to_end(&mut bytes)).transpose()?;
    Ok(bytes)
}

/// Reads a pipe to its end, and passes its first bytes on as they come.
fn read_in_background(pipe: Option<ChildStderr>) -> mpsc::Receiver<Vec<u8>> {
    let (chunks, received) = mpsc::channel();
    std::thread::spawn(move || {
        let mut start = pipe?.take(MAX_STDERR);
        let mut buffer = [0; 8192];
        while let count @ 1.. = start.read(&mut buffer).ok()? {
            chunks.send(buffer[..count].to_vec()).ok()?;
        }
        io::copy(&mut start.into_inner(), &mut io::sink()).ok()
    });
    received
}

/// Runs a program to its end, and returns all its output. The caller chooses its standard input.
pub fn output(command: &mut Command, timeout: Duration) -> io::Result<Output> {
    Program::spawn(command, timeout)?.finish(&[], u64::MAX)
}

/// Does as [`output`] on another thread. Dropping the future kills the program.
pub async fn output_async(command: &mut Command, timeout: Duration) -> io::Result<Output> {
    Program::spawn(command, timeout)?.finish_async(Vec::new(), u64::MAX).await
}

/// Returns a command that runs Fumehood. On Linux it is this very program, even if an upgrade has replaced its file.
pub fn this_program() -> io::Result<Command> {
    let program = if cfg!(target_os = "linux") { "/proc/self/exe".into() } else { std::env::current_exe()? };
    let mut command = Command::new(program);
    command.arg0("fumehood");
    Ok(command)
}

#[cfg(test)]
mod tests {
    use super::*;

    const LONG: Duration = Duration::from_secs(600);

    fn shell(script: &str) -> Command {
        let mut command = Command::new("sh");
        command.args(["-c", script]).stdin(Stdio::piped());
        command
    }

    #[test]
    fn large_input_and_output_pass_without_a_deadlock() {
        let input = vec![b'x'; 1 << 20];
        let program = Program::spawn(&mut shell("head -c 2000000 /dev/zero >&2; cat; exit 3"), LONG).unwrap();
        let output = program.finish(&input, u64::MAX).unwrap();
        assert_eq!((output.status.code(), output.stderr.len()), (Some(3), 1 << 20));
        assert!(output.stdout == input);
    }

    #[test]
    fn a_timeout_kills_the_children_that_hold_the_output_open() {
        let error = output(&mut shell("sleep 900 & sleep 900"), Duration::from_millis(50)).unwrap_err();
        assert_eq!(error.to_string(), "it did not finish within 50ms");
    }

    #[test]
    fn a_daemon_that_keeps_standard_error_open_is_not_waited_for() {
        let output = output(&mut shell("sleep 900 >/dev/null & echo $!; echo said >&2"), LONG).unwrap();
        let daemon =
            Pid::from_raw(String::from_utf8(output.stdout).unwrap().trim().parse().unwrap()).unwrap();
        rustix::process::kill_process(daemon, Signal::KILL).unwrap();
        assert_eq!(output.stderr, b"said\n");
    }

    #[test]
    fn endless_output_stops_at_the_limit() {
        let output = Program::spawn(&mut shell("yes"), LONG).unwrap().finish(&[], 4).unwrap();
        assert_eq!(output.stdout, b"y\ny\n");
    }

    #[tokio::test]
    async fn a_cancelled_call_kills_its_program() {
        let mut program = Program::spawn(&mut shell("sleep 900"), LONG).unwrap();
        let mut stdout = program.take_stdout().unwrap();
        let finished =
            tokio::time::timeout(Duration::from_millis(20), program.finish_async(Vec::new(), 0)).await;
        assert!(finished.is_err());
        assert_eq!(stdout.read(&mut [0]).unwrap(), 0);
    }
}
