//! MCP over HTTP: who gets in, how much they may send, and what is left when they go.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use serde_json::{Value, json};

use crate::harness::{Served, World, eventually};
use crate::{assert_mentions, cases};

const STATUS: &str = "-o /dev/null -w %{http_code}";
const ROUTES: [&str; 6] =
    ["$URL/v1/sandboxes", "$URL/metrics", "$URL/mcp -d {}", "$URL/sse", "$URL/messages -d {}", "$URL/other"];

/// A line that makes one call of the 2026 revision.
fn call(tool: &str, arguments: Value) -> String {
    let about = json!({
        "io.modelcontextprotocol/protocolVersion": "2026-07-28",
        "io.modelcontextprotocol/clientCapabilities": {"elicitation": {}},
    });
    let params = json!({"name": tool, "arguments": arguments, "_meta": about});
    let request = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params});
    format!(
        "ask $URL/mcp -H 'MCP-Protocol-Version: 2026-07-28' -H 'Mcp-Method: tools/call' -H 'Mcp-Name: {tool}' -d '{request}'"
    )
}

fn every_route_wants_the_token_and_its_own_host_and_origin(world: &World) {
    let served = Served::start(
        world,
        &["--allow-host", "agents.example.com", "--allow-origin", "https://app.example.com"],
    );
    for route in ROUTES {
        let status = |start: &str| served.sh(world, &format!("{start} {STATUS} {route}"));
        for start in
            ["curl -s", "curl -s -H 'Authorization: Bearer wrong'", "curl -s -H 'Authorization: Bearer'"]
        {
            assert_eq!(status(start), "401", "{start} {route}");
        }
        for header in [
            "Host: evil.example.com",
            "Origin: https://evil.example.com",
            "Origin: null",
            "Origin: http://127.0.0.1:1",
        ] {
            assert_eq!(status(&format!("ask -H '{header}'")), "403", "{header} {route}");
        }
    }
    let named = " -H 'Host: agents.example.com' -H 'Origin: https://app.example.com'";
    assert_mentions!(served.sh(world, &(call("list", json!({})) + named)), "\"sandboxes\":[]");
    assert_eq!(
        served.sh(world, "curl -s $URL/healthz; stat -c %a ~/.local/state/fumehood/token"),
        "ok\n600\n"
    );
    assert_eq!(Served::start(world, &[]).token, served.token);
}

fn a_body_may_reach_the_limit_and_no_more(world: &World) {
    let (served, line) = (Served::start(world, &[]), call("list", json!({})));
    let (start, request) = line.split_once(" -d ").unwrap();
    let (request, limit) = (request.trim_matches('\''), 32 << 20);
    world.write("most", request.to_owned() + &" ".repeat(limit - request.len()));
    assert_mentions!(served.sh(world, &format!("{start} --data-binary @most; echo >>most")), "\"sandboxes\"");
    for way in ["$URL/mcp", "$URL/mcp -H Expect:", "$URL/messages -H 'Transfer-Encoding: chunked' -H Expect:"]
    {
        assert_eq!(served.sh(world, &format!("ask {STATUS} {way} --data-binary @most")), "413", "{way}");
    }
}

fn the_gate_is_the_same_and_a_sandbox_outlives_its_connection(world: &World) {
    world.configure("rules = [{ action = 'deny', command = 'touch *' }]");
    let served = Served::start(world, &[]);
    let exec = |command| served.sh(world, &call("exec", json!({"sandbox_id": "a", "command": command})));
    served.sh(world, &call("create", json!({"name": "a"})));
    assert_mentions!(exec("expr 6 + 7"), "13");
    assert_mentions!(exec("touch x"), "denied: ");
    assert!(world.audit().iter().any(|record| record["door"] == "http"));
}

fn the_token_approves_nothing(world: &World) {
    world.configure("rules = [{ action = 'ask', tool = 'create' }]");
    let served = Served::start(world, &[]);
    assert_mentions!(served.sh(world, &call("create", json!({}))), "approval_pending: ");
    world.answer("approve");
    assert_mentions!(served.sh(world, &call("create", json!({}))), "sandbox_id");
}

