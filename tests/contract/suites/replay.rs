//! A reviewer's check of what an agent says that it did.

use serde_json::json;

use crate::harness::{Site, Terminal, World};
use crate::{assert_mentions, cases};

fn it_starts_from_the_same_state_and_says_what_differs(world: &World) {
    world.write("given", "then");
    let mcp = world.mcp();
    let sandbox = mcp.create(json!({"workspace": ".", "name": "n", "env": {"A": "b"}}));
    sandbox
        .call("write_file", json!({"path": "script", "content": "test $(cat given)$A = thenb && cat >copy"}));
    assert_eq!(sandbox.call("exec", json!({"command": "sh script", "stdin": "input"}))["exit_code"], 0);
    let server = sandbox.call("exec", json!({"command": "sleep 300", "background": true}));
    sandbox
        .call("process", json!({"action": "signal", "process_id": server["process_id"], "wait_seconds": 60}));
    sandbox.exec("exit 4");
    world.write("given", "now");
    assert_mentions!(world.cli_ok(&["replay", "n"]), "agrees: 4 steps are the same", "exit 4");

    sandbox.sh("head -c 9 /dev/urandom >random");
    sandbox.sh(&format!("test $(od -An -N8 -tx8 random) = {}", sandbox.sh("od -An -N8 -tx8 random").trim()));
    sandbox.call("destroy", json!({}));
    let replayed = world.cli_json(&["replay", &sandbox.id]);
    assert_eq!(replayed["files"], json!([{"path": "random", "difference": "content"}]));
    assert_eq!([&replayed["steps"][6]["recorded"], &replayed["steps"][6]["replayed"]], [0, 1]);

    world.sh(&format!(
        "sed -i 's/exit 4/exit 0/' {}/recordings/*/{}.jsonl",
        world.state.display(),
        sandbox.id
    ));
    assert_mentions!(world.cli_err(&["replay", "n"]), "not the one that the audit log names");
}

fn it_outlasts_its_snapshot_and_carries_no_grant(world: &World) {
    world.configure(super::approvals::ASKS);
    let mcp = world.mcp();
    let first = mcp.sandbox();
    first.sh("echo saved >f");
    first.call("snapshot", json!({"name": "s"}));
    let sandbox = mcp.create(json!({"from_snapshot": "s"}));
    sandbox.sh("grep saved f");
    sandbox.refusal("approval_pending", "exec", json!({"command": "touch f"}));
    world.answer("approve --always");
    sandbox.sh("touch f");
    sandbox.call("destroy", json!({}));
    mcp.call("destroy", json!({"snapshot_id": "s"}));
    let steps = &world.cli_json(&["replay", &sandbox.id])["steps"];
    assert_eq!([&steps[0]["outcome"], &steps[1]["outcome"]], ["same", "held_back"]);
}

fn a_command_that_never_finished_proves_nothing(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    sandbox.call("exec", json!({"command": "sleep 300", "background": true}));
    sandbox.call("destroy", json!({}));
    assert_mentions!(world.cli_err(&["replay"]), "CHECKS NOTHING", "1 never finished");
}

fn it_asks_for_the_secrets_that_it_did_not_keep(world: &World) {
    world.configure("env.OWN = 'CANARY-config'");
    let mcp = world.mcp();
    let sandbox = mcp.create(json!({"env": {"A": "CANARY-a"}}));
    sandbox.call("write_file", json!({"path": "early", "content": "CANARY-later"}));
    sandbox.call("exec", json!({"command": "echo $A $OWN CANARY-a >f", "env": {"A": "CANARY-later"}}));
    sandbox.sh("echo mysql -pCANARY-option $A >g");
    assert_mentions!(world.cli_ok(&["replay"]), "agrees: 3 steps", "mysql -p[redacted]");
    sandbox.call("destroy", json!({}));
    assert!(!world.sh(&format!("cat {}/recordings/*/*", world.state.display())).contains("CANARY"));

    assert_mentions!(
        world.cli_err(&["replay"]),
        "values of A, A#2, secret (in `echo mysql -p[redacted]",
        "--env"
    );
    let mut replay = world.fumehood();
    replay.args(["replay", "--env", "A", "-e", "A#2=CANARY-later", "-e", "secret=CANARY-option"]);
    let replayed = replay.env("A", "CANARY-a").output().unwrap();
    assert_mentions!(String::from_utf8_lossy(&replayed.stdout), "agrees: 3 steps", "0 files differ");
}

fn ordinary_work_is_logged_whole_and_needs_no_values(world: &World) {
    let mcp = world.mcp();
    let env =
        json!({"AWS_REGION": "us-east-1", "RUSTFLAGS": "-Dwarnings", "CC": "clang-18", "APP": "workspace"});
    let sandbox = mcp.create(json!({"env": env}));
    sandbox.sh(
        "cat >a.py <<'E'\ndef f(token: Optional[str]):\n  auth = request.user\n  g(x, s3_key=filename)\nE",
    );
    sandbox.sh("grep -n filename a.py; ls /workspace; echo 'auth: refresh sessions' --token-budget 500");
    sandbox.call("destroy", json!({}));
    assert!(!json!(world.audit()).to_string().contains("[redacted]"));
    assert_mentions!(world.cli_ok(&["replay"]), "agrees: 2 steps");
}

