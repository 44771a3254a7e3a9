use std::io::{Read, Write};
use std::net::TcpListener;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde_json::{Value, json};

use crate::embedded::daemon_figure;
use crate::{Client, Comparison, timed, verdict};

const MEGABYTES: usize = 200;
const DOWNLOADS: usize = 15;
const EXECS: usize = 500;

pub fn measure() {
    let certified = rcgen::generate_simple_self_signed(["big.test".into()]).unwrap();
    let (port, secure_port, authority) =
        (serve(None), serve(Some(tls(&certified))), tempfile::NamedTempFile::new().unwrap());
    let base64 = BASE64_STANDARD.encode(certified.cert.der());
    std::fs::write(&authority, format!("-----BEGIN CERTIFICATE-----\n{base64}\n-----END CERTIFICATE-----\n"))
        .unwrap();
    let mut client = Client::start(&format!(
        "runtime = 'embedded'\n[network]\nallow = ['big.test:{port}', 'big.test:{secure_port}']\nresolve = {{ 'big.test' = '127.0.0.1' }}\nextra_ca = [{:?}]",
        authority.path()
    ));
    let sandbox = client.call("create", json!({}))["sandbox_id"].take();
    let exec = |client: &mut Client, command: &str, background: bool| {
        client.call("exec", json!({"sandbox_id": sandbox, "command": command, "background": background}))
    };
    let ours = |client: &mut Client, flags: &str| {
        duration(exec(client, &curl(flags, &format!("big.test:{port}")), false)["stdout"].as_str().unwrap())
    };

    exec(&mut client, &format!("curl -s big.test:{port} | head -c 1000"), false);
    let before = daemon_figure(client.state.path(), "VmHWM:");
    let folder = client.state.path().to_owned();
    if let Some(srt) = srt(&folder) {
        let (mut plain, mut secure) = (Comparison::default(), Comparison::default());
        for _ in 0..3 + DOWNLOADS {
            plain.ours.push(ours(&mut client, ""));
            plain.theirs.push(duration(&srt(&curl("--noproxy ''", &format!("127.0.0.1:{port}")))));
            let inspected = exec(&mut client, &curl("", &format!("https://big.test:{secure_port}")), false);
            secure.ours.push(duration(inspected["stdout"].as_str().unwrap()));
            secure
                .theirs
                .push(duration(&srt(&curl("-k --noproxy ''", &format!("https://127.0.0.1:{secure_port}")))));
        }
        plain.report("a download of 200 MB", "srt", 1.0 / 4.0);
        secure.report("the same over TLS, inspected", "srt, which only tunnels it", None);
    }
    let mut direct: Vec<_> = (0..DOWNLOADS).map(|_| ours(&mut client, "--noproxy '*'")).collect();
    direct.sort();
    println!("the same, by a program that ignores the proxy variables: {:.0?}", direct[DOWNLOADS / 2]);
    let growth = daemon_figure(client.state.path(), "VmHWM:") - before;
    println!(
        "the daemon's peak memory grew by {growth:.1} MiB\n    against a target of 10 MiB: {}",
        verdict(growth <= 10.0)
    );

    let mut comparison = Comparison::default();
    for _ in 0..5 {
        (0..EXECS / 5).for_each(|_| timed(&mut comparison.theirs, || client.exec(&sandbox)));
        let endless = format!("while :; do {}; done", curl("", &format!("big.test:{port}")));
        let process: Value = exec(&mut client, &endless, true)["process_id"].take();
        std::thread::sleep(Duration::from_millis(100));
        (0..EXECS / 5).for_each(|_| timed(&mut comparison.ours, || client.exec(&sandbox)));
        client.call(
            "process",
            json!({"sandbox_id": sandbox, "action": "signal", "process_id": process, "signal": "KILL"}),
        );
    }
    comparison.report("an exec beside a download", "idle", 3.0);
}

/// Curl times itself, so neither sandbox's start counts.
fn curl(flags: &str, place: &str) -> String {
    format!("curl -sSf {flags} -o /dev/null -w '%{{size_download}} %{{time_total}}' {place}/")
}

fn duration(report: &str) -> Duration {
    let (size, seconds) = report.trim().split_once(' ').unwrap_or_else(|| panic!("curl said {report:?}"));
    assert_eq!(size.parse(), Ok(MEGABYTES * 1_000_000));
    Duration::from_secs_f64(seconds.parse().unwrap())
}

/// Returns a function that runs a shell line in `srt` and returns its output.
pub fn srt(home: &Path) -> Option<impl Fn(&str) -> String> {
    let Some(program) = std::env::var_os("FUMEHOOD_BENCH_SRT") else {
        println!("srt was not run: FUMEHOOD_BENCH_SRT must name it");
        return None;
    };
    let network = json!({"allowedDomains": ["127.0.0.1"], "deniedDomains": []});
    let (filesystem, settings) =
        (json!({"denyRead": [], "allowWrite": [], "denyWrite": []}), home.join("srt.json"));
    std::fs::write(&settings, json!({"network": network, "filesystem": filesystem}).to_string()).unwrap();
    Some(move |line: &str| {
        let mut command = Command::new(&program);
        let output = command
            .arg("--settings")
            .arg(&settings)
            .args(["-c", line])
            .env("HOME", home)
            .current_dir(home)
            .output()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    })
}

fn tls(certified: &rcgen::CertifiedKey<rcgen::KeyPair>) -> Arc<ServerConfig> {
    let builder = ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    let builder = builder.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let key = certified.signing_key.serialize_der().try_into().unwrap();
    builder.with_single_cert(vec![certified.cert.der().clone()], key).unwrap().into()
}

/// Answers any request on loopback with the download.
fn serve(tls: Option<Arc<ServerConfig>>) -> u16 {
    fn answer(mut stream: impl Read + Write, megabyte: &[u8]) -> std::io::Result<()> {
        let size = MEGABYTES * megabyte.len();
        let head = format!("HTTP/1.1 200 OK\r\nContent-Length: {size}\r\nConnection: close\r\n\r\n");
        stream.read(&mut [0; 4096]).and_then(|_| stream.write_all(head.as_bytes()))?;
        (0..MEGABYTES).try_for_each(|_| stream.write_all(megabyte))?;
        // `srt` loses the end of a download whose server hangs up first.
        stream.flush().and_then(|()| stream.read(&mut [0]).map(drop))
    }
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        let megabyte = vec![b'x'; 1_000_000];
        for stream in listener.incoming().flatten() {
            let _ = match tls.clone() {
                Some(tls) => answer(StreamOwned::new(ServerConnection::new(tls).unwrap(), stream), &megabyte),
                None => answer(stream, &megabyte),
            };
        }
    });
    port
}
