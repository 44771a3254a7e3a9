//! Input for running commands, terminals, and ports that begin to listen.

use serde_json::{Value, json};

use crate::harness::{Sandbox, Terminal, World, eventually, text};
use crate::{assert_mentions, cases};

fn write(sandbox: &Sandbox<'_>, started: &Value, input: Option<&str>) -> Value {
    let process = &started["process_id"];
    sandbox.call(
        "process",
        json!({"action": "write", "process_id": process, "input": input, "wait_seconds": 30}),
    )
}

fn a_repl_is_driven_from_prompt_to_prompt(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    let repl = sandbox.call("exec", json!({"command": "python3 -q", "tty": true}));
    assert_eq!((&repl["stdout"], &repl["running"]), (&json!(">>> "), &json!(true)));
    let slow = "import time; time.sleep(1); print('\\x1b[31m10%\\r99%\\x1b[0m', 'é')\n";
    assert!(text(&write(&sandbox, &repl, Some(slow))["stdout"]).ends_with("\n99% é\n>>> "));
    assert_mentions!(write(&sandbox, &repl, Some("input('Name? ')\n")), "Name? \"");
    assert_mentions!(write(&sandbox, &repl, Some("\u{3}")), "KeyboardInterrupt");
    assert_mentions!(write(&sandbox, &repl, Some("6 * 7\n")), "42");
    assert_eq!(write(&sandbox, &repl, None)["exit_code"], 0);

    let brief = sandbox
        .call("exec", json!({"command": "stty size >&2; seq 3000 | tail -n 2000; exit 3", "tty": true}));
    let shown = text(&brief["stdout"]);
    assert!(
        shown.starts_with("50 200\n1001\n") && shown.ends_with("\n3000\n") && brief["exit_code"] == 3,
        "{brief}"
    );
}

fn only_a_background_command_keeps_its_input_open(world: &World) {
    world.configure("rules = [{ tool = 'exec', command = 'deploy*', action = 'deny' }]");
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    let echo = sandbox.call(
        "exec",
        json!({"command": "while read line; do echo \"<$line>\"; done; exit 4", "background": true}),
    );
    assert_eq!(write(&sandbox, &echo, Some("a secret\n"))["stdout"], "<a secret>\n");
    let writing = |started: &Value, input| json!({"action": "write", "process_id": started["process_id"], "input": input});
    sandbox.refusal("denied", "process", writing(&echo, "cd x && deploy now\n"));
    assert_eq!(write(&sandbox, &echo, None)["exit_code"], 4);
    assert!(!json!(world.audit()).to_string().contains("a secret"));

    let closed = sandbox.call("exec", json!({"command": "cat; sleep 300", "wait_seconds": 0}));
    for started in [&closed, &echo] {
        assert_mentions!(
            sandbox.refusal("invalid_argument", "process", writing(started, "x")),
            "its input is closed"
        );
    }
}

fn a_port_is_mentioned_once_it_listens(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    let script = "import socket, time
time.sleep(0.5); server = socket.create_server(('', 8123)); input()
time.sleep(0.5); server = socket.create_server(('', 8124)); input()";
    let server =
        sandbox.call("exec", json!({"command": format!("python3 -c \"{script}\""), "background": true}));
    let read = || {
        sandbox.call("process", json!({"action": "read", "process_id": server["process_id"]}))["listening"]
            .take()
    };
    let mut ports = Value::Null;
    eventually("a port is mentioned", || {
        ports = read();
        !ports.is_null()
    });
    assert_eq!((ports, read()), (json!([8123]), Value::Null));

    // The number of sockets ends as it began.
    sandbox.call(
        "process",
        json!({"action": "write", "process_id": server["process_id"], "input": "\n", "wait_seconds": 0}),
    );
    eventually("its successor is mentioned", || read() == json!([8124]));
}

fn a_person_gets_a_shell_that_follows_their_window_and_cannot_drive_their_terminal(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.create(json!({"env": {"PROMPT_COMMAND": "PS1='ready> '"}}));
    let resize =
        "stty rows 30 cols 90; (until test -e resize; do sleep 0.1; done; stty rows 40 cols 100 </dev/tty) &";
    let mut terminal = Terminal::after(world, resize, &format!("shell {} && stty -a", sandbox.id));
    terminal
        .reply("ready> ", r"printf '\e]52;c;aGk=\a\e[31m%s\e[0m\n' $TERM; stty size; echo $((1 + 1)) >made");
    terminal.reply(
        "30 90",
        "until test \"$(stty size)\" = '40 100'; do sleep 0.1; done; echo $((6 * 7))%; sleep 300",
    );
    world.write("resize", "");
    terminal.expect("42%");
    eventually("it sleeps", || sandbox.sleepers(300) == 1);
    terminal.press("\u{3}");
    terminal.reply("ready> ", "exit 0");
    let screen = terminal.finish();
    assert_mentions!(screen, "\u{1b}[31mxterm-256color", " icanon ");
    assert!(!screen.contains("\u{1b}]"), "{screen:?}");
    assert_eq!(sandbox.sh("cat made"), "2\n");
}

cases! {
    a_repl_is_driven_from_prompt_to_prompt [Python],
    only_a_background_command_keeps_its_input_open,
    a_port_is_mentioned_once_it_listens [Python],
    a_person_gets_a_shell_that_follows_their_window_and_cannot_drive_their_terminal,
}
