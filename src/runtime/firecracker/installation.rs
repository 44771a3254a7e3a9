//! Finds Firecracker, its jailer and KVM, and gives the remedy for each that is missing.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use rustix::fs::Access;

use crate::api::{Caller, Error, Result, abridged, printable};
use crate::runtime::version::is_older;
use crate::util::{lock, program};

const BINARY_VARIABLE: &str = "FUMEHOOD_FIRECRACKER";
/// Names a device that replaces /dev/kvm in the check before a start, and nowhere else.
const DEVICE: &str = "FUMEHOOD_KVM";
const TIMEOUT_VARIABLE: &str = "FUMEHOOD_BOOT_SECONDS";
pub const VARIABLES: [&str; 3] = [BINARY_VARIABLE, DEVICE, TIMEOUT_VARIABLE];
const VERSION_TIMEOUT: Duration = Duration::from_secs(10);

/// The oldest Firecracker that works. In earlier versions, a restored guest's own connections could hang.
const OLDEST: [u32; 3] = [1, 16, 1];
const INSTALL: &str = "Put `firecracker` and `jailer` from https://github.com/firecracker-microvm/firecracker/releases \
                       in /usr/local/bin, or name the first in FUMEHOOD_FIRECRACKER";

#[derive(Clone)]
pub struct Installation {
    pub binary: PathBuf,
    pub version: String,
    /// The jailer's path, or the reason why the jailer is not used.
    pub jailer: std::result::Result<PathBuf, String>,
    /// How long a boot, or a request to the monitor, may take.
    pub timeout: Duration,
}

impl Installation {
    pub async fn find(caller: &Caller) -> Result<Self> {
        let binary = locate(caller)?;
        let version = version_of(&binary).await?;
        if is_older(&version, &OLDEST) {
            return Err(Error::unavailable(format!(
                "{} is Firecracker {version}, and 1.16.1 is the oldest that works. {INSTALL}",
                binary.display()
            )));
        }
        let seconds = caller.variable(TIMEOUT_VARIABLE).map_or(Ok(20), str::parse::<u16>).map_err(|_| {
            Error::invalid(format!(
                "{TIMEOUT_VARIABLE} must be a whole number of seconds. The user must correct it"
            ))
        })?;
        Ok(Self {
            jailer: jailer_for(&binary),
            binary,
            version,
            timeout: Duration::from_secs(seconds.into()),
        })
    }

    pub fn warning(&self) -> Option<String> {
        let cause = self.jailer.as_ref().err()?;
        Some(format!(
            "Firecracker's jailer is not in use, since {cause}. So only its own system call filter stands behind the virtual machine"
        ))
    }
}

/// Returns the path of the binary. `PATH` is not searched: it may hold a folder of the project's, and the daemon may be
/// root.
fn locate(caller: &Caller) -> Result<PathBuf> {
    if let Some(named) = caller.variable(BINARY_VARIABLE).map(|named| caller.expand(named)) {
        return Some(named).filter(|named| named.is_absolute() && named.is_file()).ok_or_else(|| {
            Error::unavailable(format!(
                "{BINARY_VARIABLE} is not the whole path of a file. The user must correct it"
            ))
        });
    }
    let folders = ["~/.local/bin", "~/bin", "/usr/local/bin", "/usr/local/sbin", "/usr/bin", "/usr/sbin"];
    let found = folders
        .into_iter()
        .map(|folder| caller.expand(folder).join("firecracker"))
        .find(|file| file.is_file());
    found.ok_or_else(|| Error::unavailable(format!("Firecracker is not installed. {INSTALL}")))
}

async fn version_of(binary: &Path) -> Result<String> {
    static LAST: Mutex<Option<(PathBuf, Option<SystemTime>, String)>> = Mutex::new(None);
    let modified = fs::metadata(binary).and_then(|file| file.modified()).ok();
    if let Some((.., version)) = lock(&LAST).as_ref().filter(|last| last.0 == binary && last.1 == modified) {
        return Ok(version.clone());
    }
    let mut command = Command::new(binary);
    command.arg("--version").stdin(Stdio::null());
    let said = match program::output_async(&mut command, VERSION_TIMEOUT).await {
        Ok(output) => String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned(),
        Err(error) if error.kind() == io::ErrorKind::TimedOut => "no answer".into(),
        Err(error) => error.to_string(),
    };
    let version = said
        .strip_prefix("Firecracker v")
        .and_then(|rest| rest.split_whitespace().next())
        .ok_or_else(|| {
            let said = printable(&abridged(said.trim(), 200));
            Error::unavailable(format!(
                "{} does not give Firecracker's version ({said}). {INSTALL}",
                binary.display()
            ))
        })?;
    *lock(&LAST) = Some((binary.into(), modified, version.into()));
    Ok(version.into())
}

/// Finds the jailer beside the binary. A release gives both the same suffix, as in `firecracker-v1.16.1-x86_64`.
fn jailer_for(binary: &Path) -> std::result::Result<PathBuf, String> {
    let beside = |binary: PathBuf| {
        let ending = binary.file_name()?.to_str()?.strip_prefix("firecracker")?;
        Some(binary.with_file_name(format!("jailer{ending}"))).filter(|jailer| jailer.is_file())
    };
    if !rustix::process::geteuid().is_root() {
        return Err("it needs root".into());
    }
    let found = [binary.to_owned()].into_iter().chain(binary.canonicalize()).find_map(beside);
    found.ok_or_else(|| format!("there is no `jailer` beside {}", binary.display()))
}

/// Returns the KVM device, if this user may open it.
pub fn kvm(caller: &Caller) -> Result<&str> {
    let device = caller.variable(DEVICE).unwrap_or("/dev/kvm");
    match rustix::fs::access(device, Access::READ_OK | Access::WRITE_OK) {
        Ok(()) => Ok(device),
        Err(rustix::io::Errno::NOENT) => Err(Error::unavailable(format!(
            "Firecracker needs KVM, and there is no {device}. The user must turn on virtualization in the firmware, \
             or nested virtualization if this machine is itself virtual"
        ))),
        Err(_) => Err(Error::unavailable(format!(
            "Firecracker needs KVM, and this user may not open {device}. The user must run `sudo usermod -aG kvm $USER`, \
             log in again, and run `fumehood shutdown`"
        ))),
    }
}
