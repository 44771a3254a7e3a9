use crate::harness::World;
use crate::{assert_mentions, cases};

fn files_and_folders_go_both_ways(world: &World) {
    world.sh("mkdir -p in/deep/empty; head -c 40000000 /dev/urandom >in/big; echo 1 >'in/deep/a b'; chmod +x in/deep/a*; ln -s ../big in/deep/link");
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    let inside = |path: &str| format!("{}:{path}", sandbox.id);
    assert_mentions!(world.cli_ok(&["cp", "in", &inside("")]), "/workspace/in: 2 files");
    world.cli_ok(&["cp", "in/deep/.", &inside("~")]);
    world.cli_ok(&["cp", "in/big", &inside("/tmp/renamed")]);
    sandbox.sh("cmp in/big /tmp/renamed; test -x ~/'a b'");
    world.cli_ok(&["cp", &inside("in"), "out"]);
    world.cli_ok(&["cp", &inside("/tmp/renamed"), "."]);
    let tree = r"find . -printf '%p %m %l\n' -type f -printf '%p %T@\n' | sort";
    assert_eq!(
        world.sh(&format!("cmp renamed in/big; diff -r in out; cd out; {tree}")),
        world.sh(&format!("cd in; {tree}"))
    );
    assert_mentions!(world.cli_err(&["cp", &inside("missing"), "x"]), "not_found");
    assert_mentions!(world.cli_err(&["cp", "missing", &inside("x")]), "not_found");
    assert_mentions!(world.cli_err(&["cp", "a", "b"]), "SANDBOX:PATH");
}

fn what_comes_out_stays_at_its_path_and_out_of_git(world: &World) {
    world.sh("mkdir -p out ../outside; ln -s ../../outside out/through; echo CANARY >../outside/f; ln -s ../../outside/f out/over");
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    sandbox.sh(
        "mkdir -p .git/hooks; echo evil | tee .git/hooks/x over; chmod 6777 over; ln -s /etc/passwd away",
    );
    let contents = format!("{}:.", sandbox.id);
    assert_mentions!(world.cli_json(&["cp", &contents, "out"])["omitted"], ".git", "away");
    assert_eq!(world.sh("ls -A out; stat -c %a out/over"), "over\nthrough\n755\n");
    sandbox.sh("mkdir through; echo evil >through/f");
    world.cli_err(&["cp", &contents, "out"]);
    assert_eq!(world.read("../outside/f"), "CANARY\n");
}

cases! {
    files_and_folders_go_both_ways,
    what_comes_out_stays_at_its_path_and_out_of_git,
}
