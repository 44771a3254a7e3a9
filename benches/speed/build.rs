//! A real build and its tests: some of Go's standard library, from an empty cache.

use std::process::Command;

use serde_json::json;

use crate::{Client, Comparison, timed};

const ROUNDS: usize = 9;
const SCRIPT: &str = r#"export GOCACHE=$(mktemp -d) CGO_ENABLED=0 GOPROXY=off; cd "$GOCACHE"
    /usr/bin/go test -a -vet=off container/... encoding/hex; code=$?; rm -r "$GOCACHE"; exit $code"#;

pub fn measure() {
    let mut client = Client::start("runtime = 'embedded'");
    let (sandbox, mut comparison) = (client.create_and_exec(), Comparison::default());
    for _ in 0..ROUNDS {
        let exec = json!({"sandbox_id": sandbox, "command": SCRIPT, "wait_seconds": 300});
        let inside = timed(&mut comparison.ours, || client.call("exec", exec));
        assert_eq!(inside["exit_code"], 0, "{inside}. Is Debian's golang-go installed?");
        let mut bash = Command::new("/usr/bin/bash");
        bash.args(["-c", SCRIPT]).env_clear().env("PATH", "/usr/bin").env("HOME", client.state.path());
        assert!(timed(&mut comparison.theirs, || bash.output()).unwrap().status.success());
    }
    comparison.report("a build and its tests", "the host", 1.05);
}
