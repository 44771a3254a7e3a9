//! The console, in a real browser.

use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::process::{Child, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use super::pushes;
use crate::harness::{Mcp, Rest, Served, Site, World, eventually, setting, text};
use crate::{assert_mentions, cases, checkout};

const MARKUP: &str = "<img src=x onerror=alert(1)>";

/// A program that has printed its first line. It ends with this.
struct Running(Child, String);

impl Running {
    fn start(world: &World, program: impl AsRef<std::ffi::OsStr>, arguments: &[&str]) -> Self {
        let (mut child, mut line) = (
            world
                .command(program)
                .args(arguments)
                .stdout(Stdio::piped())
                .stderr(Stdio::null())
                .spawn()
                .unwrap(),
            String::new(),
        );
        BufReader::new(child.stdout.take().unwrap()).read_line(&mut line).unwrap();
        Self(child, line.trim().into())
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// The server's URL, and the answer to a login with its link.
fn log_in(link: &str) -> (&str, (u16, Value)) {
    let (url, code) = (link.split("/?").next().unwrap(), link.split("#login=").last().unwrap());
    (
        url,
        Rest::read(Rest::new(url, "").request("POST /console/login").header("x-login", code).send().unwrap()),
    )
}

fn a_person_approves_a_push_and_applies_a_diff(world: &World) {
    checkout!(world, "tests/clients/console.mjs");
    let _site = pushes::remote(world, "approvals.wait_seconds = 120");
    world.write("app.py", "one\ntwo\n");
    let mcp = Mcp::start(world.fumehood().arg("mcp").env("API_TOKEN", Site::TOKEN));
    let sandbox = mcp.create(json!({"workspace": ".", "name": "dev"}));
    sandbox.sh(&format!(
        "printf 'one\\n\\033[2J{MARKUP}\\n' >app.py; echo 'x' >'{MARKUP}'; echo 'use nix' >.envrc # \x1b[31m"
    ));
    sandbox.call("exec", json!({"command": "python3 -m http.server 8000", "background": true}));
    let (exposed, push) =
        (sandbox.call("expose", json!({"port": 8000})), sandbox.begin("git push origin main"));
    world.request();

    let (console, served) = (
        Running::start(world, crate::harness::binary(), &["console", "--no-open"]),
        Served::start(world, &[]),
    );
    let given = json!({
        "link": console.1, "exposed": exposed["url"], "markup": MARKUP,
        "served": served.url, "agent": served.token, "approver": served.user(world, "boss --role approver").token,
    });
    world.write("../given.json", given.to_string());
    world.sh(&format!("{}node ~/checkout/tests/clients/console.mjs ~/given.json", world.with_node()));

    assert_eq!((&sandbox.finish(push)["exit_code"], pushes::refs(world)), (&json!(0), "main one\n".into()));
    assert_eq!([world.read(".envrc"), world.read(MARKUP)], ["use nix\n", "x\n"]);
    assert_eq!(
        Vec::from_iter(world.events("approval_granted").iter().map(|record| text(&record["via"]).to_owned())),
        ["the console"; 2]
    );
    assert_mentions!(log_in(&console.1).1.1, "has been used");
    assert!(
        !world
            .read("../.local/state/fumehood/audit/current.jsonl")
            .contains(console.1.split('=').next_back().unwrap())
    );
}

fn a_click_on_the_notification_opens_it(world: &World) {
    checkout!(world, "tests/clients/desktop.py");
    let _bus = Running::start(
        world,
        "dbus-daemon",
        &["--session", "--print-address", &format!("--address=unix:path={}", world.bus().display())],
    );
    let _desktop =
        Running::start(world, setting("PYTHON").unwrap(), &["../checkout/tests/clients/desktop.py"]);
    let browser = world.write("../browser", "#!/bin/sh\necho $PPID \"$1\" >~/opening; mv ~/opening ~/opened");
    std::fs::set_permissions(&browser, std::fs::Permissions::from_mode(0o755)).unwrap();
    world.configure("rules = [{ action = 'ask', tool = 'create' }]");
    let mcp = Mcp::start(world.fumehood().arg("mcp").env("BROWSER", browser));
    let refusal = mcp.refusal("approval_pending", "create", json!({}));

    eventually("the browser is opened", || world.home.join("opened").exists());
    let opened = world.read("../opened");
    let (console, link) = opened.trim().split_once(' ').unwrap();
    let (url, (_, login)) = log_in(link);
    let queue = Rest::new(url, text(&login["token"])).get("/v1/approvals");
    kill_process(Pid::from_raw(console.parse().unwrap()).unwrap(), Signal::TERM).unwrap();
    assert_mentions!(refusal, text(&queue["approvals"][0]["id"]));
    assert!(!refusal.contains("login") && !refusal.contains(url));
}

cases! {
    a_person_approves_a_push_and_applies_a_diff [NodeClients, Chromium, Git, Python],
    a_click_on_the_notification_opens_it [Desktop, PythonClient],
}
