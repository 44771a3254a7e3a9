//! Running a server: its metrics, its log, its traces, and its end.

use serde_json::{Value, json};

use crate::harness::{Rest, Served, World, binary, eventually, setting};
use crate::{assert_mentions, cases, checkout};

fn prometheus_and_opentelemetry_can_read_what_it_tells(world: &World) {
    checkout!(world, "tests/clients/telemetry.py");
    world.sh(&format!(
        "{} ~/checkout/tests/clients/telemetry.py {}",
        setting("PYTHON").unwrap().display(),
        binary().display()
    ));
}

fn each_request_is_one_line_of_json(world: &World) {
    let mut served = Served::start(world, &["--log-format=json"]);
    let ada = served.user(world, "ada");
    ada.refused(404, "GET /v1/sandboxes/%1b%0a/file?path=CANARY", Value::Null);
    served.terminate();
    assert!(served.server.wait().unwrap().success());
    let log = world.read("../serve.log");
    let lines = Vec::from_iter(log.lines().map(|line| line.parse::<Value>().unwrap()));
    let fields = ["message", "method", "path", "status", "user", "code"].map(|name| &lines[0][name]);
    assert_eq!(
        json!(fields),
        json!(["request", "GET", "/v1/sandboxes/%1b%0a/file", 404, "user:ada", "not_found"])
    );
    assert_eq!((&lines[2]["message"], log.contains("CANARY")), (&json!("stopping"), false));
}

fn a_drain_lets_calls_finish_and_sandboxes_stay(world: &World) {
    let (mut served, mcp) = (Served::start(world, &[]), world.mcp());
    let (rest, probe) = (served.rest(), Rest::new(&served.url, ""));
    let health = || Rest::read(probe.request("GET /healthz").header("Host", "192.0.2.1").send().unwrap());
    assert_eq!(health(), (200, "ok\n".into()));
    let (sandbox, events) = (rest.create(json!({"name": "dev"})), rest.events("GET /v1/events", Value::Null));
    let inside =
        |command| mcp.call("exec", json!({"sandbox_id": "dev", "command": command}))["exit_code"] == 0;
    std::thread::scope(|scope| {
        let call = scope
            .spawn(|| rest.sh(&sandbox, "touch began; until test -e go; do sleep 0.05; done; echo finished"));
        eventually("it has begun", || inside("test -e began"));
        served.terminate();
        eventually("it drains", || health().0 == 503);
        assert_mentions!(rest.refused(503, "GET /v1/sandboxes", Value::Null), "shutting down");
        inside("touch go");
        assert_eq!(call.join().unwrap(), "finished\n");
    });
    assert!(events.count() > 0 && served.server.wait().unwrap().success());

    let mut next = Served::start(world, &["--drain-seconds=0"]);
    let endless = next
        .rest()
        .events(&format!("POST {sandbox}/exec/stream"), json!({"command": "cat began; sleep 601"}));
    next.terminate();
    assert!(next.server.wait().unwrap().success() && inside("pgrep -f 'sleep 60[1]'"));
    drop(endless);
}

fn systemd_finds_no_fault_in_the_unit(world: &World) {
    let unit = include_str!("../../../packaging/fumehood.service")
        .replace("/usr/bin/fumehood", &binary().to_string_lossy());
    world.write("fumehood.service", unit);
    assert_eq!(
        world.sh("XDG_RUNTIME_DIR=$PWD systemd-analyze --user --man=no verify ./fumehood.service 2>&1"),
        ""
    );
}

cases! {
    prometheus_and_opentelemetry_can_read_what_it_tells [PythonClient],
    each_request_is_one_line_of_json,
    a_drain_lets_calls_finish_and_sandboxes_stay,
    systemd_finds_no_fault_in_the_unit [Systemd],
}