fn tokens_in_files_and_in_bulk_input_are_not_recorded(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.create(json!({"name": "s", "env": {"TOKEN": "rm -rf b a"}}));
    sandbox.call("write_file", json!({"path": "f", "content": "A=ghp_CANARY0123456789abcdef\n"}));
    world.write("input", format!("{}ghp_CANARY9876543210abcdef\n", "a line\n".repeat(100_000)));
    let input = std::fs::File::open(world.sh("pwd").trim().to_owned() + "/input").unwrap();
    assert!(
        world.fumehood().args(["exec", "s", "--", "wc -c"]).stdin(input).output().unwrap().status.success()
    );
    sandbox.sh("rm -rf b a");
    sandbox.call("destroy", json!({}));
    assert_mentions!(world.cli_err(&["replay"]), "values of TOKEN, secret, secret#2.");
    assert_mentions!(json!(world.audit()), r#""command":"rm -rf b a""#);
}

fn a_recording_with_its_values_in_it_still_opens(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.create(json!({"env": {"A": "b"}}));
    sandbox.sh("test $A = b");
    let folder = format!("{}/recordings/v1", world.state.display());
    let older = r#"s/,"placeholder":"[^"]*"//; s/"A":"b"/"A":"CANARY"/; s/A = b/A = CANARY/"#;
    world.sh(&format!("sed '{older}' {folder}/{}.jsonl >{folder}/sb_1.jsonl", sandbox.id));
    assert_mentions!(world.cli_ok(&["replay", "sb_1"]), "agrees: 1 steps");
}

fn it_downloads_again_and_changes_nothing_outside(world: &World) {
    let site = Site::start(world);
    site.configure(world, "network.allow = ['a.example.test:{https}', 'a.example.test:{echo}']");
    world.write("../site/f", "text");
    world.sh("git init -q -b main ../site/r; git -C ../site/r commit -q --allow-empty -m one");
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    sandbox.sh(&site.fill("curl -sf https://a.example.test:{https}/files/f"));
    sandbox.sh(&site.fill("git clone -q https://a.example.test:{https}/git/r ~/r"));
    let writes = ["-d a", "-X PUT", "-X PATCH", "-X DELETE", "-H 'X-HTTP-Method-Override: DELETE'"];
    for flags in writes {
        sandbox.sh(&site.fill(&format!("curl -s {flags} https://a.example.test:{{https}}/back")));
    }
    sandbox.sh(&site.fill("exec 3<>/dev/tcp/a.example.test/{echo}; echo order >&3; read <&3; true"));
    sandbox.call("destroy", json!({}));

    let replayed = world.cli_json(&["replay"]);
    let outcomes = Vec::from_iter(replayed["steps"].as_array().unwrap().iter().map(|step| &step["outcome"]));
    assert_eq!(outcomes, [&["same"; 2][..], &["held_back"; 6]].concat(), "{replayed}");
    assert_mentions!(
        replayed["steps"][2]["notes"],
        "a replay does not repeat POST a.example.test",
        "or from a job"
    );
    let orders = site.seen().into_iter().filter(|seen| seen == "order\n").count();
    assert_eq!((site.count("/files/f"), site.count("/back"), orders), (2, writes.len(), 1));
}

fn what_is_typed_or_run_as_code_is_recorded_without_its_secrets(world: &World) {
    world.cli_ok(&["create", "--name", "s", "-e", "A=CANARY-a"]);
    let mut terminal = Terminal::start(world, "exec s --tty -- 'echo ready; head -1 >typed'");
    terminal.expect("ready");
    for keys in ["export DB_PASS=CAN", "ARY-b; echo CANA", "RY-a"] {
        terminal.press(keys);
        terminal.expect(keys);
    }
    terminal.press("\r");
    terminal.finish();
    let mcp = world.mcp();
    mcp.call("run_code", json!({"sandbox_id": "s", "code": "password = 'CANARY-c'\nprint('CANARY-a')"}));
    world.cli_ok(&["destroy", "s"]);
    assert_eq!(world.sh(&format!("grep -rl CANARY {} || true", world.state.join("audit").display())), "");
    assert_mentions!(world.cli_err(&["replay"]), "values of A, DB_PASS, password (in");
    let values = ["replay", "-e", "A=CANARY-a", "-e", "DB_PASS=CANARY-b", "-e", "password=CANARY-c"];
    assert_mentions!(world.cli_ok(&values), "agrees: 2 steps", "0 files differ");
}

fn a_password_in_a_written_settings_file_is_not_recorded(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    sandbox.call("write_file", json!({"path": ".env", "content": "DB_PASSWORD=CANARY\n"}));
    sandbox.call("write_file", json!({"path": "db.yml", "content": "user: me\n"}));
    sandbox.call(
        "edit_file",
        json!({"path": "db.yml", "old_text": "user: me", "new_text": "password: CANARYB"}),
    );
    sandbox.call("destroy", json!({}));
    assert!(!world.sh(&format!("cat {}/recordings/*/*", world.state.display())).contains("CANARY"));
    let replayed = world.cli_ok(&["replay", "-e", "DB_PASSWORD=CANARY", "-e", "password=CANARYB"]);
    assert_mentions!(replayed, "agrees: 3 steps", "0 files differ");
}

cases! {
    a_password_in_a_written_settings_file_is_not_recorded,
    ordinary_work_is_logged_whole_and_needs_no_values,
    tokens_in_files_and_in_bulk_input_are_not_recorded,
    what_is_typed_or_run_as_code_is_recorded_without_its_secrets [Python],
    it_asks_for_the_secrets_that_it_did_not_keep,
    a_recording_with_its_values_in_it_still_opens,
    it_downloads_again_and_changes_nothing_outside [Curl, Git],
    a_command_that_never_finished_proves_nothing,
    it_starts_from_the_same_state_and_says_what_differs,
    it_outlasts_its_snapshot_and_carries_no_grant,
}
