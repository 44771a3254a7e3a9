//! Changing from a real root, in an image that has all its users, to the user that commands run as.

use std::net::Ipv4Addr;
use std::path::Path;
use std::{fs, io};

use rustix::process::{Gid, Uid};

use crate::confine::capabilities;
use crate::jail::account::Account;
use crate::jail::prepare;
use crate::wire::{Boot, GUEST_PATH, SetupError, Step};

/// Finds the user, and adds what the image lacks for them.
pub fn prepare_rootfs(boot: &Boot, name_server: Ipv4Addr) -> Result<Account, SetupError> {
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    let [passwd, group] = ["passwd", "group"].map(prepare::account_file);
    let account = Account::find(&boot.user, boot.home.as_deref(), &passwd, &group).step("find the user")?;
    prepare::rootfs(&account, name_server, None).map(|()| account)
}

/// Mounts copies over the files that an engine mounts. The originals are on the engine's disk, where no limit counts
/// them, and may be another user's. This needs the right to mount.
pub fn replace_engine_mounts() -> io::Result<()> {
    let mounted = [prepare::HOSTS, "/etc/hostname", prepare::RESOLVER];
    let copy = format!("{GUEST_PATH}.copy");
    mounted.into_iter().filter(|path| Path::new(path).is_file()).try_for_each(|path| {
        fs::copy(path, &copy)?;
        rustix::mount::mount_bind(&copy, path)?;
        fs::remove_file(&copy)
    })
}

pub fn become_user(account: &Account) -> Result<(), SetupError> {
    capabilities::limit_bounding_set(capabilities::ROOT_SET).step("drop privileges")?;
    change_user(account).step("change user")?;
    super::identity::note_all_users();
    prepare::home(account)
}

fn change_user(account: &Account) -> io::Result<()> {
    let user = Uid::from_raw(account.uid);
    let group = Gid::from_raw(account.gid);
    rustix::thread::set_keep_capabilities(true)?;
    rustix::thread::set_thread_groups(&Vec::from_iter(account.groups.iter().copied().map(Gid::from_raw)))?;
    rustix::thread::set_thread_res_gid(group, group, group)?;
    rustix::thread::set_thread_res_uid(user, user, user)?;
    capabilities::limit_to_root_set()
}
