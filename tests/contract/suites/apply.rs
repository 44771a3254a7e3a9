use std::fs;

use rustix::process::Signal;
use serde_json::json;

use crate::harness::{World, eventually, text};
use crate::{assert_mentions, cases};

fn a_second_apply_holds_only_the_second_edit(world: &World) {
    world.sh("git init -q; echo CANARY >.env; echo 0 | tee a b; chmod 640 a; git add -A; git commit -qm one");
    let mcp = world.mcp();
    let (sandbox, other) = (mcp.on_project(), mcp.on_project());
    other.sh("touch theirs");
    sandbox.sh("echo 1 >a");
    assert_eq!(sandbox.apply()["applied"], json!(["a"]));
    sandbox.sh("echo 2 >b");
    let second = sandbox.apply();
    assert_eq!((&second["applied"], &sandbox.apply()["applied"]), (&json!(["b"]), &json!([])));
    assert_eq!(
        world.sh("cat a b .env; stat -c %a a; git status --porcelain"),
        "1\n2\nCANARY\n640\n M a\n M b\n"
    );
    assert_eq!((other.sh("cat a b"), other.changed()), ("1\n2\n".into(), vec!["added theirs".to_owned()]));
    let recorded = &world.events("applied")[1];
    assert_eq!(
        (&recorded["undo_id"], text(&recorded["diff"])),
        (&second["undo_id"], "diff --git a/b b/b\n--- a/b\n+++ b/b\n@@ -1 +1 @@\n+2\n")
    );
    assert!(world.requests().is_empty());
    world.cli_ok(&["audit", "verify"]);

    world.sh("git checkout -q a");
    assert_eq!(sandbox.sh("cat a"), "0\n", "the user's own way of taking it back comes in");
}

fn only_what_was_reviewed_or_approved_is_applied(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    sandbox.sh("echo good >Makefile");
    let digest = sandbox.call("changes", json!({}))["digest"].take();
    sandbox.refusal("approval_pending", "apply", json!({}));
    assert_eq!(world.request()["choices"], json!(["once"]));
    world.answer("approve");
    sandbox.sh("echo evil >Makefile");
    sandbox.refusal("conflict", "apply", json!({"digest": digest}));
    sandbox.refusal("approval_pending", "apply", json!({}));
    assert_eq!(world.sh("ls -A"), "");
}

fn the_policy_decides_what_asks(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    sandbox.sh("mkdir db; touch plain db/schema");
    let policies = [
        ("workspace.apply = 'never'", "denied"),
        ("profile = 'explore'", "denied"),
        ("[[rules]]\ntool = 'apply'\npath = 'db/'\naction = 'deny'", "denied"),
        ("workspace.apply = 'ask_always'", "approval_pending"),
    ];
    for (config, code) in policies {
        world.configure(config);
        sandbox.refusal(code, "apply", json!({}));
    }
    assert_eq!(world.sh("ls -A"), "");
    world.answer("deny");

    world.configure("");
    world.sh("mkdir ../other");
    mcp.refusal("approval_pending", "create", json!({"workspace": "../other"}));
    world.answer("approve");
    let outside = mcp.create(json!({"workspace": "../other"}));
    outside.sh("touch plain");
    outside.refusal("approval_pending", "apply", json!({}));
}

fn no_name_or_link_leads_out_of_the_folder_or_into_git(world: &World) {
    world.sh("git init -q; mkdir ../outside; echo CANARY >../outside/f; ln -s ../outside out; echo 1 >Readme; mkdir d; touch d/f; git add -A; git commit -qm one");
    let (mcp, before) = (world.mcp(), world.inventory());
    let refused = [
        "mkdir .GIT; touch .GIT/config",
        "mkdir 'd/.git '; touch 'd/.git /x'",
        "ln -s /etc/passwd l",
        "ln -s ../.. d/l",
        "ln -s .git/hooks l",
        "ln -s d/../.. l",
    ];
    for plant in refused {
        let sandbox = mcp.on_project();
        sandbox.sh(&format!("touch plain; {plant}"));
        assert_mentions!(sandbox.refusal("denied", "apply", json!({})), "never applied");
        world.cli_err(&["changes", &sandbox.id, "--patch"]);
    }
    for plant in [
        "touch README",
        "touch x X",
        "mkdir D; touch D/g",
        "touch $'caf\\xc3\\xa9' $'cafe\\xcc\\x81'",
        "ln -s out/f l",
    ] {
        let sandbox = mcp.on_project();
        sandbox.sh(&format!("touch plain; {plant}"));
        assert_eq!(sandbox.apply()["conflicts"].as_array().unwrap().len(), 1, "{plant}");
    }
    assert_eq!((world.inventory(), world.requests().len()), (before, 0));

    let sandbox = mcp.on_project();
    sandbox.sh("echo evil | tee d/f d/new");
    world.sh("rm -r d; ln -s ../outside d");
    assert_mentions!(sandbox.apply()["conflicts"], "a link at d");
    let sandbox = mcp.on_project();
    sandbox.sh("rm out; mkdir out; echo mine >out/f; mv Readme README");
    sandbox.apply();
    assert_eq!(world.sh("cat out/f README ../outside/*"), "mine\n1\nCANARY\n");
}

