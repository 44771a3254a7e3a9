//! Limits, each tried at its edge and one past it. Every figure here must also be in `docs/limits.md`.

use serde_json::{Map, Value, json};

use crate::harness::{Rest, Served, World, text};
use crate::{assert_mentions, cases};

const TABLE: &str = include_str!("../../../docs/limits.md");
const INVALID: &str = "invalid_argument";
const EXCEEDED: &str = "limit_exceeded";

/// Makes arguments of a given size.
type Arguments = fn(usize) -> Value;

/// Asserts that the row which begins with `what` has these whole words in its limit.
#[track_caller]
fn assert_stated(what: &str, words: &str) {
    let row = TABLE.lines().find(|row| row.starts_with(&format!("| {what}")));
    let limit = row.and_then(|row| row.split('|').nth(2)).unwrap_or_else(|| panic!("no row for {what}"));
    let plain = |cell: &str| format!(" {cell} ").replace(['(', ')', ';'], " ").replace(", ", " ");
    assert!(plain(limit).contains(&plain(words)), "{what}: {words:?} is not in {limit:?}");
}

/// The value of a figure such as `4,095 bytes` or `16 MiB`, which the table must state.
#[track_caller]
fn stated(what: &str, figure: &str) -> usize {
    assert_stated(what, figure);
    let (digits, unit) = figure.split_once(' ').unwrap_or((figure, ""));
    let number: usize = digits.replace(',', "").parse().unwrap();
    match unit {
        "KiB" => number << 10,
        "MiB" => number << 20,
        _ => number,
    }
}

/// Asserts success at `most`, and one past it an error with this code. Returns that error.
#[track_caller]
fn edge(most: usize, code: &str, attempt: impl Fn(usize) -> Result<Value, String>) -> String {
    assert_eq!(attempt(most).err(), None, "at {most}");
    let Err(error) = attempt(most + 1) else { panic!("one more than {most} is taken") };
    assert!(error.starts_with(&format!("{code}: ")), "past {most}, not {code}: {error}");
    error
}

fn filler(size: usize) -> String {
    "x".repeat(size)
}

/// An absolute path, of names that a file system takes.
fn long_path(size: usize) -> String {
    format!("/tmp{}", format!("/{}", filler(99)).repeat(50))[..size].to_owned()
}

fn volumes(count: usize) -> Value {
    let named = Map::from_iter((0..count).map(|n| (format!("v{n}"), json!(format!("~/v{n}")))));
    json!({"volumes": named})
}

fn an_argument_may_reach_its_limit(world: &World) {
    world.configure("network.allow = ['allowed.test']");
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    let cases: [(&str, &str, &str, Arguments); 9] = [
        ("`command`", "120 KiB", "exec", |n| json!({"command": format!("#{}", filler(n - 1))})),
        ("`env`", "120 KiB", "exec", |n| json!({"command": ":", "env": {"A": filler(n - 3)}})),
        ("`content`", "16 MiB", "write_file", |n| json!({"path": "f", "content": filler(n)})),
        ("a path", "4,095 bytes", "write_file", |n| json!({"path": long_path(n), "content": ""})),
        ("a name", "63 characters", "snapshot", |n| json!({"name": filler(n)})),
        ("`reason`", "500", "request_access", |n| json!({"host": "allowed.test", "reason": filler(n)})),
        ("`port`", "65,535", "expose", |n| json!({"port": n})),
        ("`timeout_seconds`", "604,800", "exec", |n| json!({"command": ":", "timeout_seconds": n})),
        ("`wait_seconds`", "604,800", "exec", |n| json!({"command": ":", "wait_seconds": n})),
    ];
    for (what, figure, tool, arguments) in cases {
        let most = stated(what, figure);
        let error = edge(most, INVALID, |n| mcp.try_call(tool, sandbox.with(arguments(n))));
        assert_mentions!(error, &most.to_string());
    }
    let most = stated("`template`", "512 bytes");
    mcp.refusal("not_found", "destroy", json!({"sandbox_id": filler(most)}));
    assert_mentions!(mcp.refusal(INVALID, "destroy", json!({"sandbox_id": filler(most + 1)})), "512");
}

