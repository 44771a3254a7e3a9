//! The daemon that owns the sandboxes, and the way that clients reach it.
//!
//! There is one for each state folder. The first client starts it, a file lock elects it, and it leaves
//! when it has had nothing to do for a moment. It trusts only its own user, and nothing depends on its
//! graceful exit.

mod client;
mod launch;
mod protocol;
mod server;
mod socket;

use std::path::PathBuf;

pub use self::client::Client;
pub use self::launch::{COMMAND, detach};
pub use self::server::serve;
use crate::api::{Caller, Door, Error, Result, expand_home};
pub use crate::service::Output;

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
    let variables =
        crate::service::wanted_variables().filter_map(|name| Some((name.into(), std::env::var(name).ok()?)));
    let caller = Caller {
        door,
        config_required: config.is_some(),
        config: config.unwrap_or_else(|| standard("XDG_CONFIG_HOME", ".config").join("config.toml")),
        variables: variables.collect(),
        home,
    };
    Ok((state, caller))
}
