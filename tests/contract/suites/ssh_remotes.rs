//! Real fetches and pushes to OpenSSH's server, with the user's key outside the sandbox.

use std::process::Stdio;

use serde_json::{Value, json};

use crate::harness::{Mcp, Sandbox, Sshd, World, eventually, text};
use crate::{assert_mentions, cases};

/// Gives the project one commit, and the remote `work:team/r.git`, which has it too.
fn remote(world: &World, config: &str) -> Sshd {
    let sshd = Sshd::start(world);
    allow(world, &sshd, config);
    world.sh(
        "git init -q -b main; git commit -q --allow-empty -m one; git clone -q --bare . ~/server/team/r.git
        git remote add origin work:team/r.git",
    );
    sshd
}

fn allow(world: &World, sshd: &Sshd, config: &str) {
    world.configure(&format!(
        "network.allow = ['127.0.0.1:{}']\napprovals.wait_seconds = 0\n{config}",
        sshd.port
    ));
}

fn refs(world: &World) -> String {
    world.sh("git -C ~/server/team/r.git for-each-ref --format='%(refname:short) %(subject)'")
}

fn a_colleague_commits(world: &World, subject: &str) {
    world.sh(&format!(
        "cd ~/server/team/r.git; git update-ref refs/heads/main $(git commit-tree -p main -m '{subject}' main^{{tree}})"
    ));
}

#[track_caller]
fn failure(sandbox: &Sandbox, command: &str) -> Value {
    let result = sandbox.exec(command);
    assert_ne!(result["exit_code"], 0, "{command}: {result}");
    result
}

/// Fetches in each way that takes git's protocol down another path. Returns the commands that the server ran.
fn fetch_in_every_way(world: &World, sshd: &Sshd) -> Vec<String> {
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    a_colleague_commits(world, "two");
    assert_mentions!(sandbox.sh("git ls-remote origin"), "refs/heads/main");
    assert_eq!(sandbox.sh("git pull -q origin main && git log -1 --format=%s"), "two\n");

    // Many commits that the server lacks take several rounds, and many refs make git compress its request.
    world.sh(
        "git clone -q ~/server/team/r.git ~/other; cd ~/other; head -c 8000000 /dev/urandom >big; git add big
        for n in $(seq 40); do git commit -q --allow-empty -m $n; git branch b$n; done; git push -q --all",
    );
    sandbox.sh("for n in $(seq 120); do git commit -q --allow-empty -m mine$n; done; git fetch -q origin");
    assert_eq!(sandbox.sh("git cat-file -s origin/b40:big"), "8000000\n");

    let count = "git rev-list --count HEAD";
    let shallow = format!(
        "set -e; git clone -q --depth 1 work:team/r.git ~/shallow; cd ~/shallow; {count}
        git fetch -q --deepen 2; {count}; git fetch -q --unshallow; {count}; git fsck"
    );
    assert_eq!(sandbox.sh(&shallow), "1\n3\n42\n");
    assert_eq!(sandbox.sh("git config remote.origin.url"), "work:team/r.git\n");
    assert_mentions!(sandbox.sh("git remote -v"), "work:team/r.git (fetch)");
    assert_eq!(world.requests(), [""; 0]);
    let mut commands = sshd.take_commands();
    commands.dedup();
    commands
}

fn every_kind_of_fetch_works(world: &World) {
    let sshd = remote(world, "");
    assert_eq!(fetch_in_every_way(world, &sshd), ["git-upload-pack 'team/r.git' version=2"]);
}

fn every_kind_of_fetch_works_in_the_first_protocol(world: &World) {
    let sshd = remote(world, "");
    world.sh("sed -i /AcceptEnv/d ~/ssh/sshd_config");
    assert_eq!(fetch_in_every_way(world, &sshd), ["git-upload-pack 'team/r.git'"]);
}