fn a_message_may_reach_its_limit(world: &World) {
    let mcp = world.mcp();
    let ping = |params: String, size: usize| {
        let line =
            format!(r#"{{"jsonrpc":"2.0","id":"edge","method":"ping","params":{{"_meta":{params}}}}}"#);
        mcp.send(format!("{line}{}", " ".repeat(size.saturating_sub(line.len() + 1))));
        let reply = mcp.expect(|message| message["id"] == "edge");
        reply.get("error").map_or(Ok(Value::Null), |error| Err(text(&error["message"]).to_owned()))
    };
    assert_mentions!(edge(stated("an MCP message", "32 MiB"), EXCEEDED, |n| ping("{}".into(), n)), "32 MiB");
    let nested = |depth: usize| format!(r#"{{"a":{}{}}}"#, "[".repeat(depth - 3), "]".repeat(depth - 3));
    assert_mentions!(edge(stated("an MCP message", "127 deep"), INVALID, |n| ping(nested(n), 0)), "nested");
}

fn create_may_ask_for_the_most(world: &World) {
    let mcp = world.mcp();
    let cases: [(&str, &str, &str, Arguments); 7] = [
        ("`setup`", "32 commands", INVALID, |n| json!({"setup": vec![":"; n]})),
        ("volumes", "8", EXCEEDED, volumes),
        ("CPUs", "2", EXCEEDED, |n| json!({"cpus": n})),
        ("memory", "4,096", EXCEEDED, |n| json!({"memory_mb": n})),
        ("disk", "10,240", EXCEEDED, |n| json!({"disk_mb": n})),
        ("processes", "1,024", EXCEEDED, |n| json!({"pids": n})),
        ("idle time", "3,600", EXCEEDED, |n| json!({"ttl_seconds": n})),
    ];
    for (what, figure, code, arguments) in cases {
        let most = stated(what, figure);
        assert_mentions!(edge(most, code, |n| mcp.try_call("create", arguments(n))), &most.to_string());
    }
    let with_services = |count: usize| {
        let lines = Vec::from_iter((0..count).map(|n| format!("s{n} = {{ command = ':', once = true }}")));
        world.configure(&format!("[services]\n{}", lines.join("\n")));
        mcp.try_call("create", json!({}))
    };
    assert_mentions!(edge(stated("services", "16"), EXCEEDED, with_services), "16 services");

    world.configure("approvals.wait_seconds = 0");
    let hosts =
        |count: usize| json!({"allow_hosts": Vec::from_iter((0..count).map(|n| format!("h{n}.test")))});
    let most = stated("`allow_hosts`", "20");
    mcp.refusal("approval_pending", "create", hosts(most));
    assert_mentions!(mcp.refusal(EXCEEDED, "create", hosts(most + 1)), "about 20");
}

fn a_sandbox_may_be_filled_to_each_count(world: &World) {
    world.configure("approvals.wait_seconds = 0");
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    let cases: [(&str, &str, &str, Arguments); 2] = [
        ("exposed ports", "16", "expose", |n| json!({"port": 8000 + n})),
        ("running commands", "128", "exec", |_| json!({"command": "exec sleep 600", "background": true})),
    ];
    for (what, figure, tool, arguments) in cases {
        let most = stated(what, figure);
        for n in 0..most {
            sandbox.call(tool, arguments(n));
        }
        assert_mentions!(sandbox.refusal(EXCEEDED, tool, arguments(most)), figure);
    }
    let ask = |n: usize| json!({"host": format!("h{n}.test"), "reason": "a test"});
    let most = stated("requests open", "8 for a sandbox");
    for n in 0..most {
        sandbox.refusal("approval_pending", "request_access", ask(n));
    }
    assert_mentions!(sandbox.refusal(EXCEEDED, "request_access", ask(most)), "8 for a sandbox");
}

fn a_result_is_whole_up_to_its_limit(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    let (file, folder) = ("yes | head -c $N >f", "mkdir -p d; cd d; seq $N | xargs touch");
    let cases = [
        ("each output in one", "20 KiB", ":", "exec", json!({"command": "yes | head -c $(cat n)"})),
        ("`read_file` of text", "48 KiB", file, "read_file", json!({"path": "f"})),
        ("`read_file` as base64", "24 KiB", file, "read_file", json!({"path": "f", "encoding": "base64"})),
        ("`read_file` of a folder", "1,000 entries", folder, "read_file", json!({"path": "d"})),
    ];
    for (what, figure, script, tool, arguments) in cases {
        let most = stated(what, figure);
        for n in [most, most + 1] {
            sandbox.sh(&format!("N={n}; echo $N >n; {script}"));
            assert_eq!(sandbox.call(tool, arguments.clone())["truncated"], n > most, "{what}: {n}");
        }
    }
    let (sandbox, most) = (mcp.on_project(), stated("one page of `changes`", "200 files"));
    for n in [most, most + 1] {
        sandbox.sh(&format!("seq {n} | xargs touch"));
        assert_eq!(sandbox.call("changes", json!({})).get("next_page").is_some(), n > most, "{n}");
    }
}

fn a_file_may_reach_its_limit(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    let edit = json!({"path": "f", "old_text": "NG", "new_text": "ng"});
    for (what, figure, words, tool, arguments) in [
        ("a picture", "3,750,000 bytes", "3750000", "read_file", json!({"path": "f"})),
        ("a file for `edit_file`", "16 MiB", "16 MiB", "edit_file", edit),
    ] {
        let error = edge(stated(what, figure), EXCEEDED, |n| {
            sandbox.sh(&format!(r"printf '\211PNG' >f; truncate -s {n} f"));
            mcp.try_call(tool, sandbox.with(arguments.clone()))
        });
        assert_mentions!(error, words);
    }
    let error = edge(stated("a compose", "1 MiB"), EXCEEDED, |n| {
        world.write("compose.yaml", format!("services: {{}}\n#{}", filler(n - 14)));
        mcp.try_call("create", json!({"workspace": ".", "compose": "compose.yaml"}))
    });
    assert_mentions!(error, "1 MiB");
    let error = edge(stated("a config file", "1 MiB"), INVALID, |n| {
        world.write("../.config/fumehood/config.toml", format!("#{}", filler(n - 1)));
        mcp.try_call("list", json!({}))
    });
    assert_mentions!(error, "1 MiB");
}

fn a_setting_may_reach_each_end_of_its_range(world: &World) {
    let (mcp, shown) = (world.mcp(), world.cli_json(&["policy", "show"]));
    for (key, usual, range) in [
        ("limits.memory_mb", "4,096", "at least 32"),
        ("limits.disk_mb", "10,240", "at least 1"),
        ("limits.pids", "1,024", "8 to 4,194,304"),
        ("limits.ttl_seconds", "3,600", "1 to 604,800"),
        ("network.max_connections", "200", "1 to 200"),
        ("network.max_sent_mb", "1,024", "at least 1"),
        ("approvals.wait_seconds", "40", "0 to 3,600"),
        ("approvals.expire_seconds", "900", "1 to 604,800"),
        ("storage.max_mb", "51,200", "at least 1"),
        ("storage.snapshot_days", "0", "0 to 3,650"),
        ("storage.volume_days", "30", "0 to 3,650"),
        ("workspace.keep_days", "7", "1 to 3,650"),
        ("audit.replay_days", "7", "0 to 3,650"),
        ("pool.size", "1", "at most 16"),
        ("pool.idle_seconds", "300", "1 to 604,800"),
        ("kubernetes.reserve_percent", "25", "1 to 100"),
        ("kubernetes.schedule_seconds", "20", "1 to 604,800"),
        ("kubernetes.start_seconds", "120", "1 to 604,800"),
        ("kubernetes.max_seconds", "86,400", "1 to 604,800"),
        ("quota.sandboxes", "16", "1 to 4,096"),
        ("quota.snapshots", "100", "0 to 100,000"),
        ("quota.storage_mb", "10,240", "at least 1"),
    ] {
        assert_mentions!(TABLE, &format!("`{key}` ({usual}, {range})"));
        let setting = shown["settings"].as_array().unwrap().iter().find(|setting| setting["key"] == key);
        assert_eq!(setting.unwrap()["value"].to_string(), usual.replace(',', ""), "{key}");
        let ends = range.split(' ').filter_map(|word| word.replace(',', "").parse::<i64>().ok());
        let steps: &[i64] = if range.starts_with("at most") { &[1] } else { &[-1, 1] };
        for (end, step) in ends.zip(steps) {
            world.configure(&format!("{key} = {end}"));
            mcp.call("list", json!({}));
            world.configure(&format!("{key} = {}", end + step));
            assert_mentions!(mcp.refusal(INVALID, "list", json!({})), "is not between", &format!(" {end}"));
        }
    }
}

fn a_request_may_reach_its_limit(world: &World) {
    let served = Served::start(world, &[]);
    let rest = served.rest();
    let create = |key: usize, size: usize| {
        let request = rest.request("POST /v1/sandboxes").header("Idempotency-Key", filler(key));
        Rest::read(request.body(format!("{{}}{}", " ".repeat(size - 2))).send().unwrap())
    };
    let (key, size) = (stated("`Idempotency-Key`", "255 bytes"), stated("a body", "32 MiB"));
    assert_eq!(create(key, size).0, 201);
    for ((status, error), expected, words) in
        [(create(key + 1, 2), 400, "255"), (create(key, size + 1), 413, "32 MiB")]
    {
        assert_eq!(status, expected, "{error}");
        assert_mentions!(error, words);
    }
    let days = stated("tokens", "3,650 days");
    world.cli_ok(&["token", "create", "most", &format!("--expires={days}d")]);
    let longer = format!("--expires={days}d 1s");
    assert_mentions!(world.cli_err(&["token", "create", "more", &longer]), INVALID, "3650 days");
}

cases! {
    an_argument_may_reach_its_limit,
    a_message_may_reach_its_limit,
    create_may_ask_for_the_most,
    a_sandbox_may_be_filled_to_each_count,
    a_result_is_whole_up_to_its_limit,
    a_file_may_reach_its_limit,
    a_setting_may_reach_each_end_of_its_range,
    a_request_may_reach_its_limit,
}
