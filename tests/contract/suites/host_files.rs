//! What a host file has besides its content, and the other programs that write to it.

use std::fs::{self, File};
use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::json;

use crate::harness::{Mcp, World, binary};
use crate::{assert_mentions, cases};

/// Each path's owner, group, mode, access control lists and attributes.
fn attributes(world: &World, paths: &str) -> String {
    world
        .sh(&format!("stat -c '%u %g %a' {paths}; getfacl -cn {paths}; getfattr -d {paths} | grep = || true"))
}

fn a_file_keeps_its_attributes_through_apply_undo_and_cp(world: &World) {
    world.sh("mkdir private; for f in edited deleted moved copied private/f; do echo $f >$f; chmod 660 $f
        setfacl -m u:4321:rw,g::- $f; setfattr -n user.origin -v here $f; test $(id -u) != 0 || chown 1234:5678 $f; done
        chmod 700 private; setfacl -m u:4321:rx private");
    let before = attributes(world, "edited deleted moved private private/f");
    let (mcp, of_file) = (world.mcp(), attributes(world, "edited"));
    let (sandbox, of_folder) = (mcp.on_project(), attributes(world, "private"));
    sandbox.sh("echo new | tee edited /tmp/f; rm deleted; mv moved renamed; mv private elsewhere");
    sandbox.apply();
    world.cli_ok(&["cp", &format!("{}:/tmp/f", sandbox.id), "copied"]);
    assert_eq!(world.sh("cat edited copied"), "new\nnew\n");
    for path in ["edited", "renamed", "elsewhere/f", "copied"] {
        assert_eq!(attributes(world, path), of_file, "{path}");
    }
    assert_eq!(attributes(world, "elsewhere"), of_folder);
    world.cli_ok(&["undo"]);
    assert_eq!(attributes(world, "edited deleted moved private private/f"), before);
}

fn a_new_file_is_made_as_the_users_own_programs_would_make_it(world: &World) {
    world.sh("mkdir team; chmod g+s team; setfacl -d -m u:4321:rwx,o::- team; test $(id -u) != 0 || chgrp 5678 team");
    for umask in ["077", "022", "002"] {
        let mcp = Mcp::start(
            world.command("sh").args(["-c", &format!("umask {umask}; exec \"$0\" mcp")]).arg(binary()),
        );
        let make = |top: &str| {
            format!("mkdir {top}{umask} team/{top}{umask}; touch {top}{umask}/f team/{top}{umask}/f")
        };
        let paths = |top: &str| format!("{top}{umask} {top}{umask}/f team/{top}{umask} team/{top}{umask}/f");
        let sandbox = mcp.on_project();
        sandbox.sh(&make("agent"));
        sandbox.apply();
        world.sh(&format!("umask {umask}; {}", make("user")));
        assert_eq!(attributes(world, &paths("agent")), attributes(world, &paths("user")), "{umask}");
    }
}

fn hard_links_stay_and_one_that_leaves_the_project_asks(world: &World) {
    world.sh("echo old | tee inner outer hidden; ln inner twin; ln outer ../outside; ln hidden Makefile");
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    sandbox.sh("echo new >inner");
    sandbox.apply();
    assert_eq!(world.sh("cat twin; stat -c %h inner"), "new\n2\n");
    world.cli_ok(&["undo"]);
    assert_eq!(world.sh("cat twin; stat -c %h inner"), "old\n2\n");

    world.sh("chmod 444 inner");
    let sandbox = mcp.on_project();
    sandbox.sh("sed -i s/old/again/ inner; rm -f twin");
    sandbox.apply();
    assert_eq!(world.sh("cat inner; stat -c '%a %h' inner"), "again\n444 1\n");

    let sandbox = mcp.on_project();
    sandbox.sh("echo a longer text | tee outer hidden");
    assert_eq!(sandbox.changed(), ["modified hidden hard_link", "modified outer hard_link"]);
    sandbox.refusal("approval_pending", "apply", json!({}));
    world.answer("approve");
    sandbox.apply();
    assert_eq!(world.sh("cat ../outside"), "a longer text\n");
}

fn a_file_that_a_program_has_open_for_writing_is_left_alone(world: &World) {
    world.sh("seq 9 | tee a log >/dev/null");
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    sandbox.sh("sed -i s/1/agent/ a log");
    let (mut log, before) =
        (File::options().append(true).open(world.project.join("log")).unwrap(), world.inventory());
    assert_mentions!(
        sandbox.refusal("unavailable", "apply", json!({})),
        "nothing was written",
        "`log`",
        "another program"
    );
    assert_eq!(world.inventory(), before);
    writeln!(log, "more").unwrap();
    drop(log);
    sandbox.apply();
    assert_eq!(world.sh("xargs <log"), "agent 2 3 4 5 6 7 8 9 more\n");
}

fn no_appended_line_is_lost_whether_or_not_an_apply_succeeds(world: &World) {
    let (log, is_over) = (world.write("log", "round 0\n\n\n\n"), AtomicBool::new(false));
    let written = std::thread::scope(|scope| {
        let appender = scope.spawn(|| {
            let append = |number: &usize| {
                let mut file = File::options().append(true).create(true).open(&log).unwrap();
                file.write_all(format!("{number}\n").as_bytes()).unwrap();
                drop(file);
                std::thread::sleep(std::time::Duration::from_micros(*number as u64 % 40 * 500));
            };
            (0..).take_while(|_| !is_over.load(Ordering::Relaxed)).inspect(append).count()
        });
        let rounds = scope.spawn(|| {
            let mcp = world.mcp();
            for round in 1..=15 {
                let (sandbox, line) = (mcp.on_project(), format!("round {round}\n"));
                sandbox.sh(&format!("sed -i '1s/.*/round {round}/' log"));
                let outcome = mcp.try_call("apply", sandbox.with(json!({})));
                let is_applied = outcome.as_ref().is_ok_and(|applied| applied["applied"] == json!(["log"]));
                assert_eq!(fs::read_to_string(&log).unwrap().starts_with(&line), is_applied, "{outcome:?}");
                sandbox.call("destroy", json!({}));
            }
        });
        let outcome = rounds.join();
        is_over.store(true, Ordering::Relaxed);
        outcome.unwrap();
        appender.join().unwrap()
    });
    assert_eq!(
        world.sh("ls -A; tail -n +5 log | sort -n"),
        world.sh(&format!("echo log; seq 0 {}", written - 1))
    );
}

fn undo_brings_back_a_deleted_hard_link_as_a_link(world: &World) {
    world.sh("mkdir d; echo 1 >kept; ln kept d/twin; echo 2 >one; ln one other");
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    sandbox.sh("rm -r d one other");
    sandbox.apply();
    world.cli_ok(&["undo"]);
    assert_eq!(world.sh("test kept -ef d/twin && test one -ef other && stat -c %h kept one"), "2\n2\n");
}

cases! {
    undo_brings_back_a_deleted_hard_link_as_a_link,
    a_file_keeps_its_attributes_through_apply_undo_and_cp [Acl],
    a_new_file_is_made_as_the_users_own_programs_would_make_it [Acl],
    hard_links_stay_and_one_that_leaves_the_project_asks,
    a_file_that_a_program_has_open_for_writing_is_left_alone,
    no_appended_line_is_lost_whether_or_not_an_apply_succeeds,
}
