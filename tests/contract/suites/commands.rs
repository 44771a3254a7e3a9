use serde_json::json;

use crate::harness::{World, eventually, text};
use crate::{assert_mentions, cases};

fn a_failing_command_is_a_result(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    let result = sandbox.exec("echo out; echo err >&2; exit 3");
    assert_eq!(
        (&result["exit_code"], &result["stdout"], &result["stderr"]),
        (&json!(3), &json!("out\n"), &json!("err\n"))
    );
    assert_eq!([&result["running"], &result["timed_out"], &result["truncated"]], [false; 3]);
    assert_eq!(sandbox.exec("kill -9 $$")["exit_code"], 137);
    let unknown = sandbox.exec("no-such-program");
    assert_eq!(unknown["exit_code"], 127);
    assert_mentions!(unknown["stderr"], "no-such-program", "not found");
}

fn cwd_env_and_stdin_reach_the_command(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.create(json!({"env": {"A": "sandbox", "B": "sandbox"}}));
    let arguments = json!({"command": "pwd; echo $A $B; wc -c", "cwd": "/tmp", "env": {"B": "call"}, "stdin": "x".repeat(1 << 20)});
    assert_eq!(sandbox.call("exec", arguments)["stdout"], "/tmp\nsandbox call\n1048576\n");
    assert_eq!(sandbox.sh("pwd; echo $B"), "/workspace\nsandbox\n");
    assert_eq!(
        sandbox.call("exec", json!({"command": "echo unread", "stdin": "x".repeat(1 << 20)}))["stdout"],
        "unread\n"
    );
    assert_mentions!(
        sandbox.refusal("not_found", "exec", json!({"command": "true", "cwd": "nowhere"})),
        "/workspace/nowhere"
    );
}

fn a_child_left_behind_neither_delays_the_result_nor_dies(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    assert_eq!(sandbox.sh("sleep 300 & echo hi"), "hi\n");
    assert_eq!(sandbox.sh("setsid sleep 300 & echo hi"), "hi\n");
    eventually("both children run", || sandbox.sleepers(300) == 2);
    sandbox.sh("(sleep 0.2; echo late; touch survived) &");
    eventually("a late write does not kill", || sandbox.exec("test -e survived")["exit_code"] == 0);
}

fn nothing_waits_for_a_terminal(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    assert_eq!(sandbox.sh("cat"), "");
    sandbox.sh("git init -q && seq 9999 >f && git add f");
    assert_eq!(sandbox.exec("git commit")["exit_code"], 1);
    assert_mentions!(sandbox.sh("git commit -qm one && git -p log -p | tail -1"), "9999");
}

fn the_command_reaches_the_shell_untouched(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    assert_eq!(sandbox.sh("cat <<'END'\n$x 'y\"\nEND"), "$x 'y\"\n");
    let unclosed = sandbox.exec("echo 'open");
    assert_eq!(unclosed["exit_code"], 2);
    assert_mentions!(unclosed["stderr"], "EOF");
    assert_eq!(sandbox.exec("-x")["exit_code"], 127);
    assert_eq!(sandbox.sh("yes | head -1; echo ${PIPESTATUS[0]}"), "y\n141\n");
}

fn a_timeout_keeps_the_output_and_kills_the_whole_tree(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    sandbox.sh("sleep 300 &");
    let command = "echo a; trap '' TERM; (setsid sleep 301 &); sleep 301 & sleep 301";
    let result = sandbox.call("exec", json!({"command": command, "timeout_seconds": 1}));
    assert_eq!(
        (&result["timed_out"], &result["running"], &result["stdout"]),
        (&json!(true), &json!(false), &json!("a\n"))
    );
    eventually("its sleeps are gone", || sandbox.sleepers(301) == 0);
    assert_eq!(sandbox.sleepers(300), 1, "another command's child is spared");
}

fn a_timeout_holds_in_the_background_too(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    let started =
        sandbox.call("exec", json!({"command": "sleep 300", "background": true, "timeout_seconds": 1}));
    let result = sandbox
        .call("process", json!({"action": "read", "process_id": started["process_id"], "wait_seconds": 60}));
    assert_eq!((&result["timed_out"], &result["exit_code"]), (&json!(true), &json!(137)));
}

