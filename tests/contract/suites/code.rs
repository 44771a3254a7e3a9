//! `run_code`.

use serde_json::{Value, json};

use crate::harness::{Sandbox, World, eventually, text};
use crate::{assert_mentions, cases};

fn javascript(sandbox: &Sandbox<'_>, code: &str) -> Value {
    sandbox.call("run_code", json!({"code": code, "language": "javascript"}))
}

fn python_keeps_its_variables_and_shows_values_and_tracebacks(world: &World) {
    world.write("helper.py", "def half(n):\n    return n / 0\n");
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    let first = sandbox
        .python("import os, sys, helper\nx = 20\nprint('é', end='')\nos.system('cat; echo child >&2');");
    assert_eq!(json!([first["stdout"], first["stderr"], first["result"]]), json!(["é", "child\n", "0"]));
    assert_eq!(sandbox.python("x += 1")["result"], Value::Null);
    assert_eq!(sandbox.python("import asyncio\nawait asyncio.sleep(0)\n{'x': x * 2}")["result"], "{'x': 42}");
    assert_eq!(
        sandbox.python("import pickle\nclass A: pass\ntype(pickle.loads(pickle.dumps(A()))).__name__")["result"],
        "'A'"
    );

    let error = sandbox.python("y = 1\nhelper.half(x)")["error"].take();
    assert!(
        text(&error).starts_with("Traceback (most recent call last):\n  File \"<cell 5>\", line 2"),
        "{error}"
    );
    assert_mentions!(error, "helper.half(x)", "return n / 0", "ZeroDivisionError");
    assert_mentions!(sandbox.python("def (")["error"], "SyntaxError", "def (");
    assert_mentions!(sandbox.python("sys.exit(3)")["error"], "SystemExit: 3");
    assert_mentions!(sandbox.python("'\\ud800' + 'a' * 10**6")["result"], "characters left out");
    assert_eq!(sandbox.python("y")["result"], "1");
}

fn javascript_does_the_same(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    assert_eq!(javascript(&sandbox, "const x = 1; console.log(require('path').sep)")["stdout"], "/\n");
    assert_eq!(
        javascript(&sandbox, "const x = await Promise.resolve(21); ({x: x * 2, big: 1n})")["result"],
        "{ x: 42, big: 1n }"
    );
    assert_eq!(
        javascript(&sandbox, "(await import('node:os')).EOL + {import() { return 'import(1)' }}.import()")["result"],
        r"'\nimport(1)'"
    );
    let error = javascript(&sandbox, "function f() { null.y }\nf()")["error"].take();
    assert_mentions!(error, "TypeError", "at f (cell-4:1:");
    assert!(!text(&error).contains("node:"), "{error}");
    assert_mentions!(javascript(&sandbox, "let (")["error"], "SyntaxError");
    assert_mentions!(
        javascript(
            &sandbox,
            "setTimeout(() => { throw 'late' }); await new Promise(go => setTimeout(go, 50))"
        )["stderr"],
        "late"
    );
    assert_eq!(javascript(&sandbox, "x")["result"], "21");
}

fn a_timeout_or_a_cancellation_interrupts_and_keeps_the_state(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    let endless = [
        ("python", "while True: pass"),
        ("python", "import time; time.sleep(300)"),
        ("javascript", "for (;;) {}"),
        ("javascript", "await new Promise(() => {})"),
    ];
    for (language, code) in endless {
        let run = |code, seconds| {
            sandbox.call("run_code", json!({"code": code, "language": language, "timeout_seconds": seconds}))
        };
        run("kept = 7", 60);
        let result = run(code, 1);
        assert!(
            result["timed_out"] == true && text(&result["error"]).to_lowercase().contains("interrupt"),
            "{result}"
        );
        assert_eq!(run("kept", 60)["result"], "7");
    }
    let call =
        mcp.begin_call("run_code", sandbox.with(json!({"code": "open('begun', 'w'); time.sleep(300)"})));
    eventually("it has begun", || sandbox.exec("test -e begun")["exit_code"] == 0);
    mcp.send(json!({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": call}}));
    assert_eq!(sandbox.python("kept")["result"], "7");
}

fn an_interpreter_that_dies_is_started_again_and_says_so(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    let died = sandbox.python("x = 1; print('last words'); import os; os._exit(9)");
    assert_mentions!(died, "last words", "exited with 9", "variables and imports are gone");
    assert_mentions!(sandbox.python("x")["error"], "NameError");

    let deaf = "import signal, time; signal.signal(2, signal.SIG_IGN); time.sleep(300)";
    assert_mentions!(
        sandbox.call("run_code", json!({"code": deaf, "timeout_seconds": 1})),
        "was killed",
        "are gone"
    );
    sandbox.sh(&format!("kill -9 {}", text(&sandbox.python("import os; os.getpid()")["result"])));
    eventually("it has ended", || {
        !sandbox.call("process", json!({"action": "list"})).to_string().contains("\"running\":true")
    });
    assert_mentions!(sandbox.python("1 + 1"), "\"2\"", "this ran in a new one");

    let bare = mcp.create(json!({"env": {"PATH": "/absent"}}));
    assert_mentions!(bare.refusal("unavailable", "run_code", json!({"code": "1"})), "no python3");
}

fn a_replay_repeats_code_and_input(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    sandbox.python("name = 'made'");
    sandbox.python("open(name, 'w').write('x'); 1 / 0");
    let process =
        &sandbox.call("exec", json!({"command": "head -n 1 >typed", "background": true}))["process_id"];
    sandbox.call(
        "process",
        json!({"action": "write", "process_id": process, "input": "a\n", "wait_seconds": 30}),
    );
    sandbox.call("destroy", json!({}));
    assert_mentions!(world.cli_ok(&["replay"]), "agrees: 3 steps are the same", "0 files differ");
}

cases! {
    python_keeps_its_variables_and_shows_values_and_tracebacks [Python],
    javascript_does_the_same [Node],
    a_timeout_or_a_cancellation_interrupts_and_keeps_the_state [Python, Node],
    an_interpreter_that_dies_is_started_again_and_says_so [Python],
    a_replay_repeats_code_and_input [Python],
}
