//! Many sandboxes from one snapshot, and snapshots that follow one another.

use serde_json::json;

use crate::harness::{Sandbox, World};
use crate::{assert_mentions, cases};

fn forks_of_a_large_snapshot_are_independent(world: &World) {
    world.write("lib/f", "the user's\n");
    let mcp = world.mcp();
    let original = mcp.on_project();
    original.sh("head -c 70M /dev/urandom >~/big; echo old | tee ~/gone /tmp/f >added");
    let sum = original.sh("cksum <~/big");
    original.call("snapshot", json!({"name": "large"}));
    // Elsewhere each has a copy of its own.
    let count = if world.target.runtime == "embedded" { 20 } else { 2 };
    let calls =
        Vec::from_iter((0..count).map(|_| mcp.begin_call("create", json!({"from_snapshot": "large"}))));
    let forks =
        Vec::from_iter(calls.into_iter().map(|call| Sandbox::of(&mcp, mcp.finish_call(call).unwrap())));
    mcp.call("destroy", json!({"snapshot_id": "large"}));
    world.cli_ok(&["gc"]);
    forks
        .iter()
        .enumerate()
        .for_each(|(number, fork)| drop(fork.sh(&format!("echo {number} | tee -a /tmp/f >>lib/f"))));
    for (number, fork) in forks.iter().enumerate() {
        assert_eq!(fork.sh("cat /tmp/f lib/f"), format!("old\n{number}\nthe user's\n{number}\n"));
    }
    let used = world.sh("du -sm ~/.local/state/fumehood/sandboxes 2>/dev/null | cut -f1");
    assert!(used.trim().parse::<u32>().unwrap() < 160, "{used} MB");

    forks[1].sh("rm ~/gone; mv lib moved");
    assert_eq!(forks[1].changed(), ["added added", "renamed moved/f"]);
    let again = mcp.create(json!({"from_snapshot": forks[1].call("snapshot", json!({}))["snapshot_id"]}));
    assert_eq!(again.sh("cksum <~/big; ls; test ! -e ~/gone"), format!("{sum}added\nmoved\n"));
}

fn a_later_snapshot_misses_no_kind_of_change(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    sandbox.sh("mkdir a b; for f in a/f b/f same dated mapped brief; do echo $f >$f; done; ln same linked; cp -p dated /tmp/was");
    sandbox.python(
        "import mmap\ndef mapping(name):\n    with open(name, 'r+b') as f: return mmap.mmap(f.fileno(), 0)",
    );
    sandbox.python("held = mapping('mapped'); held[:1] = b'1'");
    sandbox.sh("sleep 0.1");
    sandbox.call("snapshot", json!({"name": "first"}));
    sandbox.sh("mv a c; mv b a; mv c b; echo DATED >dated; touch -r /tmp/was dated");
    sandbox.python("held[:1] = b'2'\nwith mapping('brief') as brief: brief[:1] = brief[:1].upper()");
    for (name, earlier) in [("second", "first"), ("third", "second")] {
        sandbox.call("snapshot", json!({"name": name}));
        mcp.call("destroy", json!({"snapshot_id": earlier}));
        let restored = mcp.create(json!({"from_snapshot": name}));
        assert_eq!(
            restored.sh("cat a/f b/f same dated mapped brief; test same -ef linked"),
            "b/f\na/f\nsame\nDATED\n2apped\nBrief\n"
        );
    }
}

fn a_snapshot_is_of_one_moment(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    let writer =
        "mkdir a m z; head -c 20M /dev/urandom >m/slow; while echo >>a/log && echo >>z/log; do :; done";
    sandbox.call("exec", json!({"command": writer, "background": true}));
    let halted = sandbox
        .sh("until test -s z/log; do sleep 0.1; done; setsid sleep 300 >/dev/null & until grep -q sleep /proc/$!/comm; do :; done; kill -STOP $!; echo -n $!");
    let restored = mcp.create(json!({"from_snapshot": sandbox.call("snapshot", json!({}))["snapshot_id"]}));
    assert!(["0\n", "1\n"].contains(&&*restored.sh("echo $(($(wc -c <a/log) - $(wc -c <z/log)))")));
    sandbox.sh("rm z/log; until test -s z/log; do sleep 0.1; done");
    assert_mentions!(sandbox.sh(&format!("grep State /proc/{halted}/status")), "stopped");
}

cases! {
    forks_of_a_large_snapshot_are_independent,
    a_later_snapshot_misses_no_kind_of_change [Python],
    a_snapshot_is_of_one_moment,
}
