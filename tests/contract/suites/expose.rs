//! Exposed ports, which are the only way into a sandbox's network.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use serde_json::json;

use crate::harness::{Mcp, Sandbox, World, eventually, text};
use crate::{assert_mentions, cases};

const SERVER: &str = "
from http.server import *
class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.headers['Upgrade']:
            self.wfile.write(b'HTTP/1.1 101 OK\\r\\nUpgrade: websocket\\r\\nConnection: Upgrade\\r\\n\\r\\n')
            return self.wfile.write(self.rfile.readline().upper())
        self.send_response(200)
        self.send_header('Set-Cookie', 'own=1; Path=/')
        self.send_header('Content-Security-Policy', 'img-src *; Report-URI http://elsewhere.test')
        self.end_headers()
        self.wfile.write(f'served, cookie {self.headers[\"Cookie\"]}'.encode())
ThreadingHTTPServer(('127.0.0.1', 8000), Handler).serve_forever()
";

fn expose(sandbox: &Sandbox<'_>, port: u64) -> String {
    text(&sandbox.call("expose", json!({"port": port}))["url"]).into()
}

fn get(world: &World, flags: &str, url: &str) -> String {
    world.sh(&format!("curl -si {flags} {url} || true"))
}

fn serving(world: &World, sandbox: &Sandbox<'_>) -> String {
    sandbox.call("exec", json!({"command": "python3", "stdin": SERVER, "background": true}));
    let url = expose(sandbox, 8000);
    eventually("the server answers", || get(world, "", &url).contains("served"));
    url
}

fn a_url_leads_to_one_port_until_the_sandbox_ends(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    assert_mentions!(get(world, "", &expose(&sandbox, 8000)), "502", "nothing listens on port 8000");
    let url = serving(world, &sandbox);
    assert_eq!(world.cli_ok(&["expose", &sandbox.id, "8000"]), url);

    let place = url.strip_prefix("http://").unwrap();
    let mut socket = TcpStream::connect(place).unwrap();
    write!(socket, "GET / HTTP/1.1\r\nHost: {place}\r\nOrigin: {url}\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\r\n").unwrap();
    let mut socket = BufReader::new(socket);
    assert_mentions!(
        (&mut socket).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect::<String>(),
        " 101 "
    );
    socket.get_mut().write_all(b"ping\n").unwrap();
    assert_eq!(std::io::read_to_string(socket.take(5)).unwrap(), "PING\n");

    let proxy = sandbox.sh("echo -n ${http_proxy##*:}").parse().unwrap();
    assert_mentions!(get(world, "", &expose(&sandbox, proxy)), "nothing listens");
    sandbox.refusal("invalid_argument", "expose", json!({"port": 65536}));
    sandbox.call("destroy", json!({}));
    eventually("the port is closed", || TcpStream::connect(place).is_err());
}

fn a_page_is_kept_to_allowed_hosts_and_apart_from_other_sites(world: &World) {
    world.configure("network.allow = ['cdn.example.test']");
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    let url = serving(world, &sandbox);
    assert_mentions!(
        get(world, "", &url),
        "content-security-policy: default-src 'self'",
        "https://cdn.example.test",
        "form-action"
    );
    assert!(!get(world, "", &url).contains("elsewhere"));
    assert_mentions!(get(world, "-A Mozilla/5.0 -b 'another=secret; own=1'", &url), "served, cookie own=1");
    assert_mentions!(
        get(world, "-H 'Sec-Fetch-Site: cross-site' -H 'Sec-Fetch-Dest: document'", &url),
        "served"
    );
    let from = |page: &str| get(world, &format!("-H 'Sec-Fetch-Site: same-site' -e {page}/"), &url);
    assert_mentions!(from(&expose(&sandbox, 3000)), "served");
    assert_mentions!(from("http://127.0.0.1:1"), " 403 ");
    for foreign in [
        "Host: rebound.example.test",
        "Origin: http://example.test",
        "Origin: null",
        "Sec-Fetch-Site: cross-site",
        "Sec-Fetch-Site: same-site",
        "Service-Worker: script",
    ] {
        assert_mentions!(get(world, &format!("-H '{foreign}'"), &url), " 403 ");
    }
}

