//! Sandboxes that outlive the client and the daemon, pausing, and volumes.

use std::time::{Duration, UNIX_EPOCH};

use serde_json::json;

use crate::harness::{Mcp, Sandbox, World, eventually, text};
use crate::{assert_mentions, cases};

/// Runs a script once, and returns as soon as `docs/storage.md` promises that its writes outlive a killed daemon.
fn write_durably(world: &World, sandbox: &Sandbox<'_>, script: &str) {
    // An embedded sandbox's folder stays, and a pod runs on, so these lose nothing that a call has acknowledged.
    if ["embedded", "kubernetes"].contains(&world.target.runtime) {
        sandbox.sh(script);
        return;
    }
    // Elsewhere a checkpoint follows the call, perhaps in the background. Checkpoints are dated in whole seconds, so
    // the call outlasts the second of its writes. The wait only reads the store: another call would ask for another
    // checkpoint, and so hide a missing one.
    let seconds = sandbox.sh(&format!("{script}; date +%s; sleep 2")).trim().parse().unwrap();
    let written_at = UNIX_EPOCH + Duration::from_secs(seconds);
    eventually("a checkpoint follows the call", || world.latest_checkpoint() > written_at);
}

fn it_outlives_its_client_and_its_daemon(world: &World) {
    world.write("shared", "one\ntwo\nthree\nfour\n");
    world.configure("services.mark = { command = 'echo start >>~/starts', once = true }");
    let first = world.mcp();
    let created = first.create(
        json!({"name": "dev", "persistent": true, "workspace": ".", "env": {"A": "b"}, "memory_mb": 500}),
    );
    created.sh("sed -i s/one/ONE/ shared; echo new >added; echo home >~/f; chmod 600 ~/f; setsid sleep 300 >/dev/null 2>&1 &");
    let id = created.id.clone();
    drop(first);
    let mcp = world.mcp();
    let sandbox = Sandbox::called(&mcp, "dev");
    assert_eq!(sandbox.sleepers(300), 1);

    world.cli_ok(&["shutdown"]);
    world.write("shared", "one\ntwo\nthree\nFOUR\n");
    assert_eq!(json!([sandbox.listed()["state"], sandbox.listed()["sandbox_id"]]), json!(["stopped", id]));
    assert_mentions!(mcp.refusal("conflict", "create", json!({"name": "dev"})), "persistent");
    let calls = [(); 3].map(|()| sandbox.begin("echo $A; stat -c %a ~/f; cat shared ~/starts"));
    let results = calls.map(|call| sandbox.finish(call));
    assert!(
        results.iter().all(|result| result["stdout"] == "b\n600\nONE\ntwo\nthree\nFOUR\nstart\nstart\n"),
        "{results:?}"
    );
    assert_mentions!(json!(results), "has started again");
    assert_eq!(
        (sandbox.sleepers(300), sandbox.changed()),
        (0, vec!["added added".into(), "modified shared".into()])
    );

    write_durably(world, &sandbox, "echo later >>~/f; echo last >/tmp/f");
    let killed = world.daemon();
    world.kill_daemon();
    eventually("the daemon has died", || world.daemon() != killed);
    eventually("a new daemon answers", || mcp.try_call("list", json!({})).is_ok());
    assert_eq!(sandbox.sh("cat ~/f /tmp/f"), "home\nlater\nlast\n");
    let snapshot = &sandbox.call("snapshot", json!({}))["snapshot_id"];
    assert_eq!(mcp.create(json!({"from_snapshot": snapshot})).sh("cat ~/f"), "home\nlater\n");

    world.cli_ok(&["shutdown"]);
    assert_mentions!(sandbox.call("destroy", json!({}))["notes"], "unapplied changes are kept");
    assert_eq!((sandbox.listed(), world.traces_of(&id)), (json!(null), vec![]));
    sandbox.refusal("not_found", "exec", json!({"command": "true"}));
}

fn it_is_its_projects_alone_and_starts_under_todays_policy(world: &World) {
    world.cli_ok(&["create", "--persistent", "--name", "dev"]);
    world.cli_ok(&["shutdown"]);
    let elsewhere = world.write("../other/f", "");
    let stranger = Mcp::start(world.fumehood().arg("mcp").current_dir(elsewhere.parent().unwrap()));
    assert_eq!(stranger.call("list", json!({}))["sandboxes"], json!([]));
    Sandbox::called(&stranger, "dev").refusal("not_found", "exec", json!({"command": "true"}));

    world.configure("rules = [{ tool = 'create', action = 'deny', reason = 'not today' }]");
    assert_mentions!(world.cli_err(&["resume", "dev"]), "cannot start again", "not today");
    world.configure("");
    assert_mentions!(world.cli_ok(&["resume", "dev"]), "is running");
}

