//! Runs one Firecracker process, the virtual machine monitor, and keeps its folder and its console.
//!
//! Once a guest has run, whatever is in that folder is untrusted. So its files are used by the handles that they were
//! created with, and no link there is followed.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{OpenOptionsExt, fchown};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::fs::{Mode, OFlags};
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tokio::net::unix::pipe;
use tokio_util::sync::CancellationToken;

use super::api::Request;
use super::installation::Installation;
use crate::api::{Error, Result, SandboxId, printable};
use crate::jail::monitor::{MODE, Plan};
use crate::runtime::shim::{Shim, Shims};
use crate::util::{self, lock};

const API_SOCKET: &str = "api";
/// How much of the console's end is kept.
const CONSOLE_BYTES: usize = 2000;
/// The pause between reads of the console, so that a flood costs the daemon nothing.
const CONSOLE_PAUSE: Duration = Duration::from_millis(5);

pub struct Monitor {
    pub shim: Shim,
    pub timeout: Duration,
    home: PathBuf,
    /// The user and group that Firecracker runs as, if the jailer has changed them.
    owner: Option<(u32, u32)>,
    console: Arc<Mutex<VecDeque<u8>>>,
    console_closed: CancellationToken,
}

impl Monitor {
    /// Starts Firecracker, and returns once its API answers.
    pub async fn start(
        shims: &Shims,
        installation: &Installation,
        id: &SandboxId,
        shown: Vec<(&str, PathBuf)>,
    ) -> Result<Self> {
        let plan = plan(shims, installation, id, shown).map_err(failed)?;
        let monitor = Self::spawn(shims, &plan, installation.timeout).map_err(failed)?;
        let ready = async {
            monitor.shim.send_plan::<()>(&plan).await.map_err(failed)?.map_err(failed)?;
            while monitor.connect(API_SOCKET).await.is_err() {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
            Ok(())
        };
        match monitor.wait_for("Firecracker did not start", monitor.timeout, ready).await {
            Ok(()) => Ok(monitor),
            Err(error) => Err(monitor.abort(error).await),
        }
    }

    fn spawn(shims: &Shims, plan: &Plan, timeout: Duration) -> io::Result<Self> {
        let (output, input) = io::pipe()?;
        let shim = shims.spawn(MODE, plan.folder.clone(), input.try_clone()?.into(), input.into())?;
        fs::create_dir_all(&plan.home)?;
        let console = Arc::default();
        let console_closed = CancellationToken::new();
        let output = pipe::Receiver::from_owned_fd(output.into())?;
        let closing = console_closed.clone().drop_guard();
        let kept = Arc::clone(&console);
        util::spawn(async move { (keep_console_tail(output, &kept).await, closing) });
        let owner = plan.is_jailer.then_some(shims.host_ids);
        Ok(Self { shim, timeout, home: plan.home.clone(), owner, console, console_closed })
    }

    /// Ends Firecracker, and returns `cause` once nothing of the process is left.
    pub async fn abort(&self, cause: Error) -> Error {
        self.shim.stop();
        self.shim.ended.cancelled().await;
        cause
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.home.join(name)
    }

    /// Creates a new file that Firecracker can write.
    pub fn create(&self, name: &str) -> io::Result<File> {
        // There is usually no such file. If one stays, `create_new` fails.
        let _ = fs::remove_file(self.path(name));
        let file =
            File::options().read(true).write(true).create_new(true).mode(0o600).open(self.path(name))?;
        self.owner.map_or(Ok(()), |(user, group)| fchown(&file, Some(user), Some(group))).map(|()| file)
    }

    /// Connects to a socket in the folder through a handle, which also gets round the limit on the length of a socket's
    /// path.
    pub async fn connect(&self, name: &str) -> io::Result<UnixStream> {
        let socket = rustix::fs::open(
            self.path(name),
            OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC,
            Mode::empty(),
        )?;
        UnixStream::connect(format!("/proc/self/fd/{}", socket.as_raw_fd())).await
    }

    pub async fn request(&self, request: Request) -> Result<()> {
        self.request_within(self.timeout, request).await
    }

    pub async fn request_within(&self, timeout: Duration, request: Request) -> Result<()> {
        let (method, path) = request.route();
        let exchange = async {
            let answer = async { request.send(self.connect(API_SOCKET).await?).await };
            match answer.await {
                Ok(answer) => answer
                    .map_err(|cause| self.failure(&format!("Firecracker refused {method} {path}: {cause}"))),
                // Firecracker is most likely dying, and its console will say more.
                Err(_) => std::future::pending().await,
            }
        };
        self.wait_for(&format!("Firecracker did not answer {method} {path}"), timeout, exchange).await
    }

    /// Runs `work`. Fails with the message `otherwise` if the monitor ends or the time runs out first.
    pub async fn wait_for<T>(
        &self,
        otherwise: &str,
        timeout: Duration,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        tokio::select! {
            outcome = work => outcome,
            () = self.console_closed.cancelled() => Err(self.failure(&format!("{otherwise}: it has stopped"))),
            () = tokio::time::sleep(timeout) => Err(self.failure(&format!("{otherwise} in {} s", timeout.as_secs()))),
        }
    }

    pub fn failure(&self, cause: &str) -> Error {
        Error::unavailable(format!(
            "{}. Run `fumehood doctor` on the host{}",
            cause.trim_end_matches('.'),
            self.console_tail()
        ))
    }

    /// Returns the end of the console as a sentence to follow another, or an empty string.
    pub fn console_tail(&self) -> String {
        let bytes = Vec::from(lock(&self.console).clone());
        let text = printable(String::from_utf8_lossy(&bytes).replace('\r', "").trim());
        // The first line has lost its start.
        let text =
            text.split_once('\n').filter(|_| bytes.len() == CONSOLE_BYTES).map_or(&*text, |(_, rest)| rest);
        if text.is_empty() { String::new() } else { format!(". The end of its console:\n{text}") }
    }
}

pub fn failed(cause: impl std::fmt::Display) -> Error {
    Error::unavailable(format!(
        "cannot set up a virtual machine: {cause}. Check the space in the state folder, and run `fumehood doctor` on the host"
    ))
}

fn plan(
    shims: &Shims,
    installation: &Installation,
    id: &SandboxId,
    shown: Vec<(&str, PathBuf)>,
) -> io::Result<Plan> {
    let folder = shims.folder.join(&**id);
    let name = id.replace('_', "-");
    let own = ["--api-sock", API_SOCKET, "--level", "Warning"].map(String::from);
    let shown = shown.into_iter().map(|(name, file)| (name.into(), file)).collect();
    let Ok(jailer) = installation.jailer.clone() else {
        let home = folder.clone();
        let program = installation.binary.clone();
        return Ok(Plan { folder, home, files: shown, program, arguments: own.into(), is_jailer: false });
    };
    let binary = installation.binary.canonicalize()?;
    let (user, group) = shims.host_ids;
    let jailing = [
        ("--id", name.clone()),
        ("--exec-file", binary.display().to_string()),
        ("--uid", user.to_string()),
        ("--gid", group.to_string()),
        ("--chroot-base-dir", folder.display().to_string()),
    ];
    let jailing = jailing.into_iter().flat_map(|(flag, value)| [flag.into(), value]);
    Ok(Plan {
        home: folder.join(binary.file_name().unwrap_or_default()).join(name).join("root"),
        arguments: jailing.chain(["--".into()]).chain(own).collect(),
        program: jailer,
        is_jailer: true,
        folder,
        files: shown,
    })
}

async fn keep_console_tail(mut output: pipe::Receiver, kept: &Mutex<VecDeque<u8>>) {
    let mut bytes = vec![0; 16 << 10];
    while let Ok(read @ 1..) = output.read(&mut bytes).await {
        {
            let mut kept = lock(kept);
            kept.extend(&bytes[read.saturating_sub(CONSOLE_BYTES)..read]);
            let excess = kept.len().saturating_sub(CONSOLE_BYTES);
            kept.drain(..excess);
        }
        tokio::time::sleep(CONSOLE_PAUSE).await;
    }
}