fn a_file_that_was_left_out_is_never_overwritten(world: &World) {
    world.configure("workspace.exclude = ['private']");
    world.sh("echo CANARY | tee .env private; git init -q --bare store");
    let (mcp, before) = (world.mcp(), world.inventory());
    let sandbox = mcp.on_project();
    sandbox.sh("mkdir -p store/hooks; echo CANARY | tee .env private store/hooks/update");
    assert_eq!(sandbox.apply()["conflicts"].as_array().unwrap().len(), 3);
    assert_eq!(world.inventory(), before);
}

fn undo_keeps_later_edits_and_goes_back_one_apply_at_a_time(world: &World) {
    world.sh("seq 9 >f");
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    sandbox.sh("sed -i s/1/one/ f");
    let first = sandbox.apply()["undo_id"].take();
    sandbox.sh("mkdir -p a/b; echo new >a/b/c");
    sandbox.apply();
    world.sh("sed -i s/9/user/ f; echo mine >a/b/c");
    world.cli_ok(&["shutdown"]);
    assert_mentions!(world.cli_err(&["undo"]), "CONFLICT a/b/c");
    world.write("a/b/c", "new\n");
    world.cli_ok(&["undo"]);
    world.cli_ok(&["undo", text(&first)]);
    assert_eq!(world.sh("ls -A; xargs <f"), "f\n1 2 3 4 5 6 7 8 user\n");
    assert_mentions!(world.cli_err(&["undo"]), "not_found");
}

fn a_kill_in_mid_apply_leaves_the_folder_wholly_old_or_wholly_new(world: &World) {
    const FILES: usize = 3000;
    (0..FILES).for_each(|number| drop(world.write(format!("d/{number}"), "old\n")));
    let count =
        |word: &str| world.sh(&format!("cat d/* | grep -cx {word} || true")).trim().parse::<usize>().unwrap();
    for (word, kills_daemon, kills_mover) in [("a", true, false), ("b", false, true), ("c", true, true)] {
        let mcp = world.mcp();
        let sandbox = mcp.on_project();
        sandbox.sh(&format!("for f in d/*; do echo {word} >$f; done"));
        let call = mcp.begin_call("apply", sandbox.with(json!({})));
        let began = std::time::Instant::now();
        while fs::read_to_string(world.project.join("d/0")).is_ok_and(|text| text.trim() != word) {
            assert!(began.elapsed().as_secs() < 120, "the apply has not begun");
        }
        let is_mover = |pid: &_| {
            fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| line.starts_with(b"fumehood\0land\0"))
        };
        let mover = kills_mover.then(|| world.children_of_daemon().into_iter().find(is_mover)).flatten();
        kills_daemon.then(|| world.kill_daemon());
        mover.map(|mover| rustix::process::kill_process(mover, Signal::KILL));
        let outcome = mcp.finish_call(call);
        if kills_daemon && kills_mover {
            world.cli_ok(&["ls"]);
        }
        eventually("the staging folder is gone", || world.sh("ls -A") == "d\n");
        assert_eq!(world.sh("cat d/* | uniq -c | wc -l; ls d | wc -l"), format!("1\n{FILES}\n"));
        assert!(kills_daemon || (count(word) == FILES) == outcome.is_ok(), "{outcome:?}");
        assert!(kills_mover || count(word) == FILES);
    }
}

/// The daemon runs in a mount namespace of its own, where the project is a small disk.
fn a_full_disk_leaves_the_folder_as_it_was(world: &World) {
    let script = r#"mount -t tmpfs -o size=1m none "$PWD"; cd "$PWD"; echo old >a
        git init -q; git add a; git -c user.name=a -c user.email=a@example.com commit -qm one
        "$0" create --name s --workspace . >/dev/null; "$0" exec s -- 'echo new >a; head -c 3000000 /dev/urandom >z'
        "$0" apply s --branch b 2>&1; find .git -size +99k; "$0" apply s 2>&1; ls -A; cat a; "$0" shutdown"#;
    let own_user: &[_] = if rustix::process::geteuid().is_root() { &["-m"] } else { &["-cm", "--keep-caps"] };
    let output = world
        .command("unshare")
        .args(own_user)
        .args(["sh", "-c", script])
        .arg(crate::harness::binary())
        .output()
        .unwrap();
    assert_mentions!(
        String::from_utf8_lossy(&[output.stdout, output.stderr].concat()),
        "nothing was written",
        "No space left",
        "\n.git\na\nold\n",
        "nothing was committed",
        "on that disk\nfumehood: "
    );
}

cases! {
    a_second_apply_holds_only_the_second_edit [Git],
    only_what_was_reviewed_or_approved_is_applied,
    the_policy_decides_what_asks,
    no_name_or_link_leads_out_of_the_folder_or_into_git [Git],
    a_file_that_was_left_out_is_never_overwritten [Git],
    undo_keeps_later_edits_and_goes_back_one_apply_at_a_time,
    a_kill_in_mid_apply_leaves_the_folder_wholly_old_or_wholly_new,
    a_full_disk_leaves_the_folder_as_it_was [Git],
}
