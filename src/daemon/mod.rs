//! The daemon that owns the sandboxes, and the way that clients reach it.
//!
//! There is one for each state folder. The first client starts it, a file lock elects it, and it leaves
//! when it has had nothing to do for a moment, or for some minutes if it has a large project ready. It trusts only its own user, and nothing depends on its
//! graceful exit.

mod client;
mod launch;
mod protocol;
mod server;
mod socket;
mod stream;

use std::io;
use std::path::{Path, PathBuf};

pub use self::client::Client;
pub use self::launch::{COMMAND, detach, raise_limits};
pub use self::server::serve;
pub use self::socket::secure_folder;
pub use self::stream::{Next, Stream};
use crate::api::{Caller, Door, Error, Result, expand_home, shell_word};
pub use crate::gate::{Log, Patience};
pub use crate::service::Output;

const MANAGED: &str = "/etc/fumehood/managed.toml";
const STATE_HOME: &str =
    if cfg!(target_os = "macos") { "Library/Application Support" } else { ".local/state" };

/// Where this process's environment says that the state is, and who is calling.
pub fn surroundings(door: Door) -> Result<(PathBuf, Caller)> {
    let path = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let home = std::env::home_dir().filter(|home| home.is_absolute());
    let home = home.ok_or_else(|| Error::unavailable("the home folder is unknown. Set HOME"))?;
    // No shell stands between a client's settings and this process, so `~` arrives as it was typed.
    let chosen = |name| {
        let given = path(name).map(|given| expand_home(&given, &home));
        given.map(std::path::absolute).transpose().map_err(|error| Error::invalid(format!("{name}: {error}")))
    };
    let standard = |name, usual| {
        path(name).filter(|base| base.is_absolute()).unwrap_or_else(|| home.join(usual)).join("fumehood")
    };
    let state = chosen("FUMEHOOD_HOME")?.unwrap_or_else(|| standard("XDG_STATE_HOME", STATE_HOME));
    let config = chosen("FUMEHOOD_CONFIG")?;
    let own_state = state != home.join(STATE_HOME).join("fumehood");
    let variables =
        crate::service::wanted_variables().filter_map(|name| Some((name.into(), std::env::var(name).ok()?)));
    let caller = Caller {
        door,
        config_required: config.is_some(),
        config: config.unwrap_or_else(|| standard("XDG_CONFIG_HOME", ".config").join("config.toml")),
        // It can only add a ceiling where there is none.
        managed: chosen("FUMEHOOD_MANAGED")?.filter(|_| is_absent(MANAGED)).unwrap_or(MANAGED.into()),
        invocation: invocation(own_state.then_some(&state)),
        person: None,
        variables: variables.collect(),
        umask: umask(),
        home,
    };
    Ok((state, caller))
}

/// The only way to read it is to set it, so the strictest stands in for a moment.
fn umask() -> u16 {
    static UMASK: std::sync::LazyLock<u16> = std::sync::LazyLock::new(|| {
        let usual = rustix::process::umask(rustix::fs::Mode::RWXG | rustix::fs::Mode::RWXO);
        rustix::process::umask(usual);
        u16::try_from(u64::from(usual.as_raw_mode())).unwrap_or(0o077)
    });
    *UMASK
}

fn is_absent(path: &str) -> bool {
    Path::new(path).symlink_metadata().is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
}

/// The user's shell may have another `PATH` than their IDE, and none of its variables.
fn invocation(state: Option<&PathBuf>) -> String {
    let word = |path: &Path| shell_word(&path.to_string_lossy());
    let program = std::env::current_exe().map_or("fumehood".into(), |program| word(&program));
    state.map_or(program.clone(), |state| format!("FUMEHOOD_HOME={} {program}", word(state)))
}
