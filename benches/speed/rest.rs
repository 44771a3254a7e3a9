//! The REST API beside MCP on stdio, and a large file both ways.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::Stdio;
use std::time::Instant;

use serde_json::{Value, json};

use crate::client::{Client, fumehood};
use crate::embedded::{daemon, mebibytes};
use crate::{Comparison, WARM_UP, timed, verdict};

const ROUNDS: usize = 1000;
const SIZE: u64 = 1 << 30;
/// In MiB.
const FLAT: f64 = 16.0;

/// One connection, with no threads, as the client on stdio has none.
struct Connection {
    stream: BufReader<TcpStream>,
    token: String,
}

impl Connection {
    fn send(&mut self, line: &str, size: u64, body: impl Read) -> io::Take<impl Read> {
        let head = format!(
            "{line} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {}\r\nContent-Length: {size}\r\n\r\n",
            self.token
        );
        let mut out = io::BufWriter::with_capacity(
            usize::try_from(size).unwrap().min(1 << 20) + 8192,
            self.stream.get_mut(),
        );
        io::copy(&mut head.as_bytes().chain(body), &mut out).and_then(|_| out.flush()).unwrap();
        drop(out);
        let head = Vec::from_iter(
            self.stream.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty()),
        );
        assert!(head[0].starts_with("HTTP/1.1 20"), "{head:?}");
        let size = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
        self.stream.by_ref().take(size.unwrap())
    }

    fn post(&mut self, path: &str, body: Value) -> Value {
        let body = body.to_string();
        serde_json::from_reader(self.send(&format!("POST /v1/{path}"), body.len() as u64, body.as_bytes()))
            .unwrap()
    }
}

pub fn measure() {
    let mut client = Client::start("runtime = 'embedded'");
    let mut command = fumehood(client.state.path());
    command.args(["serve", "--json", "--listen=0", "--rate-limit=100000"]).env("FUMEHOOD_TOKEN", "token");
    let log = std::fs::File::create(client.state.path().join("serve.log")).unwrap();
    let mut server = command.stdout(Stdio::piped()).stderr(log).spawn().unwrap();
    let told: Value =
        BufReader::new(server.stdout.take().unwrap()).lines().next().unwrap().unwrap().parse().unwrap();
    let stream = TcpStream::connect(told["url"].as_str().unwrap().trim_start_matches("http://")).unwrap();
    stream.set_nodelay(true).unwrap();
    let mut rest = Connection { stream: BufReader::with_capacity(1 << 20, stream), token: "token".into() };

    let (mut comparison, sandbox) =
        (Comparison::default(), rest.post("sandboxes", json!({"name": "a"}))["sandbox_id"].take());
    for _ in 0..WARM_UP + ROUNDS {
        timed(&mut comparison.ours, || {
            assert_eq!(rest.post("sandboxes/a/exec", json!({"command": "true"}))["exit_code"], 0)
        });
        timed(&mut comparison.theirs, || client.exec(&sandbox));
    }
    comparison.report("exec over REST", "over MCP on stdio", 1.5);

    let processes = [daemon(client.state.path()), server.id().to_string()];
    let peak = |index: usize| mebibytes(&processes[index], "status", "VmHWM:");
    let (before, began) = ([0, 1].map(peak), Instant::now());
    io::copy(
        &mut rest.send("PUT /v1/sandboxes/a/file?path=big", SIZE, io::repeat(1).take(SIZE)),
        &mut io::sink(),
    )
    .unwrap();
    let up = began.elapsed();
    assert_eq!(
        io::copy(&mut rest.send("GET /v1/sandboxes/a/file?path=big", 0, io::empty()), &mut io::sink())
            .unwrap(),
        SIZE
    );
    let [daemon, front] = [0, 1].map(|index| peak(index) - before[index]);
    println!("1 GiB up: {up:.2?}; down: {:.2?}", began.elapsed() - up);
    println!(
        "    the daemon's peak grew by {daemon:.1} MiB and the server's by {front:.1}, against {FLAT}: {}",
        verdict(daemon.max(front) <= FLAT)
    );
    let _ = server.kill().and_then(|()| server.wait());
}
