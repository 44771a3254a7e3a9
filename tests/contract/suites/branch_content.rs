//! A branch gets the bytes that the user's git would commit.

use serde_json::json;

use super::branches::{REPOSITORY, subjects, to_branch, to_branch_approved};
use crate::harness::World;
use crate::{assert_mentions, cases};

/// Checks that the branch `b` can be checked out and left again, with no file shown as changed.
#[track_caller]
fn assert_checks_out_clean(world: &World) {
    assert_eq!(world.sh("git switch -q b; touch *; git status --short; git switch -q main; git fsck --strict --no-dangling"), "");
}

fn line_endings_and_encodings_are_converted(world: &World) {
    world.sh(&format!(
        r"{REPOSITORY} seq 20 | sed 's/$/\r/' | tee crlf.txt >old.auto; git add -A; git commit -qm raw
        printf '*.txt eol=crlf\n*.auto text=auto\n*.rc working-tree-encoding=UTF-16LE-BOM\n' >.gitattributes
        (printf '\377\376'; seq 20 | iconv -t UTF-16LE) >wide.rc; git add .gitattributes wide.rc; git add --renormalize crlf.txt; git commit -qm rules
        sed -i 's/^20/user/' crlf.txt"
    ));
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    sandbox
        .sh(r"sed -i 's/^5/five/' crlf.txt old.auto; printf 'x\0\n\0' >>wide.rc; printf 'a\r\n' >new.auto");
    assert_eq!(to_branch(&sandbox, "b").get("notes"), None);
    assert_eq!(
        world.sh("git diff --numstat main b"),
        "1\t1\tcrlf.txt\n1\t0\tnew.auto\n1\t1\told.auto\n1\t0\twide.rc\n"
    );
    assert_eq!(world.sh("git show b:new.auto; git checkout -q ."), "a\n");
    assert_checks_out_clean(world);
}

fn lfs_files_become_pointers_and_reach_the_store(world: &World) {
    world.sh(&format!(
        "{REPOSITORY} git lfs install --local --skip-repo; git lfs track '*.bin'; head -c 400000 /dev/urandom >old.bin; git add -A; git commit -qm lfs"
    ));
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    let sums = sandbox.sh("head -c 400000 /dev/urandom >new.bin; git add new.bin; git commit -qm new; echo more >>old.bin; cksum *.bin");
    assert_eq!(to_branch(&sandbox, "b").get("notes"), None);
    assert_eq!(
        world.sh(
            "git show b:new.bin b:old.bin | grep -c ^oid; git switch -q b; cksum *.bin; git switch -q main"
        ),
        format!("2\n{sums}")
    );
    assert_eq!(world.sh("git rev-parse b^"), sandbox.sh("git rev-parse HEAD"));
    assert_checks_out_clean(world);

    let sum = world
        .sh("head -c 400000 /dev/urandom >user.bin; git add user.bin; git commit -qm user; cksum user.bin");
    assert_eq!(sandbox.sh("git rebase -q --autostash host/main 2>/dev/null >&2; cksum user.bin"), sum);
    assert_eq!(sandbox.changed(), ["added new.bin", "modified old.bin"]);
}

fn only_the_users_filters_run_and_in_the_users_folder(world: &World) {
    world.sh(&format!(
        r"{REPOSITORY} printf '#!/bin/sh\nsed /^output/d\n' >strip; chmod +x strip; git config filter.strip.clean ./strip
        printf '*.nb filter=strip\n*.x filter=sandbox\n' >.gitattributes; git add -A; git commit -qm filter"
    ));
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    sandbox.sh(&format!(
        r"git config filter.sandbox.clean 'touch {0}/ran 2>/dev/null; cat'; printf '#!/bin/sh\ntouch {0}/ran\n' >strip; git commit -qam script
        git switch -qc side; printf 'side\noutput\n' >side.nb; git add -A; git commit -qm side; git switch -q main
        printf 'code\noutput\n' | tee a.nb >a.x; git add -A; git commit -qm notebook; git merge -q --no-edit side; git mv a.nb b.nb; git commit -qm move
        printf 'more\noutput\n' >c.nb",
        world.home.display()
    ));
    to_branch_approved(world, &sandbox, "b");
    assert!(!world.home.join("ran").exists());
    assert_eq!(
        world.sh(
            "git show b:b.nb b:c.nb b:side.nb b:a.x; git log -p main..b -- '*.nb' | grep -c output || true"
        ),
        "code\nmore\nside\ncode\noutput\n0\n"
    );
    assert!(subjects(&sandbox).is_empty());
    let earlier = world.sh("git rev-parse b^");
    sandbox.sh("git add -A; git commit -qm more");
    to_branch(&sandbox, "b");
    assert_eq!(world.sh("git rev-parse b^"), earlier);
}