fn an_idle_one_pauses_and_a_call_or_a_visit_wakes_it(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.create(json!({"persistent": true, "ttl_seconds": 2}));
    let ticking = "python3 -m http.server 8000 & while echo >>ticks; do sleep 0.05; done";
    sandbox.call("exec", json!({"command": ticking, "background": true}));
    sandbox.sh("until curl -sf localhost:8000; do sleep 0.1; done");
    let url = sandbox.call("expose", json!({"port": 8000}))["url"].take();
    let ticks = || world.sh(&format!("curl -sf {}/ticks", text(&url))).len();
    let memory = || world.cli_json(&["ls"])["sandboxes"][0]["usage"]["memory_bytes"].as_u64().unwrap();

    eventually("it pauses", || sandbox.listed()["state"] == "paused");
    assert!(memory() > 1 << 20 && sandbox.listed()["state"] == "paused");
    let before = ticks();
    assert_mentions!(world.cli_ok(&["pause", &sandbox.id]), "is paused");
    let paused_at = sandbox.sh("wc -c <ticks").trim().parse::<usize>().unwrap();
    world.cli_ok(&["pause", &sandbox.id]);
    std::thread::sleep(Duration::from_secs(5));
    assert!((before..paused_at + 60).contains(&ticks()), "it went on while it was paused");
    eventually("it goes on", || ticks() > paused_at + 60);
}

fn a_volume_passes_to_the_projects_next_sandbox(world: &World) {
    let elsewhere = world.write("../other/f", "");
    let (mcp, other) =
        (world.mcp(), Mcp::start(world.fumehood().arg("mcp").current_dir(elsewhere.parent().unwrap())));
    let visit = |mcp: &Mcp, folder: &str| {
        let sandbox = mcp.create(json!({"volumes": {"cache": folder}}));
        let seen = sandbox.sh(&format!("mkdir -p {folder}/deep; cd {folder}/deep; echo -n x >>f; cat f"));
        sandbox.call("destroy", json!({}));
        seen
    };
    assert_eq!([visit(&mcp, "~/.cache/a"), visit(&mcp, "/tmp/b"), visit(&other, "/tmp/b")], ["x", "xx", "x"]);
    assert_eq!(mcp.call("list", json!({}))["volumes"].as_array().unwrap().len(), 1);

    world.configure("storage.shared_volumes = ['cache']");
    assert_eq!([visit(&mcp, "/tmp/b"), visit(&other, "/tmp/b")], ["x", "xx"]);
    assert_mentions!(world.cli_ok(&["gc", "--volume", "cache"]), "Removed cache");
    assert_eq!(visit(&mcp, "/tmp/b"), "x");
}

fn destroy_gives_up_no_work_unasked(world: &World) {
    let mcp = world.mcp();
    let [barred, moved] = ["barred", "moved"].map(|folder| {
        world.write(format!("{folder}/f"), "old\n");
        let sandbox = mcp.create(json!({"persistent": true, "workspace": folder}));
        sandbox.sh("echo work >f");
        sandbox
    });
    world.cli_ok(&["shutdown"]);
    world.sh("mv moved elsewhere");
    let snapshot = &moved.call("destroy", json!({}))["snapshot_id"];
    assert_eq!(mcp.create(json!({"from_snapshot": snapshot})).sh("cat f"), "work\n");

    world.configure("rules = [{ tool = 'create', action = 'deny', reason = 'not today' }]");
    assert_mentions!(barred.refusal("denied", "destroy", json!({})), "not today", "`force`");
    assert_eq!(barred.listed()["state"], "stopped");
    assert_mentions!(world.cli_json(&["destroy", "--force", &barred.id])["notes"], "work is lost");
    assert_eq!(world.traces_of(&barred.id), [""; 0]);
}

fn a_volume_reaches_the_setup_and_replaces_no_file(world: &World) {
    world.write("cache/tracked", "old");
    let mcp = world.mcp();
    let create = |mut arguments: serde_json::Value| {
        arguments["volumes"] = json!({"cache": "cache"});
        mcp.create(arguments)
    };
    let first = create(json!({"workspace": "."}));
    let snapshot = first.call("snapshot", json!({}))["snapshot_id"].take();
    first.sh("echo -n stale | tee cache/cached cache/built");
    first.call("destroy", json!({}));

    world.write("cache/tracked", "new");
    let second =
        create(json!({"workspace": ".", "setup": ["cp cache/cached seen; echo -n fresh >cache/built"]}));
    assert_eq!(second.sh("cat cache/tracked seen cache/built"), "newstalefresh");
    assert_eq!(create(json!({"from_snapshot": snapshot})).sh("ls cache"), "tracked\n");
}

cases! {
    destroy_gives_up_no_work_unasked,
    a_volume_reaches_the_setup_and_replaces_no_file,
    it_outlives_its_client_and_its_daemon,
    it_is_its_projects_alone_and_starts_under_todays_policy,
    an_idle_one_pauses_and_a_call_or_a_visit_wakes_it [Python, Curl],
    a_volume_passes_to_the_projects_next_sandbox,
}