fn cancelling_a_call_kills_its_tree(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    let call = mcp.begin_call("exec", sandbox.with(json!({"command": "setsid sleep 300 & sleep 300"})));
    eventually("both sleeps run", || sandbox.sleepers(300) == 2);
    mcp.send(json!({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": call}}));
    eventually("both sleeps are gone", || sandbox.sleepers(300) == 0);
}

fn a_long_command_returns_a_handle_and_each_byte_once(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    let command = "echo one; until test -e go; do sleep 0.05; done; echo two; exit 4";
    let first = sandbox.call("exec", json!({"command": command, "wait_seconds": 1}));
    assert_eq!((&first["running"], first.get("exit_code")), (&json!(true), None));
    sandbox.sh("touch go");
    let read = json!({"action": "read", "process_id": first["process_id"], "wait_seconds": 60});
    let second = sandbox.call("process", read.clone());
    assert_eq!(format!("{}{}", text(&first["stdout"]), text(&second["stdout"])), "one\ntwo\n");
    assert_eq!((&second["running"], &second["exit_code"]), (&json!(false), &json!(4)));
    assert_eq!(sandbox.call("process", read)["stdout"], "");
}

fn a_background_command_can_be_listed_and_signalled(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    let command = "trap 'echo bye; exit 5' INT; while :; do sleep 300; done";
    let id = &sandbox.call("exec", json!({"command": command, "background": true}))["process_id"];
    eventually("the trap is set", || sandbox.sleepers(300) == 1);
    let listed = &sandbox.call("process", json!({"action": "list"}))["processes"][0];
    assert_eq!(
        (&listed["process_id"], &listed["command"], &listed["running"]),
        (id, &json!(command), &json!(true))
    );
    let result = sandbox.call(
        "process",
        json!({"action": "signal", "process_id": id, "signal": "SIGINT", "wait_seconds": 60}),
    );
    assert_eq!((&result["exit_code"], &result["stdout"]), (&json!(5), &json!("bye\n")));
    sandbox.refusal("not_found", "process", json!({"action": "read", "process_id": "p9999"}));
    sandbox.refusal("invalid_argument", "process", json!({"action": "read"}));
}

fn an_unread_result_outlasts_many_later_commands(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    let started = sandbox.call("exec", json!({"command": "sleep 0.1; echo kept", "background": true}));
    (0..220).for_each(|_| drop(sandbox.sh(":")));
    assert!(sandbox.call("process", json!({"action": "list"}))["processes"].as_array().unwrap().len() <= 100);
    let read = json!({"action": "read", "process_id": started["process_id"], "wait_seconds": 60});
    assert_eq!(sandbox.call("process", read)["stdout"], "kept\n");
}

fn long_output_keeps_its_ends_and_says_where_the_rest_is(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    let result = sandbox.exec(r"echo START; head -c 2000000 /dev/zero | tr '\0' x; echo END");
    let stdout = text(&result["stdout"]);
    assert!(
        result["truncated"] == true
            && stdout.starts_with("START\n")
            && stdout.ends_with("xEND\n")
            && stdout.len() < 30_000
    );
    let notice: Vec<_> = stdout.lines().find(|line| line.contains("left out")).unwrap().split(' ').collect();
    let shown = stdout.bytes().filter(|&byte| byte == b'x').count();
    assert_eq!(notice[1].parse::<usize>().unwrap() + shown, 2_000_000);
    let path = notice.iter().find(|word| word.starts_with('/')).unwrap();
    assert_eq!(sandbox.sh(&format!("wc -c <{path}")), "2000010\n");
}

fn output_is_cut_only_between_characters(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    let euros = sandbox.sh(r"yes € | head -100000 | tr -d '\n'");
    assert!(euros.starts_with('€') && euros.ends_with('€') && !euros.contains('\u{fffd}'));
    assert_eq!(sandbox.sh(r"printf 'a\377b'"), "a\u{fffd}b");

    let command = r"printf '\342\202'; until test -e go; do sleep 0.05; done; printf '\254'";
    let first = sandbox.call("exec", json!({"command": command, "wait_seconds": 1}));
    sandbox.sh("touch go");
    let second = sandbox
        .call("process", json!({"action": "read", "process_id": first["process_id"], "wait_seconds": 60}));
    assert_eq!([&first["stdout"], &second["stdout"]], ["", "€"]);
}

fn endless_output_takes_bounded_storage_and_reports_the_loss(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.create(json!({"disk_mb": 64, "memory_mb": 128}));
    let id = &sandbox.call("exec", json!({"command": "yes | head -c 300000000", "background": true}))["process_id"];
    assert_eq!(sandbox.sh("echo responsive"), "responsive\n");
    let result = sandbox.call("process", json!({"action": "read", "process_id": id, "wait_seconds": 100}));
    assert_eq!((&result["exit_code"], &result["truncated"]), (&json!(0), &json!(true)));
    assert_mentions!(result["stdout"], "lost");
    assert!(sandbox.sh("du -sm /tmp | cut -f1").trim().parse::<u32>().unwrap() < 20);
}

fn many_commands_at_once_each_get_their_own_result(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    let calls: Vec<_> = (0..40)
        .map(|n| mcp.begin_call("exec", sandbox.with(json!({"command": format!("echo {n}; exit {n}")}))))
        .collect();
    for (n, call) in calls.into_iter().enumerate() {
        let result = mcp.finish_call(call).unwrap();
        assert_eq!((&result["exit_code"], text(&result["stdout"])), (&json!(n), &*format!("{n}\n")));
    }
}

cases! {
    a_failing_command_is_a_result,
    cwd_env_and_stdin_reach_the_command,
    a_child_left_behind_neither_delays_the_result_nor_dies,
    nothing_waits_for_a_terminal [Git],
    the_command_reaches_the_shell_untouched,
    a_timeout_keeps_the_output_and_kills_the_whole_tree,
    a_timeout_holds_in_the_background_too,
    cancelling_a_call_kills_its_tree,
    a_long_command_returns_a_handle_and_each_byte_once,
    a_background_command_can_be_listed_and_signalled,
    an_unread_result_outlasts_many_later_commands,
    long_output_keeps_its_ends_and_says_where_the_rest_is,
    output_is_cut_only_between_characters,
    endless_output_takes_bounded_storage_and_reports_the_loss,
    many_commands_at_once_each_get_their_own_result,
}
