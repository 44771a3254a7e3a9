use std::io::{Read, Write};
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use serde_json::{Value, json};

use crate::embedded::daemon_figure;
use crate::{Client, Race, WARM_UP, timed, verdict};

const MEGABYTES: usize = 200;
const DOWNLOADS: usize = 15;
const EXECS: usize = 500;

pub fn measure() {
    let port = serve();
    let mut client = Client::start(&format!(
        "runtime = 'embedded'\n[network]\nallow = ['big.test:{port}']\nresolve = {{ 'big.test' = '127.0.0.1' }}"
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
    match std::env::var_os("FUMEHOOD_BENCH_SRT") {
        Some(srt) => {
            let mut race = Race::default();
            for _ in 0..WARM_UP + DOWNLOADS {
                race.ours.push(ours(&mut client, ""));
                race.theirs.push(through_srt(srt.clone().into(), &client, port));
            }
            race.report("a download of 200 MB", "srt", 1.0 / 3.0);
        }
        None => println!("srt was not run: FUMEHOOD_BENCH_SRT must name it"),
    }
    let mut direct: Vec<_> = (0..DOWNLOADS).map(|_| ours(&mut client, "--noproxy '*'")).collect();
    direct.sort();
    println!("the same, by a program that ignores the proxy variables: {:.0?}", direct[DOWNLOADS / 2]);
    let growth = daemon_figure(client.state.path(), "VmHWM:") - before;
    println!(
        "the daemon's peak memory grew by {growth:.1} MiB\n    against a target of 10 MiB: {}",
        verdict(growth <= 10.0)
    );

    let mut race = Race::default();
    for _ in 0..5 {
        (0..EXECS / 5).for_each(|_| timed(&mut race.theirs, || client.exec(&sandbox)));
        let endless = format!("while :; do {}; done", curl("", &format!("big.test:{port}")));
        let process: Value = exec(&mut client, &endless, true)["process_id"].take();
        std::thread::sleep(Duration::from_millis(100));
        (0..EXECS / 5).for_each(|_| timed(&mut race.ours, || client.exec(&sandbox)));
        client.call(
            "process",
            json!({"sandbox_id": sandbox, "action": "signal", "process_id": process, "signal": "KILL"}),
        );
    }
    race.report("an exec beside a download", "idle", 3.0);
}

/// Curl times itself, so neither sandbox's start counts.
fn curl(flags: &str, place: &str) -> String {
    format!("curl -sSf {flags} -o /dev/null -w '%{{size_download}} %{{time_total}}' http://{place}/")
}

fn duration(report: &str) -> Duration {
    let (size, seconds) = report.trim().split_once(' ').unwrap_or_else(|| panic!("curl said {report:?}"));
    assert_eq!(size.parse(), Ok(MEGABYTES * 1_000_000));
    Duration::from_secs_f64(seconds.parse().unwrap())
}

fn through_srt(srt: PathBuf, client: &Client, port: u16) -> Duration {
    let (folder, settings) = (client.state.path(), client.state.path().join("srt.json"));
    let network = json!({"allowedDomains": ["127.0.0.1"], "deniedDomains": []});
    let filesystem = json!({"denyRead": [], "allowWrite": [], "denyWrite": []});
    std::fs::write(&settings, json!({"network": network, "filesystem": filesystem}).to_string()).unwrap();
    let mut command = Command::new(srt);
    command.arg("--settings").arg(settings).args(["-c", &curl("--noproxy ''", &format!("127.0.0.1:{port}"))]);
    let output = command.env("HOME", folder).current_dir(folder).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    duration(&String::from_utf8_lossy(&output.stdout))
}

/// Answers any request on loopback with the download.
fn serve() -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        let megabyte = vec![b'x'; 1_000_000];
        for mut stream in listener.incoming().flatten() {
            let head = format!(
                "HTTP/1.1 200 OK\r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
                MEGABYTES * megabyte.len()
            );
            let asked = stream.read(&mut [0; 4096]).and_then(|_| stream.write_all(head.as_bytes()));
            let _ = asked.and_then(|()| (0..MEGABYTES).try_for_each(|_| stream.write_all(&megabyte)));
        }
    });
    port
}
