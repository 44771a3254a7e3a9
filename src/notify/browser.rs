//! Opening a page in the user's browser, by whichever of the usual ways is there.

use std::time::Duration;

use super::desktop::program;
use crate::api::{Caller, Project};

pub const VARIABLES: [&str; 5] =
    ["BROWSER", "DISPLAY", "WAYLAND_DISPLAY", "XAUTHORITY", "XDG_CURRENT_DESKTOP"];
/// One that runs for longer is the browser itself.
const PATIENCE: Duration = Duration::from_secs(3);

/// False if no way worked.
pub async fn open(caller: &Caller, project: &Project, url: &str) -> bool {
    const PORTAL: [&str; 5] = [
        "call",
        "org.freedesktop.portal.Desktop",
        "/org/freedesktop/portal/desktop",
        "org.freedesktop.portal.OpenURI",
        "OpenURI",
    ];
    let has_screen = caller.variable("DISPLAY").or(caller.variable("WAYLAND_DISPLAY")).is_some();
    let ways = [
        caller.variable("BROWSER").and_then(|list| list.split(':').next()).map(|own| (own, vec![url])),
        cfg!(target_os = "macos").then(|| ("open", vec![url])),
        Some(("wslview", vec![url])),
        // Without a screen it would start a browser in the terminal.
        has_screen.then(|| ("xdg-open", vec![url])),
        // Some clients pass on no screen.
        Some(("busctl", [&["--user"][..], &PORTAL, &["ssa{sv}", "", url, "0"]].concat())),
    ];
    for (name, arguments) in ways.into_iter().flatten() {
        let Some(mut command) = program(caller, project, name) else { continue };
        // So that Ctrl-C for the console does not end the browser.
        command.args(arguments).process_group(0);
        if tokio::time::timeout(PATIENCE, command.status())
            .await
            .map_or(true, |status| status.is_ok_and(|status| status.success()))
        {
            return true;
        }
    }
    false
}
