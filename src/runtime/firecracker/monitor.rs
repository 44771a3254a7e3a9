//! One Firecracker process, its folder and its console.
//!
//! Once a guest has run, whatever is in that folder is untrusted. So its files are used by the handles that
//! they were made with, and no link there is followed.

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
use crate::runtime::keeper::{Keeper, Keepers};
use crate::util::{self, lock};

const API_SOCKET: &str = "api";
/// How much of the console's end is kept.
const CONSOLE_BYTES: usize = 2000;
/// Between reads of the console, so that a flood costs the daemon nothing.
const CONSOLE_PAUSE: Duration = Duration::from_millis(5);

pub struct Monitor {
    pub keeper: Keeper,
    pub patience: Duration,
    home: PathBuf,
    /// Who it runs as, if the jailer has changed that.
    owner: Option<(u32, u32)>,
    console: Arc<Mutex<VecDeque<u8>>>,
    console_closed: CancellationToken,
}

impl Monitor {
    /// Returns once its API answers.
    pub async fn start(
        keepers: &Keepers,
        installation: &Installation,
        id: &SandboxId,
        shown: Vec<(&str, PathBuf)>,
    ) -> Result<Self> {
        let plan = plan(keepers, installation, id, shown).map_err(failed)?;
        let monitor = Self::spawn(keepers, &plan, installation.patience).map_err(failed)?;
        let ready = async {
            monitor.keeper.hand_over::<()>(&plan).await.map_err(failed)?.map_err(failed)?;
            while monitor.connect(API_SOCKET).await.is_err() {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
            Ok(())
        };
        match monitor.awaiting("Firecracker did not start", monitor.patience, ready).await {
            Ok(()) => Ok(monitor),
            Err(error) => Err(monitor.give_up(error).await),
        }
    }

    fn spawn(keepers: &Keepers, plan: &Plan, patience: Duration) -> io::Result<Self> {
        let (output, input) = io::pipe()?;
        let keeper = keepers.spawn(MODE, plan.folder.clone(), input.try_clone()?.into(), input.into())?;
        fs::create_dir_all(&plan.home)?;
        let (console, console_closed) = (Arc::default(), CancellationToken::new());
        let (output, closing) =
            (pipe::Receiver::from_owned_fd(output.into())?, console_closed.clone().drop_guard());
        let kept = Arc::clone(&console);
        util::spawn(async move { (keep_end(output, &kept).await, closing) });
        let owner = plan.is_jailer.then_some(keepers.host_ids);
        Ok(Self { keeper, patience, home: plan.home.clone(), owner, console, console_closed })
    }

    /// Ends it, and passes the cause on once nothing of it is left.
    pub async fn give_up(&self, cause: Error) -> Error {
        self.keeper.let_go();
        self.keeper.ended.cancelled().await;
        cause
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.home.join(name)
    }

    /// A new file that it can write.
    pub fn create(&self, name: &str) -> io::Result<File> {
        let _ = fs::remove_file(self.path(name));
        let file =
            File::options().read(true).write(true).create_new(true).mode(0o600).open(self.path(name))?;
        self.owner.map_or(Ok(()), |(user, group)| fchown(&file, Some(user), Some(group))).map(|()| file)
    }

    /// By a handle, which also gets round the limit on the length of a socket's path.
    pub async fn connect(&self, name: &str) -> io::Result<UnixStream> {
        let socket = rustix::fs::open(
            self.path(name),
            OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC,
            Mode::empty(),
        )?;
        UnixStream::connect(format!("/proc/self/fd/{}", socket.as_raw_fd())).await
    }

    pub async fn ask(&self, request: Request) -> Result<()> {
        self.ask_within(self.patience, request).await
    }

    pub async fn ask_within(&self, patience: Duration, request: Request) -> Result<()> {
        let (method, path) = request.route();
        let exchange = async {
            let answer = async { request.send(self.connect(API_SOCKET).await?).await };
            match answer.await {
                Ok(answer) => answer
                    .map_err(|cause| self.failure(&format!("Firecracker refused {method} {path}: {cause}"))),
                // It is dying, most likely, and its last words will say more.
                Err(_) => std::future::pending().await,
            }
        };
        self.awaiting(&format!("Firecracker did not answer {method} {path}"), patience, exchange).await
    }

    /// Fails, saying `otherwise`, if the monitor ends or the time runs out first.
    pub async fn awaiting<T>(
        &self,
        otherwise: &str,
        patience: Duration,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        tokio::select! {
            outcome = work => outcome,
            () = self.console_closed.cancelled() => Err(self.failure(&format!("{otherwise}: it has stopped"))),
            () = tokio::time::sleep(patience) => Err(self.failure(&format!("{otherwise} in {} s", patience.as_secs()))),
        }
    }

    pub fn failure(&self, cause: &str) -> Error {
        Error::unavailable(format!(
            "{}. Run `fumehood doctor` on the host{}",
            cause.trim_end_matches('.'),
            self.last_words()
        ))
    }

    /// Empty, or a sentence to follow another.
    pub fn last_words(&self) -> String {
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
    keepers: &Keepers,
    installation: &Installation,
    id: &SandboxId,
    shown: Vec<(&str, PathBuf)>,
) -> io::Result<Plan> {
    let (folder, name) = (keepers.folder.join(&**id), id.replace('_', "-"));
    let own = ["--api-sock", API_SOCKET, "--level", "Warning"].map(String::from);
    let shown = shown.into_iter().map(|(name, file)| (name.into(), file)).collect();
    let Ok(jailer) = installation.jailer.clone() else {
        let (home, program) = (folder.clone(), installation.binary.clone());
        return Ok(Plan { folder, home, shown, program, arguments: own.into(), is_jailer: false });
    };
    let (binary, (user, group)) = (installation.binary.canonicalize()?, keepers.host_ids);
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
        shown,
    })
}

async fn keep_end(mut output: pipe::Receiver, kept: &Mutex<VecDeque<u8>>) {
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