fn git_crypt_encrypts_every_version(world: &World) {
    world.sh(&format!("{REPOSITORY} git crypt init; echo '*.key filter=git-crypt' >.gitattributes; echo old >old.key; git add -A; git commit -qm crypt"));
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    world.sh("echo users-secret >old.key; git commit -qam rotate");
    assert_eq!(
        sandbox.sh("git status --short; git log -1 --format=%s; git log -p >/dev/null; ls"),
        "rotate\nf\ng\n"
    );
    sandbox.sh("echo first-text >a.key; git -c filter.git-crypt.clean=cat add a.key; git -c filter.git-crypt.clean=cat commit -qm key; echo second-text >a.key");
    // With an index that is older than its files, git runs their filters to compare them.
    sandbox.sh("git -c filter.git-crypt.clean=cat add a.key; touch -d @1 .git/index");
    to_branch(&sandbox, "b");
    assert_eq!(world.sh("git cat-file --batch-all-objects --batch | grep -ac -e -text || true; git switch -q b; cat a.key; git switch -q main"), "0\nsecond-text\n");

    world.sh("git crypt lock");
    sandbox.sh("echo third-text >a.key");
    assert_mentions!(to_branch(&sandbox, "b")["conflicts"], "in the clear");
}

fn commits_are_signed_where_the_user_signs(world: &World) {
    world.sh(&format!(
        "{REPOSITORY} ssh-keygen -qt ed25519 -N '' -f ~/key; echo \"* $(cat ~/key.pub)\" >~/signers
        git config gpg.format ssh; git config user.signingKey ~/key; git config gpg.ssh.allowedSignersFile ~/signers; git config commit.gpgSign true"
    ));
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    let format = "git log --format='%an %ae %ad %cn %cd %B' main..";
    sandbox.sh("git switch -qc work; git config gpg.program false; echo 1 >>f; git commit -qam first -m body --author 'Ada <ada@example.com>' --date '2001-02-03 04:05:06 +0700'");
    sandbox.sh("echo 2 >>f; git commit -qam second; echo 3 >>f");
    assert_mentions!(to_branch(&sandbox, "b")["notes"], "other ids");
    assert_eq!(world.sh("git log --format=%G? main..b"), "G\nG\nG\n");
    assert_eq!(world.sh(&format!("{format}b^")), sandbox.sh(format));
    assert!(subjects(&sandbox).is_empty());

    let earlier = world.sh("git rev-parse b^ b^^");
    sandbox.sh("git commit -qam third");
    to_branch(&sandbox, "b");
    assert_eq!(world.sh("git rev-parse b^ b^^"), earlier);
    sandbox.sh("git commit -q --amend -m amended");
    let shown = to_branch_approved(world, &sandbox, "b");
    assert_eq!(
        (shown.matches("removes the commit").count(), world.sh("git rev-parse b^ b^^")),
        (1, earlier),
        "{shown}"
    );

    let tip = world.sh("rm ~/key; git rev-parse b");
    sandbox.sh("git commit -q --allow-empty -m unsigned");
    assert_mentions!(sandbox.refusal("unavailable", "apply", json!({"branch": "b"})), "signs commits");
    assert_eq!(world.sh("git rev-parse b"), tip);
}

fn gnupg_signs_too(world: &World) {
    world.sh(&format!("{REPOSITORY} gpg -q --batch --passphrase '' --quick-generate-key 'User <user@example.com>' ed25519 2>&1; git config commit.gpgSign true"));
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    sandbox.sh("echo 1 >>f; git commit -qam first");
    let applied = mcp.try_call("apply", sandbox.with(json!({"branch": "b"})));
    assert_eq!(world.sh("git log --format=%G? main..b || true; gpgconf --kill all"), "G\n", "{applied:?}");
}

cases! {
    line_endings_and_encodings_are_converted [Git],
    lfs_files_become_pointers_and_reach_the_store [Git, GitTools],
    only_the_users_filters_run_and_in_the_users_folder [Git],
    git_crypt_encrypts_every_version [Git, GitTools],
    commits_are_signed_where_the_user_signs [Git, GitTools],
    gnupg_signs_too [Git, GitTools],
}