fn a_dropped_connection_ends_its_call_and_leaks_nothing(world: &World) {
    let (served, mcp) = (Served::start(world, &[]), world.mcp());
    let sandbox = mcp.sandbox();
    served.sh(world, &call("list", json!({})));
    let before = served.descriptors();
    served.sh(
        world,
        &(call("exec", sandbox.with(json!({"command": "echo >began; sleep 601"}))) + " -m 3 || true"),
    );

    let client = json!({"name": "curl", "version": "1"});
    let messages = [
        ("initialize", json!({"protocolVersion": "2024-11-05", "capabilities": {}, "clientInfo": client})),
        (
            "tools/call",
            json!({"name": "exec", "arguments": sandbox.with(json!({"command": "echo >>began; sleep 601"}))}),
        ),
    ];
    let posts = messages.map(|(method, params)| {
        format!(
            "ask -f $URL$path -d '{}'",
            json!({"jsonrpc": "2.0", "id": method, "method": method, "params": params})
        )
    });
    let open = "ask $URL/sse -m 4 >events & until path=$(grep -so '/messages.*' events); do sleep 0.05; done";
    served.sh(world, &format!("{open}; {}; wait; echo $path >path", posts.join("; ")));

    assert_eq!(sandbox.sh("cat began"), "\n\n");
    eventually("both commands end", || sandbox.sleepers(601) == 0);
    eventually("every descriptor is closed", || served.descriptors() <= before);
    assert_eq!(served.sh(world, &format!("ask {STATUS} $URL$(cat path) -d {{}}")), "404");
}

fn a_connection_over_the_limit_waits_its_turn(world: &World) {
    let served = Served::start(world, &["--max-connections=200"]);
    let connect = || TcpStream::connect(served.url.trim_start_matches("http://")).unwrap();
    let (mut held, mut late) = (Vec::from_iter((0..200).map(|_| connect())), connect());
    late.write_all(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n").unwrap();
    late.set_read_timeout(Some(Duration::from_millis(300))).unwrap();
    assert!(late.read(&mut [0]).is_err());
    held.pop();
    let mut status = [0; 12];
    late.set_read_timeout(Some(Duration::from_secs(30))).and_then(|()| late.read_exact(&mut status)).unwrap();
    assert_eq!(&status, b"HTTP/1.1 200");
}

fn streams_and_sessions_that_pile_up_lock_nobody_out(world: &World) {
    let served = Served::start(world, &[]);
    let listen = || {
        let (mut stream, mut status) =
            (TcpStream::connect(served.url.trim_start_matches("http://")).unwrap(), [0; 12]);
        write!(
            stream,
            "GET /sse HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {}\r\n\r\n",
            served.token
        )
        .unwrap();
        stream.read_exact(&mut status).unwrap();
        (stream, String::from_utf8_lossy(&status[9..]).into_owned())
    };
    let mut streams = Vec::from_iter((0..128).map(|_| listen()));
    assert_eq!([&streams[127].1, &listen().1], ["200", "429"]);
    streams.pop();
    eventually("there is room again", || listen().1 == "200");

    let params = json!({"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "curl", "version": "1"}});
    let begin = json!({"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": params});
    let ids = served.sh(
        world,
        &format!("ask \"$URL/mcp?[1-513]\" -i -d '{begin}' | grep -i ^mcp-session-id | tr -d '\\r'"),
    );
    let ping = |header| {
        served.sh(
            world,
            &format!(
                r#"ask {STATUS} $URL/mcp -H '{header}' -d '{{"jsonrpc": "2.0", "id": 2, "method": "ping"}}'"#
            ),
        )
    };
    assert_eq!(
        (ids.lines().count(), Vec::from_iter(ids.lines().take(2).map(ping)).join(" ")),
        (513, "404 200".into())
    );
}

fn beyond_loopback_it_wants_tls(world: &World) {
    assert_mentions!(world.cli_err(&["serve", "--listen", "0.0.0.0:0"]), "--tls-cert", "--behind-tls-proxy");
    assert_mentions!(
        world.cli_err(&["serve", "--listen", "0.0.0.0:0", "--behind-tls-proxy"]),
        "--allow-host"
    );
    world.sh("openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1 -keyout key -out chain");
    assert_mentions!(world.cli_err(&["serve", "--tls-cert", "chain", "--tls-key", "chain"]), "PEM");
    let served = Served::start(world, &["--tls-cert", "chain", "--tls-key", "key"]);
    assert!(served.url.starts_with("https://"));
    assert_mentions!(served.sh(world, &(call("list", json!({})) + " --cacert chain")), "\"sandboxes\"");
}

cases! {
    every_route_wants_the_token_and_its_own_host_and_origin [Curl],
    a_body_may_reach_the_limit_and_no_more [Curl],
    the_gate_is_the_same_and_a_sandbox_outlives_its_connection [Curl],
    the_token_approves_nothing [Curl],
    a_dropped_connection_ends_its_call_and_leaks_nothing [Curl],
    a_connection_over_the_limit_waits_its_turn,
    streams_and_sessions_that_pile_up_lock_nobody_out [Curl],
    beyond_loopback_it_wants_tls [Curl, Openssl],
}
