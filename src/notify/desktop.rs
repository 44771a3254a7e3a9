//! A desktop notification, by whichever of the usual programs is there. It may well reach nobody.

use std::process::Stdio;
use std::time::Duration;

use tokio::process::Command;
use tokio::time::timeout;

use crate::api::{self, ApprovalId, Caller, Effect, Project};
use crate::gate::Asker;
use crate::util;

const TITLE: &str = "Fumehood needs your approval";
const TIMEOUT: Duration = Duration::from_secs(5);
/// A notification that has not failed by now is on show.
const SHOWN_AFTER: Duration = Duration::from_secs(1);

pub fn message(asker: &Asker, id: &ApprovalId, effects: &[Effect]) -> String {
    let wish = effects.iter().map(Effect::to_string).collect::<Vec<_>>().join(", and ");
    format!("An agent wants to {}.\n{} approve {id}", api::abridged(&wish, 300), asker.caller().invocation)
}

/// One of the user's own, in their desktop's session.
pub(super) fn program(caller: &Caller, project: &Project, name: &str) -> Option<Command> {
    let folders = caller.path_outside(project).into_iter().chain(["/usr/bin".into()]);
    let found = folders.map(|folder| folder.join(name)).find(|program| program.is_file())?;
    Some(in_session(Command::new(found), caller))
}

fn in_session(mut command: Command, caller: &Caller) -> Command {
    // Some clients pass on neither this nor the bus's address.
    command.env("XDG_RUNTIME_DIR", format!("/run/user/{}", rustix::process::getuid().as_raw()));
    command.envs(&caller.variables).env("HOME", &caller.home);
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    command
}

/// `console` is what a click is to run.
pub async fn notify(asker: Asker, message: String, console: Option<std::process::Command>) {
    // A notification's body is markup, and notify-send reads escapes in it too.
    let markup =
        message.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('\\', "&#92;");
    if let Some(console) = console {
        let offer = util::spawn(offer(asker.clone(), markup.clone(), console));
        if timeout(SHOWN_AFTER, offer).await.map_or(true, |shown| matches!(shown, Ok(true))) {
            return;
        }
    }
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
    for (name, arguments) in ways {
        let Some(mut command) = program(asker.caller(), &asker.project, name) else { continue };
        let status = timeout(TIMEOUT, command.args(arguments).kill_on_drop(true).status()).await;
        if status.is_ok_and(|status| status.is_ok_and(|status| status.success())) {
            return;
        }
    }
}

/// Shows one that can be clicked, and waits for that while the request lasts. False if none was shown.
async fn offer(asker: Asker, markup: String, console: std::process::Command) -> bool {
    let Some(mut command) = program(asker.caller(), &asker.project, "notify-send") else { return false };
    command.args(["--app-name=Fumehood", "--action=default=Review", "--", TITLE, &markup]).kill_on_drop(true);
    let lifetime = Duration::from_secs(asker.policy.approvals.expire_seconds);
    let output = match timeout(lifetime, command.stdout(Stdio::piped()).stderr(Stdio::piped()).output()).await
    {
        Ok(Ok(output)) => output,
        ended => return ended.is_err(),
    };
    if output.stdout.trim_ascii() == b"default" {
        let _ = in_session(console.into(), asker.caller()).spawn();
    }
    output.status.success() || output.stderr.starts_with(b"Actions are not supported")
}