fn a_push_is_approved_granted_and_recorded_as_over_https(world: &World) {
    let sshd = remote(world, "");
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    sandbox.sh("head -c 20000000 /dev/urandom >big; git add big; git commit -qm big");
    assert_mentions!(failure(&sandbox, "git push origin main")["blocked"], "approval_pending: ");
    assert_eq!(refs(world), "main one\n");
    let url = format!("ssh://{}@127.0.0.1:{}/team/r.git", sshd.user, sshd.port);
    assert_mentions!(world.answer("approve --always"), &format!("push `refs/heads/main` to `{url}`"));
    sandbox.sh("git push origin main && git commit -q --amend -m amended && git push -f origin main");
    assert_eq!(refs(world), "main amended\n");
    assert_mentions!(world.read("../.config/fumehood/config.toml"), &url);

    a_colleague_commits(world, "their work");
    for (push, loss) in [("--force origin main", "their work (Test)"), ("origin :main", "deletes")] {
        sandbox.fails(&format!("git push {push}"));
        assert_mentions!(world.answer("deny"), loss);
    }
    assert_eq!(refs(world), "main their work\n");

    world.sh("cd ~/server/team/r.git; printf '#!/bin/sh\necho not today; exit 1' >hooks/update; chmod +x hooks/update");
    let push = "git pull -q origin main && git commit -q --allow-empty -m last && git push origin main";
    assert_mentions!(failure(&sandbox, push)["stderr"], "not today");
    sandbox.call("destroy", json!({}));
    let is_push = |call: &Value| {
        call["arguments"]["kind"] == "ssh" && call["arguments"]["url_path"] == "/team/r.git/git-receive-pack"
    };
    let pushes = Vec::from_iter(world.events("call").into_iter().filter(is_push));
    assert_eq!(pushes.iter().filter(|call| call["decision"] == "allow").count(), 3);
    let sent: u64 = world.events("traffic").iter().map(|traffic| traffic["sent"].as_u64().unwrap()).sum();
    assert!(sent > 20_000_000, "{sent}");
}

fn the_network_policy_holds(world: &World) {
    let sshd = remote(world, "");
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    world.configure("");
    let refused = failure(&sandbox, "git fetch");
    let entry = format!("\"127.0.0.1:{}\" to network.allow", sshd.port);
    for said in [&refused["stderr"], &refused["blocked"][0]["reason"]] {
        assert_mentions!(text(said), "git over SSH to 127.0.0.1", &entry);
    }
    for (config, cause) in [
        ("network.deny = ['127.0.0.1']", "network.deny"),
        ("network.use_credentials = false", "network.use_credentials"),
        ("rules = [{ url_path = '/team/*', action = 'deny', reason = 'not ours' }]", "not ours"),
    ] {
        allow(world, &sshd, config);
        assert_mentions!(failure(&sandbox, "git fetch")["blocked"], cause);
    }
    assert_eq!(sshd.connections(), 0);

    allow(world, &sshd, "network.read_only = true");
    sandbox.sh("git fetch -q");
    assert_mentions!(failure(&sandbox, "git push origin main:other")["blocked"], "only downloads");
    allow(world, &sshd, "network.max_sent_mb = 1");
    sandbox.fails("head -c 3000000 /dev/urandom >big; git add big; git commit -qm big; git push origin main");
    world.answer("approve");
    assert_mentions!(failure(&sandbox, "git push origin main")["blocked"], "network.max_sent_mb");
    assert_eq!(refs(world), "main one\n");
}

