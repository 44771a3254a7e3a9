//! Opens a page in the user's browser, with whichever of the usual programs is there.

use std::time::Duration;

use super::desktop::find_program;
use crate::api::{Caller, Project};

pub const VARIABLES: [&str; 5] =
    ["BROWSER", "DISPLAY", "WAYLAND_DISPLAY", "XAUTHORITY", "XDG_CURRENT_DESKTOP"];
/// A program that runs for longer than this is taken to be the browser itself, and is left running.
const LAUNCH_TIMEOUT: Duration = Duration::from_secs(3);

/// Opens the URL. Returns `false` if no program could.
pub async fn open(caller: &Caller, project: &Project, url: &str) -> bool {
    const PORTAL: [&str; 5] = [
        "call",
        "org.freedesktop.portal.Desktop",
        "/org/freedesktop/portal/desktop",
        "org.freedesktop.portal.OpenURI",
        "OpenURI",
    ];
    let has_screen = caller.variable("DISPLAY").or(caller.variable("WAYLAND_DISPLAY")).is_some();
    let launchers = [
        caller.variable("BROWSER").and_then(|list| list.split(':').next()).map(|own| (own, vec![url])),
        cfg!(target_os = "macos").then(|| ("open", vec![url])),
        Some(("wslview", vec![url])),
        // Without a screen, `xdg-open` would start a browser in the terminal.
        has_screen.then(|| ("xdg-open", vec![url])),
        // Some clients pass on no screen.
        Some(("busctl", [&["--user"][..], &PORTAL, &["ssa{sv}", "", url, "0"]].concat())),
    ];
    for (name, arguments) in launchers.into_iter().flatten() {
        let Some(command) = find_program(caller, project, name) else { continue };
        let mut command = tokio::process::Command::from(command);
        // With its own process group, the browser outlives a Ctrl-C that is meant for the console.
        command.args(arguments).process_group(0);
        if tokio::time::timeout(LAUNCH_TIMEOUT, command.status())
            .await
            .map_or(true, |status| status.is_ok_and(|status| status.success()))
        {
            return true;
        }
    }
    false
}