fn another_user_of_the_machine_is_refused(world: &World) {
    const OTHER: &str = "setpriv --reuid 4242 --regid 4242 --clear-groups";
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    let url = serving(world, &sandbox);
    let port = url.rsplit(':').next().unwrap();
    let has_ipv6 = std::net::TcpListener::bind("[::1]:0").is_ok();
    let mapped = format!("--connect-to '::[::ffff:127.0.0.1]:{port}'");
    for flags in ["", "--interface lo"].into_iter().chain(has_ipv6.then_some(&*mapped)) {
        assert_mentions!(get(world, flags, &url), "served");
        let refused = world.sh(&format!("{OTHER} curl -si {flags} {url}"));
        assert_mentions!(refused, " 403 ", "the user who runs Fumehood");
    }

    // The kernel lists a closed socket as root's.
    let server = "python3 -u -m http.server 3000 2>log";
    sandbox.call("exec", json!({"command": server, "background": true}));
    let url = expose(&sandbox, 3000);
    eventually("the server answers", || get(world, "", &url).contains(" 200 "));
    let send = format!(
        r"printf 'GET /unheard HTTP/1.1\r\nHost: localhost\r\n\r\n' >/dev/tcp/{}",
        url[7..].replace(':', "/")
    );
    world.sh(&format!("{OTHER} bash -c \"for n in {{1..20}}; do {send}; done\""));
    get(world, "", &format!("{url}/last"));
    assert_eq!(sandbox.sh("grep -o -e /unheard -e /last log"), "/last\n");

    let by_sudo = Mcp::start(world.fumehood().arg("mcp").env("SUDO_UID", "4242"));
    let url = serving(world, &by_sudo.sandbox());
    assert_mentions!(world.sh(&format!("{OTHER} curl -s {url}")), "served");
}

fn visits_keep_a_sandbox_alive(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.create(json!({"ttl_seconds": 3}));
    let url = expose(&sandbox, 8000);
    for _ in 0..20 {
        assert_mentions!(get(world, "", &url), "nothing listens");
        std::thread::sleep(Duration::from_millis(200));
    }
    eventually("it expires", || mcp.call("list", json!({}))["sandboxes"] == json!([]));
}

fn it_says_when_nothing_listens(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    let notes = |port: u16| sandbox.call("expose", json!({"port": port}))["notes"].take();
    assert_mentions!(notes(8000), "nothing listens on port 8000");
    serving(world, &sandbox);
    assert!(notes(8000).is_null());
    assert_mentions!(notes(3000), "nothing listens on port 3000", "8000");
    assert_mentions!(
        String::from_utf8_lossy(&world.cli(&["expose", &sandbox.id, "3000"]).stderr),
        "nothing listens"
    );
}

/// Serves the workspace, and returns a function that fetches one of its files.
fn serving_files<'a>(world: &'a World, sandbox: &Sandbox<'_>) -> impl Fn(&str) -> String + use<'a> {
    sandbox.call("exec", json!({"command": "python3 -m http.server 8000", "background": true}));
    let url = expose(sandbox, 8000);
    eventually("the server answers", || get(world, "", &url).contains(" 200 "));
    move |path| get(world, "", &format!("{url}/{path}"))
}

fn a_page_follows_the_users_edits_under_the_current_policy(world: &World) {
    world.write("both", "1\n2\n3\n4\n5\n");
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    let page = serving_files(world, &sandbox);
    sandbox.sh("sed -i s/1/agent/ both");
    world.sh("sed -i s/5/user/ both");
    eventually("the edit is served", || page("both").ends_with("agent\n2\n3\n4\nuser\n"));

    world.configure("workspace.exclude = ['private']");
    world.write("private", "kept out");
    world.write("new/file", "later");
    eventually("the new file is served", || page("new/file").ends_with("later"));
    assert_mentions!(page("private"), " 404 ");
    assert_mentions!(sandbox.exec("true")["notes"], "merged", "both");
    assert_eq!(sandbox.changed().len(), 1);
}

fn edits_neither_reach_a_paused_sandbox_nor_keep_one_alive(world: &World) {
    world.write("file", "first");
    let mcp = world.mcp();
    let paused = mcp.on_project();
    expose(&paused, 8000);
    world.cli_ok(&["pause", &paused.id]);
    let idle = mcp.create(json!({"workspace": ".", "ttl_seconds": 3}));
    expose(&idle, 8000);
    let mut saves = 0;
    eventually("it expires", || {
        saves += 1;
        world.write("file", saves.to_string());
        !mcp.call("list", json!({}))["sandboxes"].to_string().contains(&idle.id)
    });
    let was_synced = |id: &str| world.events("synced").iter().any(|record| record.to_string().contains(id));
    assert!(was_synced(&idle.id) && !was_synced(&paused.id));
    assert_eq!(paused.listed()["state"], "paused");
    world.cli_ok(&["resume", &paused.id]);
    eventually("the edits come in", || was_synced(&paused.id));
}

cases! {
    another_user_of_the_machine_is_refused [Curl, Python, Root],
    it_says_when_nothing_listens [Curl, Python],
    a_page_follows_the_users_edits_under_the_current_policy [Curl, Python],
    edits_neither_reach_a_paused_sandbox_nor_keep_one_alive,
    a_url_leads_to_one_port_until_the_sandbox_ends [Curl, Python],
    a_page_is_kept_to_allowed_hosts_and_apart_from_other_sites [Curl, Python],
    visits_keep_a_sandbox_alive [Curl],
}
