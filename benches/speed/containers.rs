//! Containers inside an embedded sandbox, against the same client's on an engine of the host's.

use std::path::PathBuf;
use std::process::Command;

use serde_json::json;

use crate::client::fumehood;
use crate::{Client, Comparison, ROUND_PAUSE, timed};

pub fn measure() {
    let names = ["BENCH_ENGINE", "BENCH_REGISTRY", "TEST_DOCKER_CLIENTS", "TEST_PYTHON"];
    let [Ok(engine), Ok(registry), Ok(clients), Ok(python)] =
        names.map(|name| std::env::var(format!("FUMEHOOD_{name}")))
    else {
        return println!("not run: it needs FUMEHOOD_{}", names.join(", FUMEHOOD_"));
    };
    let path = format!("{clients}/bin:{}:/usr/bin", PathBuf::from(python).parent().unwrap().display());
    let state = tempfile::tempdir().unwrap();
    let config = format!("images.allow = ['{registry}/*']\nenv.REGISTRY = '{registry}'");
    std::fs::write(state.path().join("config.toml"), config).unwrap();
    let (folder, tests) =
        (tempfile::tempdir().unwrap(), include_str!("../../tests/clients/containers_test.py"));
    std::fs::write(folder.path().join("containers_test.py"), tests).unwrap();
    let mut client =
        Client::of(fumehood(state.path()).arg("mcp").env("PATH", &path).current_dir(&folder), state);
    let sandbox =
        client.call("create", json!({"workspace": ".", "runtime": "embedded"}))["sandbox_id"].take();
    let on_host = [
        ("PATH", &*path),
        ("DOCKER_HOST", &engine),
        ("REGISTRY", &registry),
        ("TESTCONTAINERS_RYUK_DISABLED", "true"),
    ];
    for (what, line, rounds, target) in [
        ("`docker run --rm IMAGE true`", "docker run --rm --entrypoint true $REGISTRY/postgres:15", 40, 0.25),
        (
            "a Testcontainers test on PostgreSQL",
            "python -m unittest containers_test.Servers.test_postgres",
            8,
            1.0,
        ),
    ] {
        let mut comparison = Comparison::default();
        for _ in 0..rounds {
            let result = timed(&mut comparison.ours, || {
                client.call("exec", json!({"sandbox_id": sandbox, "command": line}))
            });
            assert_eq!(result["exit_code"], 0, "{result}");
            std::thread::sleep(ROUND_PAUSE);
            let mut peer = Command::new("/usr/bin/bash");
            peer.args(["-c", line]).env_clear().envs(on_host).current_dir(&folder);
            let output = timed(&mut comparison.theirs, || peer.output().unwrap());
            assert!(output.status.success(), "{output:?}");
            std::thread::sleep(ROUND_PAUSE);
        }
        comparison.report(what, "the host's Docker", target);
    }
}
