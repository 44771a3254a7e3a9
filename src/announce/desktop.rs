//! A desktop notification, by whichever of the usual programs is there. It may well reach nobody.

use std::process::Stdio;
use std::time::Duration;

use crate::api::{self, ApprovalId, Effect};
use crate::gate::Asker;

const TITLE: &str = "Fumehood needs your approval";
const TIMEOUT: Duration = Duration::from_secs(5);

pub fn message(asker: &Asker, id: &ApprovalId, effects: &[Effect]) -> String {
    let wish = effects.iter().map(Effect::to_string).collect::<Vec<_>>().join(", and ");
    format!("An agent wants to {}.\n{} approve {id}", api::abridged(&wish, 300), asker.caller().invocation)
}

pub async fn notify(asker: Asker, message: String) {
    // A notification's body is markup, and notify-send reads escapes in it too.
    let markup =
        message.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('\\', "&#92;");
    const SERVICE: &str = "org.freedesktop.Notifications";
    let call =
        ["--user", "call", SERVICE, "/org/freedesktop/Notifications", SERVICE, "Notify", "susssasa{sv}i"];
    let script = [
        "-e",
        "on run argv",
        "-e",
        "display notification (item 2 of argv) with title (item 1 of argv)",
        "-e",
        "end run",
    ];
    let ways = [
        ("notify-send", vec!["--app-name=Fumehood", "--", TITLE, &markup]),
        ("busctl", [&call[..], &["Fumehood", "0", "", TITLE, &markup, "0", "0", "30000"]].concat()),
        ("osascript", [&script[..], &[TITLE, &message]].concat()),
    ];
    let caller = asker.caller();
    let folders = [caller.path_outside(&asker.project), vec!["/usr/bin".into()]].concat();
    for (name, arguments) in ways {
        let Some(program) = folders.iter().map(|folder| folder.join(name)).find(|program| program.is_file())
        else {
            continue;
        };
        let mut command = tokio::process::Command::new(program);
        // Some clients pass on neither this nor the bus's address.
        command.env("XDG_RUNTIME_DIR", format!("/run/user/{}", rustix::process::getuid().as_raw()));
        command.args(arguments).envs(&caller.variables).env("HOME", &caller.home).kill_on_drop(true);
        let status = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).status();
        if tokio::time::timeout(TIMEOUT, status)
            .await
            .is_ok_and(|status| status.is_ok_and(|status| status.success()))
        {
            return;
        }
    }
}
