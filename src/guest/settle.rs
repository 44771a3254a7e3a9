//! From a real root, in an image that has all its users, to the user that commands run as.

use std::path::Path;
use std::{fs, io};

use rustix::process::{Gid, Uid};

use super::{Account, furnish};
use crate::confine::powers;
use crate::wire::{Boot, GUEST_PATH, SetupError, Step};

/// Finds the user, and adds what the image lacks for them.
pub fn furnish_for_user(boot: &Boot, has_tun: bool) -> Result<Account, SetupError> {
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    let [passwd, group] = ["passwd", "group"].map(furnish::account_file);
    let account = Account::find(&boot.user, boot.home.as_deref(), &passwd, &group).step("find the user")?;
    furnish::image(&account, has_tun, None).map(|()| account)
}

/// Puts copies over the files that an engine mounts. Those are on its own disk, where no limit counts them, and
/// may be another user's. It needs the right to mount.
pub fn own_engines_files() -> io::Result<()> {
    let (mounted, copy) =
        ([furnish::HOSTS, "/etc/hostname", furnish::RESOLVER], format!("{GUEST_PATH}.copy"));
    mounted.into_iter().filter(|path| Path::new(path).is_file()).try_for_each(|path| {
        fs::copy(path, &copy)?;
        rustix::mount::mount_bind(&copy, path)?;
        fs::remove_file(&copy)
    })
}

pub fn become_user(account: &Account) -> Result<(), SetupError> {
    powers::bound(powers::OF_ROOT).step("drop privileges")?;
    change_user(account).step("change user")?;
    furnish::home(account)
}

fn change_user(account: &Account) -> io::Result<()> {
    let (user, group) = (Uid::from_raw(account.uid), Gid::from_raw(account.gid));
    rustix::thread::set_keep_capabilities(true)?;
    rustix::thread::set_thread_groups(&Vec::from_iter(account.groups.iter().copied().map(Gid::from_raw)))?;
    rustix::thread::set_thread_res_gid(group, group, group)?;
    rustix::thread::set_thread_res_uid(user, user, user)?;
    powers::settle()
}
