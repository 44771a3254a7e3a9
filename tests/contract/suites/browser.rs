//! A real development server, opened in a real browser.

use serde_json::json;

use crate::harness::{World, eventually, setting, text};
use crate::{assert_mentions, cases};

/// It shows what the server says over its WebSocket, as a hot update would come.
const SCRIPT: &str = r#"
import { word } from "./word.js";
const socket = await new Promise((resolve) => { import.meta.hot.on("pong", resolve); import.meta.hot.send("ping"); });
await fetch(`/seen/${word}-${socket}`);
"#;
const CONFIG: &str = r#"
export default { plugins: [{ name: "echo", configureServer({ ws, middlewares }) {
    ws.on("ping", (_, client) => client.send("pong", "live"));
    middlewares.use("/seen", (request, response) => response.end(console.log(`the page saw ${request.url}`)));
} }] };
"#;
/// No name resolves, so the browser itself calls nobody.
const CHROMIUM: [&str; 7] = [
    "--headless",
    "--no-sandbox",
    "--no-proxy-server",
    "--disable-popup-blocking",
    "--disable-background-networking",
    "--remote-debugging-port=0",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
];

/// Keeps the page open until the server's log, which `read` returns piece by piece, has these words.
fn visit(world: &World, url: &str, words: &str, read: impl Fn() -> String) -> String {
    let mut browser = world.command("timeout");
    browser.args(["60", "chromium"]).args(CHROMIUM).arg(url).stderr(std::process::Stdio::null());
    let (mut browser, mut log) = (browser.spawn().unwrap(), String::new());
    eventually("the page has run", || {
        log += &read();
        log.contains(words)
    });
    rustix::process::kill_process(rustix::process::Pid::from_child(&browser), rustix::process::Signal::TERM)
        .unwrap();
    browser.wait().unwrap();
    log
}

fn vite_serves_a_live_page_through_expose(world: &World) {
    let [node, modules] = ["NODE", "NODE_MODULES"].map(|name| setting(name).unwrap());
    world.configure(&format!("host.show = [{:?}, {modules:?}]", node.ancestors().nth(2).unwrap()));
    world.write("index.html", "<script type='module' src='/main.js'></script>");
    world.write("main.js", SCRIPT);
    world.write("word.js", "export const word = 'compiled';");
    world.write("vite.config.mjs", CONFIG);
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    let vite = format!("{} {}/vite/bin/vite.js", node.display(), modules.display());
    let server = sandbox.call("exec", json!({"command": vite, "background": true}));
    let read = || sandbox.call("process", json!({"action": "read", "process_id": server["process_id"]}));
    eventually("it listens", || read()["listening"] == json!([5173]));

    let url = sandbox.call("expose", json!({"port": 5173}))["url"].take();
    let log = visit(world, text(&url), "the page saw", || text(&read()["stdout"]).into());
    assert_mentions!(log, "the page saw /compiled-live");
}

fn a_page_cannot_navigate_to_a_host_that_the_sandbox_may_not_reach(world: &World) {
    let outside = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    outside.set_nonblocking(true).unwrap();
    let leak = format!("http://{}/leak", outside.local_addr().unwrap());
    // A second tab tells of the end, a while after the page has tried to leave.
    let page = format!(
        "<script>fetch('/folder').then(() => {{ open('/report.html'); location = '{leak}'; }})</script>"
    );
    world.write("index.html", page);
    world.write("folder/index.html", "");
    world.write("report.html", "<script>setTimeout(() => fetch('/done'), 1000)</script>");
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    let server = sandbox
        .call("exec", json!({"command": "python3 -m http.server -b 127.0.0.1 8000", "background": true}));
    let read = || sandbox.call("process", json!({"action": "read", "process_id": server["process_id"]}));
    eventually("it listens", || read()["listening"] == json!([8000]));
    let url = sandbox.call("expose", json!({"port": 8000}))["url"].take();
    let log = visit(world, text(&url), "/done", || text(&read()["stderr"]).into());
    assert_mentions!(log, "GET /folder/ ");
    assert_eq!(outside.accept().unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
}

/// Firefox's own calls go to a proxy that is not there.
const FIREFOX_SETTINGS: &str = r#"
user_pref("network.proxy.type", 1);
user_pref("network.proxy.socks", "127.0.0.1");
user_pref("network.proxy.socks_port", 1);
user_pref("network.proxy.socks_remote_dns", true);
user_pref("network.proxy.failover_direct", false);
user_pref("network.proxy.allow_bypass", false);
user_pref("network.dns.disabled", true);
"#;

fn firefox_runs_a_page_only_once_the_user_has_agreed(world: &World) {
    world.write("index.html", "<img src='/ran'>");
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    let server = sandbox
        .call("exec", json!({"command": "python3 -m http.server -b 127.0.0.1 8000", "background": true}));
    let read = || sandbox.call("process", json!({"action": "read", "process_id": server["process_id"]}));
    eventually("it listens", || read()["listening"] == json!([8000]));
    let url = sandbox.call("expose", json!({"port": 8000}))["url"].take();
    let url = text(&url);
    world.sh(&format!("mkdir ~/profile && cat >~/profile/user.js <<'END'{FIREFOX_SETTINGS}END"));
    // The screenshot is taken once the page has loaded.
    let open = || {
        world.sh(&format!(
            "timeout 90 firefox-esr --headless --profile ~/profile --screenshot ~/page.png {url} 2>&1"
        ));
        text(&read()["stderr"]).to_owned()
    };
    assert_eq!(open(), "");

    let press = |origin: &str| {
        let browser = "-A Mozilla/5.0 -H 'Sec-Fetch-Mode: navigate'";
        world.sh(&format!("curl -si {browser} -H 'Origin: {origin}' -d '' '{url}//a?b'"))
    };
    assert_mentions!(press("http://other.test"), "403");
    assert_eq!(world.events("unconfined").len(), 0);
    assert_mentions!(press(url), "303", &format!("{url}//a?b"));
    assert_eq!(world.events("unconfined").len(), 1);
    assert_mentions!(open(), "GET /ran ");
}

cases! {
    firefox_runs_a_page_only_once_the_user_has_agreed [Python, Firefox],
    a_page_cannot_navigate_to_a_host_that_the_sandbox_may_not_reach [Python, Chromium],
    vite_serves_a_live_page_through_expose [NodeClients, Chromium],
}
