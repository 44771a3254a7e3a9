//! Making a template fit to work in. This runs inside the sandbox, so no link in an image leads anywhere else.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::Path;

use super::{Account, change_time};
use crate::wire::{HOSTNAME, SPOOL_FOLDER, SetupError, Step, WORKDIR};

/// So that `git commit` works in any repository. One copied from the host brings the user's own name.
/// A read-only workspace may be another user's.
const GIT_CONFIG: &str = "[user]\n\tname = Agent\n\temail = agent@sandbox.invalid\n[init]\n\tdefaultBranch = main\n[safe]\n\tdirectory = *\n";
/// Apt would change to a user of its own, and the embedded runtime has only one.
const APT_CONFIG: &str = "APT::Sandbox::User \"root\";\n";

pub const HOSTS: &str = "/etc/hosts";
/// It belongs to the runtime, so no snapshot holds it.
pub const RESOLVER: &str = "/etc/resolv.conf";

pub fn resolver(has_tun: bool) -> String {
    format!("nameserver {}\n", super::network::name_server(has_tun))
}

pub fn hosts() -> String {
    format!("127.0.0.1 localhost {HOSTNAME}\n::1 localhost\n")
}

/// Adds what any image may lack. It needs root's powers. What has changed since `epoch` is an earlier sandbox's work.
pub fn image(account: &Account, has_tun: bool, epoch: Option<(i64, i64)>) -> Result<(), SetupError> {
    for shared in ["/tmp", "/var/tmp"] {
        make_folder(shared, 0o1777).step(format_args!("make {shared}"))?;
    }
    let _ = fs::remove_dir(SPOOL_FOLDER);
    for own in [WORKDIR, &account.home] {
        let is_new = make_folder(own, 0o755).step(format_args!("make {own}"))?;
        if is_new || own == WORKDIR {
            match chown(own, Some(account.uid), Some(account.gid)) {
                Err(error) if error.kind() == io::ErrorKind::ReadOnlyFilesystem => {}
                owned => owned.step(format_args!("own {own}"))?,
            }
        }
    }
    settings(account, has_tun, epoch).step("write to /etc")
}

/// False if it was there already.
fn make_folder(path: &str, mode: u32) -> io::Result<bool> {
    if Path::new(path).is_dir() {
        return Ok(false);
    }
    // It may be a link to something that an init system would have made.
    let _ = fs::remove_file(path);
    fs::create_dir_all(path)?;
    fs::set_permissions(path, Permissions::from_mode(mode)).map(|()| true)
}

fn settings(account: &Account, has_tun: bool, epoch: Option<(i64, i64)>) -> io::Result<()> {
    fs::create_dir_all("/etc")?;
    let has_own_hosts = fs::symlink_metadata(HOSTS)
        .ok()
        .zip(epoch)
        .is_some_and(|(found, epoch)| change_time(&found) >= epoch);
    for (path, content) in
        (!has_own_hosts).then(|| (HOSTS, hosts())).into_iter().chain([(RESOLVER, resolver(has_tun))])
    {
        // It may be a link to nowhere. One that an engine has mounted stays, and is overwritten.
        let _ = fs::remove_file(path);
        match fs::write(path, content) {
            // A kubelet's is root's, and says what the pod's manifest asks for.
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {}
            written => written?,
        }
    }
    if let Some(line) = account.missing_from(&account_file("passwd")) {
        File::options().append(true).create(true).open("/etc/passwd")?.write_all(line.as_bytes())?;
    }
    let apt = Path::new("/etc/apt/apt.conf.d");
    if apt.is_dir() { fs::write(apt.join("99fumehood"), APT_CONFIG) } else { Ok(()) }
}

/// For a user who owns every file, and is not root.
pub fn packages_without_root() -> io::Result<()> {
    let dpkg = Path::new("/etc/dpkg/dpkg.cfg.d");
    if dpkg.is_dir() { fs::write(dpkg.join("fumehood"), "force-not-root\n") } else { Ok(()) }
}

/// Empty if the image has none.
pub fn account_file(name: &str) -> String {
    let path = Path::new("/etc").join(name);
    let content = path.is_file().then(|| fs::read(path).ok()).flatten();
    String::from_utf8_lossy(&content.unwrap_or_default()).into_owned()
}

/// Runs as the user. Settings that the image brought stay, and so does a home that is not the user's own.
pub fn home(account: &Account) -> Result<(), SetupError> {
    let created = File::create_new(Path::new(&account.home).join(".gitconfig"));
    match created.and_then(|mut file| file.write_all(GIT_CONFIG.as_bytes())) {
        Err(error)
            if matches!(error.kind(), io::ErrorKind::AlreadyExists | io::ErrorKind::PermissionDenied) =>
        {
            Ok(())
        }
        written => written.step("write ~/.gitconfig"),
    }
}
