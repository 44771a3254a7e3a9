//! Joins a sandbox to the proxy, and keeps its package managers' settings current.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::live::Sandbox;
use crate::api::Result;
use crate::egress::{DOCKER_API, Egress, GuestSettings};
use crate::guest_client::GuestClient;

/// Cargo reads the first of these in place of the second, which is the file that `@cargo` writes.
const CARGO_CONFIGS: [&str; 2] = ["~/.cargo/config", "~/.cargo/config.toml"];

/// Opens the sandbox's ways to the proxy. Returns the ports that this takes from it, and any warnings.
pub async fn connect(
    guest: &GuestClient,
    egress: Arc<Egress>,
    reserves_ports: bool,
) -> Result<(Vec<u16>, Vec<String>)> {
    const DNS: u16 = 53;
    let GuestSettings { network_config, warnings, count } = settings_for(guest, &egress).await?;
    *egress.settings_in_guest.lock().await = count;
    let taken = network_config.loopback.iter().filter(|(host, _)| host != DOCKER_API.0);
    let mut reserved: BTreeSet<_> = taken.map(|(_, port)| *port).collect();
    if reserves_ports {
        reserved.extend(egress.policy()?.ports(&egress.reach(), None).into_iter().chain([DNS]));
    }
    guest.open_network(egress);
    guest.configure_network(network_config).await?;
    Ok((reserved.into_iter().collect(), warnings))
}

/// Points the sandbox's package managers at the registries of any preset that has been allowed since it started.
pub async fn update_presets(sandbox: &Sandbox) -> Result<()> {
    let Some(egress) = sandbox.guest.egress() else { return Ok(()) };
    egress.load_new_presets().await;
    let mut in_guest = egress.settings_in_guest.lock().await;
    if *in_guest == egress.settings_count() {
        return Ok(());
    }
    let GuestSettings { network_config, warnings, count } = settings_for(&sandbox.guest, egress).await?;
    sandbox.guest.update_network(network_config).await?;
    *in_guest = count;
    for warning in warnings {
        sandbox.add_note(warning);
    }
    Ok(())
}

/// Does as [`update_presets`], before a call that goes ahead either way.
pub async fn update_presets_or_note(sandbox: &Sandbox) {
    if let Err(error) = update_presets(sandbox).await {
        sandbox.add_note(format!(
            "the package managers were not given a newly allowed preset's settings: {}. A new sandbox gets them",
            error.message
        ));
    }
}

/// On the `host` template, cargo's config is left as it is: another name for a source would void the cached crates.
async fn settings_for(guest: &GuestClient, egress: &Egress) -> Result<GuestSettings> {
    let mut settings = egress.guest_settings()?;
    let files = &mut settings.network_config.files;
    if egress.has_users_home && files.iter().any(|(path, _)| CARGO_CONFIGS.contains(&path.as_str())) {
        for config in CARGO_CONFIGS {
            if guest.is_folder(config).await?.is_some() {
                files.retain(|(path, _)| !CARGO_CONFIGS.contains(&path.as_str()));
            }
        }
    }
    Ok(settings)
}
