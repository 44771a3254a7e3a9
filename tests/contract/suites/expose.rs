//! The one way in.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use serde_json::json;

use crate::harness::{Sandbox, World, eventually, text};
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
    for foreign in [
        "Host: rebound.example.test",
        "Origin: http://example.test",
        "Origin: null",
        "Sec-Fetch-Site: cross-site",
        "Service-Worker: script",
    ] {
        assert_mentions!(get(world, &format!("-H '{foreign}'"), &url), " 403 ");
    }
}

fn visits_keep_a_sandbox_alive(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.create(json!({"ttl_seconds": 3}));
    let url = expose(&sandbox, 8000);
    for _ in 0..20 {
        assert_mentions!(get(world, "", &url), "nothing listens");
        std::thread::sleep(std::time::Duration::from_millis(200));
    }
    eventually("it expires", || mcp.call("list", json!({}))["sandboxes"] == json!([]));
}

cases! {
    a_url_leads_to_one_port_until_the_sandbox_ends [Curl, Python],
    a_page_is_kept_to_allowed_hosts_and_apart_from_other_sites [Curl, Python],
    visits_keep_a_sandbox_alive [Curl],
}
