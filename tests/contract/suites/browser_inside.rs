//! Real browsers in a sandbox, driven as a project's tests drive them. The proxy refuses the browsers' own calls.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::harness::{Mcp, Sandbox, Site, World, eventually, setting, text};
use crate::{assert_mentions, cases};

const PAGE: &str = r#"<body style="background: teal"><button>Add</button><output>0</output>
<script type="module" src="/main.js"></script>"#;
const SCRIPT: &str = r#"
document.querySelector("button").onclick = () => document.querySelector("output").value++;
document.body.dataset.ready = "";
"#;
const PLAYWRIGHT_TEST: &str = r#"
const { chromium } = require("playwright-core");
require("node:test")("the button counts", async (t) => {
    const browser = await chromium.launch({ executablePath: "/usr/bin/chromium" });
    t.after(() => browser.close());
    const page = await browser.newPage({ viewport: { width: 320, height: 200 } });
    await page.goto("http://localhost:5173");
    await page.locator("[data-ready] button").click();
    t.assert.equal(await page.textContent("output"), "1");
    await page.screenshot({ path: "/tmp/page.png" });
});
"#;
/// Prints the text of each page. Its arguments are the browser, its program, and the URLs.
const VISIT: &str = r#"
const [kind, executablePath, ...urls] = process.argv.slice(2);
const server = require("node:http").createServer((_, response) => response.end("inside")).listen(8000);
require("puppeteer-core").launch({ browser: kind, executablePath, timeout: 0 }).then(async (browser) => {
    for (const url of urls) {
        const page = await browser.newPage();
        const read = () => page.evaluate(() => document.body.innerText.trim());
        console.log(await page.goto(url).then(read, (error) => `${url}: ${error.message}`));
    }
    await browser.close();
    server.close();
});
"#;
const CHROMIUM: &str = "chrome /usr/bin/chromium";
const OUTSIDE: &str = "https://api.example.test:{https}/files/";
const LOOPBACK: [&str; 9] = [
    "localhost",
    "localhost.",
    "app.localhost",
    "sandbox",
    "127.0.0.1",
    "127.1",
    "127.0.0.2",
    "0.0.0.0",
    "[::1]",
];

fn open(world: &World) -> (Site, Mcp) {
    let [node, modules] = ["NODE", "NODE_MODULES"].map(|name| setting(name).unwrap());
    let site = Site::start(world);
    let show = format!("host.show = [{:?}, {modules:?}]", node.ancestors().nth(2).unwrap());
    site.configure(world, &format!("network.allow = ['api.example.test:{{https}}']\n{show}"));
    world.write("../site/index.html", "outside");
    world.write("visit.cjs", VISIT);
    (site, world.mcp())
}

fn node(arguments: &str) -> String {
    let [node, modules] = ["NODE", "NODE_MODULES"].map(|name| setting(name).unwrap());
    format!("export NODE_PATH={}; {} {arguments}", modules.display(), node.display())
}

/// Runs a command to its end, which on a busy machine takes a browser longer than `exec` waits.
fn run(sandbox: &Sandbox<'_>, command: &str) -> Value {
    let started = sandbox.call("exec", json!({"command": format!("({command}) >/tmp/out 2>&1")}));
    let mut blocked = started["blocked"].as_array().unwrap().clone();
    let mut last = started.clone();
    while last["running"] == true {
        let read = json!({"action": "read", "process_id": started["process_id"], "wait_seconds": 40});
        last = sandbox.call("process", read);
        blocked.extend(last["blocked"].as_array().unwrap().clone());
    }
    let output = sandbox.sh("cat /tmp/out");
    assert_eq!(last["exit_code"], 0, "{output}");
    // Chromium calls this host when it has the time. Pages sign in there too, so its refusal is reported.
    blocked.retain(|refusal| refusal["host"] != "accounts.google.com");
    json!({"output": output, "blocked": blocked})
}