fn only_the_hosts_own_remotes_are_reached(world: &World) {
    let sshd = remote(world, "");
    world.sh("git clone -q --bare . ~/server/team/r.git2; git clone -q --bare . ~/server/up.git
        git remote add up work:up.git; git remote set-url --push up nowhere
        git config -f .gitmodules submodule.s.url work:team/r.git2
        git init -q nested; git -C nested remote add origin work:team/r.git2");
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    let added = "git remote add other work:team/r.git2; git fetch other";
    assert_mentions!(failure(&sandbox, added)["stderr"], "not one of the project's SSH remotes");
    assert_mentions!(failure(&sandbox, "git push work:up.git main")["stderr"], "only fetches from");
    for (ending, cause) in [
        ("/info/refs?service=git-upload-archive", "only git's fetches and pushes"),
        ("/git-receive-pack", "only git's fetches and pushes"),
        ("%27%3Btrue/info/refs?service=git-upload-pack", "not one of the project's"),
    ] {
        assert_mentions!(sandbox.sh(&format!("curl -s \"$(git remote get-url origin){ending}\"")), cause);
    }
    let nested = mcp.create(json!({"workspace": "nested"}));
    let url = sandbox.sh("git remote get-url other");
    assert_mentions!(failure(&nested, &format!("git ls-remote {url}"))["stderr"], "not one of the project's");
    assert_mentions!(mcp.call("create", json!({"workspace": "nested"}))["warnings"], "workspace.roots");
    assert_eq!(sshd.connections(), 0);

    sandbox.sh("git config core.sshCommand false; git config remote.up.uploadpack true; git ls-remote up");
    assert_eq!(sshd.take_commands(), ["git-upload-pack 'up.git' version=2"; 2]);
}

fn the_hosts_settings_choose_the_url_the_key_and_the_program(world: &World) {
    let sshd = remote(world, "");
    world.write("../ssh/wrapper", "echo used >>~/ssh/wrapped; exec ssh -F ~/ssh/config \"$@\"");
    world.sh(&format!(
        r#"git clone -q --bare . ~/server/lib.git; git clone -q --bare . ~/"server/it's a fork!"
        git submodule -q add work:lib.git; git commit -qm lib; git -C lib config core.sshCommand 'sh ~/ssh/wrapper'
        git config --global url.work:team/.insteadOf https://git.example.test/
        git remote set-url origin https://git.example.test/r.git
        git remote add fork https://fork.example.test/
        git config "url.ssh://{}@git.example.test:{}$HOME/server/it's a fork!.pushInsteadOf" https://fork.example.test/"#,
        sshd.user, sshd.port
    ));
    let socket = world.home.join("ssh/agent");
    let mut agent = world.command("ssh-agent").arg("-Da").arg(&socket).stdout(Stdio::null()).spawn().unwrap();
    eventually("the agent listens", || socket.exists());
    world.sh("SSH_AUTH_SOCK=~/ssh/agent ssh-add -q ~/ssh/key; rm ~/ssh/key");
    sshd.take_commands();

    let mcp = Mcp::start(world.fumehood().arg("mcp").env("SSH_AUTH_SOCK", &socket));
    let sandbox = mcp.on_project();
    let results =
        ["git ls-remote origin", "git -C lib fetch", "git push fork main"].map(|one| sandbox.exec(one));
    let asked = world.requests();
    agent.kill().unwrap();
    agent.wait().unwrap();
    assert_eq!([&results[0]["exit_code"], &results[1]["exit_code"]], [0, 0], "{results:?}");
    assert_mentions!(asked[0], "/server/it%27s%20a%20fork%21");
    assert_mentions!(world.read("../ssh/wrapped"), "used");
    let commands = sshd.take_commands().join("\n");
    assert_mentions!(
        commands,
        "git-upload-pack 'team/r.git'",
        "git-upload-pack 'lib.git'",
        "git-receive-pack '/"
    );
    assert!(!commands.contains("with an agent"), "{commands}");

    world.configure("network.use_credentials = false");
    assert_eq!(mcp.on_project().sh("git remote get-url origin"), "https://git.example.test/r.git\n");
}

fn each_failure_of_ssh_names_its_cause(world: &World) {
    let _sshd = remote(world, "");
    world.sh("git config core.sshCommand 'ssh -o StrictHostKeyChecking=no -F ~/ssh/config'");
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    for (file, cause, remedy) in [
        ("server/team/r.git", "does not appear to be a git repository", "works on the host"),
        ("ssh/key", "Permission denied", "ssh-add"),
        ("ssh/known_hosts", "Host key verification failed", "check the key"),
    ] {
        world.sh(&format!("mv ~/{file} ~/{file}-away"));
        let result = failure(&sandbox, "git fetch");
        assert_mentions!(result["stderr"], cause, remedy);
        assert_mentions!(result["blocked"], cause, remedy);
    }
    assert!(!world.home.join("ssh/known_hosts").exists());

    world.write("../ssh/lax", "exec ssh -o StrictHostKeyChecking=no -F ~/ssh/config \"$@\"");
    world.sh("git config core.sshCommand 'sh ~/ssh/lax'");
    assert_mentions!(failure(&mcp.on_project(), "git fetch")["stderr"], "overrides", "stricthostkeychecking");
}

fn ssh_ends_with_its_sandbox(world: &World) {
    let _sshd = remote(world, "");
    world.configure("network.allow = ['work:22']");
    world.write("../ssh/silent", "echo $# $1 >~/ssh/arguments; echo $$ >~/ssh/pid; exec sleep 100");
    world.sh("git config core.sshCommand 'sh ~/ssh/silent'; git config ssh.variant simple");
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    sandbox.sh("git fetch >/dev/null 2>&1 &");
    let pid = || std::fs::read_to_string(world.home.join("ssh/pid")).unwrap_or_default();
    eventually("the program runs", || pid().ends_with('\n'));
    assert_eq!(world.read("../ssh/arguments"), "2 work\n");
    let is_running = || std::fs::read_link(format!("/proc/{}/exe", pid().trim())).is_ok();
    assert!(is_running());
    sandbox.call("destroy", json!({}));
    eventually("the program has ended", || !is_running());
}

fn no_set_up_and_no_replay_gets_the_key(world: &World) {
    let fetch = "git ls-remote http://ssh.fumehood.invalid/work:team/r.git";
    let sshd = remote(world, &format!("setup = ['! {fetch}']"));
    let mcp = world.mcp();
    let sandbox = mcp.create(json!({"workspace": ".", "setup": [format!("! {fetch}")]}));
    assert_eq!(sshd.connections(), 0);
    allow(world, &sshd, "");
    sandbox.sh(fetch);
    sandbox.call("destroy", json!({}));
    let connections = sshd.connections();
    let replayed = world.cli_json(&["replay", &sandbox.id]);
    let step = replayed["steps"].as_array().unwrap().last().unwrap();
    assert_eq!([&step["recorded"], &step["replayed"]], [0, 128], "{replayed}");
    assert_eq!(sshd.connections(), connections);
}

fn git_lfs_says_that_it_cannot_use_the_remote(world: &World) {
    let _sshd = remote(world, "");
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    sandbox.fails("git lfs install --local; git commit -q --allow-empty -m two; git push origin main");
    world.answer("approve --sandbox");
    sandbox.sh("git push origin main");
    let push =
        "git lfs track '*.bin'; echo large >a.bin; git add .; git commit -qm large; git push origin main";
    let result = failure(&sandbox, push);
    assert_mentions!(result["stderr"], "Git LFS cannot move files over an SSH remote");
    assert_eq!(refs(world), "main two\n");
}

cases! {
    every_kind_of_fetch_works [Git, Sshd],
    every_kind_of_fetch_works_in_the_first_protocol [Git, Sshd],
    a_push_is_approved_granted_and_recorded_as_over_https [Git, Sshd],
    the_network_policy_holds [Git, Sshd],
    only_the_hosts_own_remotes_are_reached [Git, Sshd, Curl],
    the_hosts_settings_choose_the_url_the_key_and_the_program [Git, Sshd],
    each_failure_of_ssh_names_its_cause [Git, Sshd],
    ssh_ends_with_its_sandbox [Git, Sshd],
    no_set_up_and_no_replay_gets_the_key [Git, Sshd],
    git_lfs_says_that_it_cannot_use_the_remote [Git, Sshd, GitTools],
}
