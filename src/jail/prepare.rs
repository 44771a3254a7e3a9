//! Preparing the root file system for work. This runs inside the sandbox, so no link in an image leads anywhere else.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::net::Ipv4Addr;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::Path;

use super::account::Account;
use super::{browsers, network};
use crate::disk::change_time;
use crate::wire::{HOSTNAME, SPOOL_FOLDER, SetupError, Step, WORKDIR};

/// These settings make `git commit` work in any repository. A repository that was copied from the host brings the
/// user's own name. A read-only workspace may be another user's.
const GIT_CONFIG: &str = "[user]\n\tname = Agent\n\temail = agent@sandbox.invalid\n[init]\n\tdefaultBranch = main\n[safe]\n\tdirectory = *\n";
/// Apt would change to a user of its own, and the embedded runtime has only one.
pub(super) const APT_CONFIG: &str = "APT::Sandbox::User \"root\";\n";

pub const HOSTS: &str = "/etc/hosts";
/// This file belongs to the runtime, so no snapshot holds it.
pub const RESOLVER: &str = "/etc/resolv.conf";

/// Returns the content of the sandbox's /etc/resolv.conf.
pub fn resolver(has_tun: bool) -> String {
    resolv_conf(network::name_server(has_tun))
}

fn resolv_conf(address: Ipv4Addr) -> String {
    format!("nameserver {address}\n")
}

/// Returns the content of the sandbox's /etc/hosts.
pub fn hosts() -> String {
    format!("127.0.0.1 localhost {HOSTNAME}\n::1 localhost\n")
}

/// Adds the folders and settings that any image may lack. This needs root's capabilities. What has changed since
/// `epoch` is an earlier sandbox's work.
pub fn rootfs(account: &Account, name_server: Ipv4Addr, epoch: Option<(i64, i64)>) -> Result<(), SetupError> {
    for shared in ["/tmp", "/var/tmp"] {
        make_folder(shared, 0o1777).step(format_args!("make {shared}"))?;
    }
    // The folder is usually missing, and stays if it is not empty.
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
    write_etc(account, name_server, epoch).step("write to /etc")
}

/// Makes a folder with this mode. Returns false if the folder was there already.
fn make_folder(path: &str, mode: u32) -> io::Result<bool> {
    if Path::new(path).is_dir() {
        return Ok(false);
    }
    // The path may be a link to something that an init system would have made.
    let _ = fs::remove_file(path);
    fs::create_dir_all(path)?;
    fs::set_permissions(path, Permissions::from_mode(mode)).map(|()| true)
}

fn write_etc(account: &Account, name_server: Ipv4Addr, epoch: Option<(i64, i64)>) -> io::Result<()> {
    fs::create_dir_all("/etc")?;
    let has_own_hosts = fs::symlink_metadata(HOSTS)
        .ok()
        .zip(epoch)
        .is_some_and(|(found, epoch)| change_time(&found) >= epoch);
    for (path, content) in
        (!has_own_hosts).then(|| (HOSTS, hosts())).into_iter().chain([(RESOLVER, resolv_conf(name_server))])
    {
        // The path may be a link to nowhere. A file that an engine has mounted stays, and is overwritten.
        let _ = fs::remove_file(path);
        match fs::write(path, content) {
            // A kubelet's file is root's, and says what the pod's manifest asks for.
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {}
            written => written?,
        }
    }
    if let Some(line) = account.missing_from(&account_file("passwd")) {
        File::options().append(true).create(true).open("/etc/passwd")?.write_all(line.as_bytes())?;
    }
    // A sandbox starts whatever its image has in this place.
    let _ = browsers::configure_firefox();
    let apt = Path::new("/etc/apt/apt.conf.d");
    if apt.is_dir() { fs::write(apt.join("99fumehood"), APT_CONFIG) } else { Ok(()) }
}

/// Lets dpkg run for a user who owns every file, and is not root.
pub fn packages_without_root() -> io::Result<()> {
    let dpkg = Path::new("/etc/dpkg/dpkg.cfg.d");
    if dpkg.is_dir() { fs::write(dpkg.join("fumehood"), "force-not-root\n") } else { Ok(()) }
}

/// Reads a file such as /etc/passwd. Returns an empty text if the image lacks the file.
pub fn account_file(name: &str) -> String {
    let path = Path::new("/etc").join(name);
    let content = path.is_file().then(|| fs::read(path).ok()).flatten();
    String::from_utf8_lossy(&content.unwrap_or_default()).into_owned()
}

/// Writes the default settings of git and Chromium, as the user. Settings that the image brought stay, and so does a
/// home that is not the user's own.
pub fn home(account: &Account) -> Result<(), SetupError> {
    let _ = browsers::configure_chromium(account.home.as_ref());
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