fn a_playwright_test_drives_a_dev_server_and_returns_its_screenshot(world: &World) {
    world.write("index.html", PAGE);
    world.write("main.js", SCRIPT);
    world.write("page.test.cjs", PLAYWRIGHT_TEST);
    let (_site, mcp) = open(world);
    let sandbox = mcp.on_project();
    let server =
        sandbox.call("exec", json!({"command": node("$NODE_PATH/vite/bin/vite.js"), "background": true}));
    let read = || sandbox.call("process", json!({"action": "read", "process_id": server["process_id"]}));
    eventually("it listens", || read()["listening"] == json!([5173]));

    let tested = run(&sandbox, &node("--test --test-reporter=tap"));
    assert_mentions!(tested["output"], "# pass 1");
    assert_eq!(tested["blocked"], json!([]));
    let arguments = json!({"sandbox_id": sandbox.created["sandbox_id"], "path": "/tmp/page.png"});
    let answer = mcp.request("tools/call", json!({"name": "read_file", "arguments": arguments}));
    let content = answer["result"]["content"].as_array().unwrap();
    let picture = content.iter().find(|part| part["type"] == "image").unwrap();
    assert_eq!(picture["mimeType"], "image/png");
    let size = [320u32, 200].map(u32::to_be_bytes).concat();
    assert_eq!(BASE64_STANDARD.decode(text(&picture["data"])).unwrap()[16..24], size);
}

fn reaches_loopback_and_trusts_the_proxy(world: &World, browser: &str, hosts: &[&str]) {
    let (site, mcp) = open(world);
    let sandbox = mcp.on_project();
    let own = Vec::from_iter(hosts.iter().map(|host| format!("'http://{host}:8000/'"))).join(" ");
    let visited = run(&sandbox, &node(&format!("visit.cjs {browser} {own} {}", site.fill(OUTSIDE))));
    assert_eq!(visited["output"], "inside\n".repeat(hosts.len()) + "outside\n");
    assert!(!visited["blocked"].to_string().contains("example.test"), "{visited}");
    assert_eq!(sandbox.call("changes", json!({}))["files"], json!([]));
}

fn puppeteers_chromium_reaches_loopback_and_trusts_the_proxy(world: &World) {
    reaches_loopback_and_trusts_the_proxy(
        world,
        CHROMIUM,
        &[&LOOPBACK[..], &["[::]", "[::ffff:127.0.0.1]"]].concat(),
    );
}

fn puppeteers_firefox_reaches_loopback_and_trusts_the_proxy(world: &World) {
    reaches_loopback_and_trusts_the_proxy(world, "firefox /usr/bin/firefox-esr", &LOOPBACK);
}

fn chromium_trusts_a_forks_own_authority_and_its_probes_are_not_blocked(world: &World) {
    let (site, mcp) = open(world);
    let visit = site.fill(&format!("chromium --headless --no-proxy-server --dump-dom {OUTSIDE}"));
    let check = |sandbox: &Sandbox<'_>| {
        let visited = run(sandbox, &visit);
        assert_mentions!(visited["output"], "<body>outside</body>");
        assert!(!visited["blocked"].to_string().contains("example.test"), "{}", visited["blocked"]);
        sandbox.sh("cat $SSL_CERT_FILE")
    };
    let sandbox = mcp.sandbox();
    let authority = check(&sandbox);
    let snapshot = &sandbox.call("snapshot", json!({}))["snapshot_id"];
    assert_ne!(check(&mcp.create(json!({"from_snapshot": snapshot}))), authority);
}

fn a_chromium_that_dies_of_its_own_sandbox_gets_the_flag_named(world: &World) {
    let mcp = world.mcp();
    let died = mcp.sandbox().exec("env -u CHROME_EXTRA_FLAGS chromium --headless --dump-dom about:blank");
    assert_mentions!(died["notes"], "--no-sandbox");
}

cases! {
    a_playwright_test_drives_a_dev_server_and_returns_its_screenshot [NodeClients, Chromium],
    puppeteers_chromium_reaches_loopback_and_trusts_the_proxy [NodeClients, Chromium],
    puppeteers_firefox_reaches_loopback_and_trusts_the_proxy [NodeClients, Firefox],
    chromium_trusts_a_forks_own_authority_and_its_probes_are_not_blocked [NodeClients, Chromium],
    a_chromium_that_dies_of_its_own_sandbox_gets_the_flag_named [Chromium],
}
