//! What a `host` sandbox has of the things that git ignores, and the layers that a project's sandboxes share.

use serde_json::json;

use crate::harness::{World, binary, eventually};
use crate::{assert_mentions, cases};

const FILES: &str = r"find . -name .git -prune -o ! -type d -printf '%P\n' | LC_ALL=C sort | xargs";

fn project_with_packages(world: &World) {
    world.sh(
        "git init -q; echo node_modules >.gitignore; mkdir -p src/deep node_modules/one/lib node_modules/two
        echo source >src/deep/a; echo one >node_modules/one/lib/i.js; echo two >node_modules/two/i.js
        git add -A; git commit -qm one",
    );
}

fn megabytes(world: &World, folder: &str) -> u32 {
    world
        .sh(&format!("du -sm {}/{folder} 2>/dev/null | cut -f1", world.state.display()))
        .trim()
        .parse()
        .unwrap()
}

fn dependencies_are_known_by_name_or_marker_and_other_ignored_files_stay_out(world: &World) {
    world.sh(
        r"git init -q; printf '%s\n' node_modules py-3 out data 'vendor/*' Cargo.lock '*.log' '*.o' .env key.pem >.gitignore
        for file in web/node_modules/a/i.js py-3/pyvenv.cfg out/debug/CMakeCache.txt out/notes data/users.csv vendor/a/b Cargo.lock a.log a.o .env
        do mkdir -p $(dirname $file); touch $file; done; printf -- '-----BEGIN %s KEY-----\n' PRIVATE >key.pem",
    );
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    assert_eq!(
        sandbox.sh(FILES),
        ".gitignore Cargo.lock a.o out/debug/CMakeCache.txt py-3/pyvenv.cfg vendor/a/b web/node_modules/a/i.js\n"
    );
    assert_mentions!(sandbox.created["warnings"], "left out as secrets: .env, key.pem.");
}

fn no_secret_comes_in_with_a_dependency(world: &World) {
    world.configure("workspace.exclude = ['private']");
    world.sh(
        r"printf '%s\n' node_modules .venv target vendor >.gitignore
        put() { mkdir -p $(dirname $1); echo $2 >$1; }
        put node_modules/.npmrc //example.com/:_authToken=CANARY; put node_modules/a/.env CANARY; put node_modules/a/private/x CANARY
        put .venv/pip.conf index-url=https://me:CANARY@example.com; put .venv/bin/activate 'export API_KEY=CANARY'
        put target/classes/deep/.env CANARY; put vendor/a/.git/config CANARY; put node_modules/a/test/store.p12 sample",
    );
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    assert_eq!(sandbox.sh("grep -r CANARY .; cat node_modules/a/test/*"), "sample\n");
    assert_mentions!(
        sandbox.created["warnings"],
        ".venv/pip.conf",
        ".venv/bin/activate",
        "target/classes/deep/.env"
    );
}

fn no_write_reaches_the_host_or_another_sandbox_or_comes_back(world: &World) {
    project_with_packages(world);
    let before = world.inventory();
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    let other = mcp.on_project();
    sandbox.sh("cd node_modules; echo more >>one/lib/i.js; chmod 0 two/i.js; ln one/lib/i.js link; : >link; mv two three; : >../.gitignore");
    assert_eq!(sandbox.changed(), ["modified .gitignore unignores"]);
    sandbox.sh("mv node_modules gone; rm -rf gone src; mkdir node_modules; test -z \"$(ls node_modules)\"");
    assert_eq!(other.sh("cat node_modules/*/i.js node_modules/*/lib/i.js src/deep/a"), "two\none\nsource\n");
    assert_eq!(world.inventory(), before);
}

fn a_virtual_environment_is_whole_where_git_ignores_only_a_part(world: &World) {
    world.sh(
        "git init -q; echo lib/ >.gitignore
        for top in .venv mixed; do mkdir -p $top/bin $top/lib; touch $top/pyvenv.cfg $top/bin/a $top/lib/b; done; touch mixed/app.py",
    );
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    assert_eq!(sandbox.sh(FILES), world.sh(FILES));
    sandbox.sh("echo new | tee .venv/bin/a .venv/bin/c mixed/lib/b mixed/app.py");
    assert_eq!(sandbox.changed(), ["modified mixed/app.py"]);
}

fn a_folder_that_ignores_itself_stays_ignored(world: &World) {
    world.sh(
        "git init -q; mkdir -p .pytest_cache/v logs; touch .pytest_cache/CACHEDIR.TAG .pytest_cache/v/a logs/old
        echo '*' | tee logs/.gitignore >.pytest_cache/.gitignore",
    );
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    assert_eq!(
        sandbox.sh("touch .pytest_cache/v/b logs/new; git add -A; git status --porcelain; ls logs"),
        "new\n"
    );
    assert_eq!(sandbox.changed(), [""; 0]);
}

fn what_only_the_users_global_file_ignores_stays_ignored(world: &World) {
    world.write("../.config/git/ignore", "node_modules");
    world.sh("git init -q; mkdir node_modules; touch node_modules/a");
    assert_eq!(world.mcp().on_project().sh("git status --porcelain; ls node_modules"), "a\n");
}

fn a_committed_fixture_goes_in_and_a_secret_in_its_place_does_not(world: &World) {
    world.sh(
        "git init -q; mkdir -p tests/a tests/b; echo TOKEN=sample | tee tests/a/.env >tests/b/.env; echo PORT=1 >.env
        git add -A; git commit -qm one; echo TOKEN=CANARY | tee tests/b/.env >tests/.env",
    );
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    assert_eq!(sandbox.sh(FILES), ".env tests/a/.env\n");
    world.write("tests/a/.env", "TOKEN=CANARY");
    assert_eq!(sandbox.sh("grep -r CANARY .; git status --porcelain"), "");
}

fn any_folder_can_be_renamed(world: &World) {
    project_with_packages(world);
    world.sh("mkdir -p node_modules/two/locked/in; ln -s i.js node_modules/two/link; chmod -R a-w node_modules/two/locked");
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    let listing = |folder| {
        sandbox.sh(&format!(r"cd {folder}; find . -type f -printf '%p %m %T@\n' -o -printf '%p %l\n' | sort"))
    };
    let before = listing("node_modules");
    sandbox.sh("git mv src lib; python3 -c \"import os; os.rename('node_modules', 'lib/m'); os.rename('/workspace/lib/m', 'node_modules')\"");
    assert_eq!(listing("node_modules"), before);
    assert_eq!(sandbox.sh("git status --porcelain"), "R  src/deep/a -> lib/deep/a\n");
    assert_eq!(sandbox.changed(), ["renamed lib/deep/a"]);
    assert_mentions!(
        sandbox.exec("python3 -c \"import os; os.rename('.git', 'lib')\"")["stderr"],
        "not empty"
    );
    sandbox.sh("git fsck");
    sandbox.fails("prlimit --pid 2 --nofile=0");
}

/// Each sandbox keeps the dependencies that it began with, and each new one has the folder as it is then.
fn each_new_sandbox_has_the_folder_as_it_is(world: &World) {
    const ALL: &str =
        r"find . -name .git -prune -o -type d -print -o -printf '%p %y %m %s\n' | LC_ALL=C sort";
    project_with_packages(world);
    let mcp = world.mcp();
    let first = mcp.on_project();
    let mut others = Vec::new();
    for change in [
        "rm -r node_modules/one; echo 1 >node_modules/one; mkdir -p new/empty",
        "rm src/deep/a; mkdir src/deep/a; touch src/deep/a/b; rm -r node_modules/two",
        "mkdir node_modules/many; cd node_modules/many; seq 600 | xargs touch",
        "mv node_modules old; mkdir -p node_modules/many; rm -r old src; ln -s new src",
        "mkdir many; cd many; seq 600 | xargs touch",
        "rm -r many; chmod +x .gitignore",
        "rm -r node_modules",
    ] {
        world.sh(change);
        others.push(mcp.on_project());
        assert_eq!(others.last().unwrap().sh(ALL), world.sh(ALL), "{change}");
    }
    assert_eq!(first.sh("cat node_modules/one/lib/i.js"), "one\n");
    others.iter().chain([&first]).for_each(|sandbox| drop(sandbox.call("destroy", json!({}))));
    world.sh("mkdir node_modules; echo new >node_modules/a; rm src");
    assert_eq!(mcp.on_project().sh(ALL), world.sh(ALL));
}

fn dependencies_take_no_room_in_a_sandbox_or_its_snapshot(world: &World) {
    project_with_packages(world);
    world.sh("head -c 30M /dev/urandom >node_modules/one/big; mkdir -p ~/.m2/repository/a; cp node_modules/one/big ~/.m2/repository/a");
    let mcp = world.mcp();
    let sandbox = mcp.create(json!({"workspace": ".", "disk_mb": 8, "volumes": {"maven": "~/.m2"}}));
    sandbox.sh("rm -r node_modules/two; echo own | tee ~/.m2/repository/a/own >node_modules/one/own");
    sandbox.call("write_file", json!({"path": "new", "content": "x".repeat(5 << 20)}));
    sandbox.call("write_file", json!({"path": "new", "content": ""}));
    sandbox.call("write_file", json!({"path": "new", "content": "x".repeat(4 << 20)}));
    sandbox.call("snapshot", json!({"name": "small"}));
    assert!(megabytes(world, "sandboxes") < 8);
    let restored = mcp.create(json!({"from_snapshot": "small", "disk_mb": 8}));
    assert_eq!(
        restored.sh("ls -d node_modules/*/*; ls ~/.m2/repository/a"),
        "node_modules/one/big\nnode_modules/one/lib\nnode_modules/one/own\nbig\nown\n"
    );
    assert_eq!(restored.changed(), ["added new"]);
    assert!(!sandbox.call("destroy", json!({}))["notes"].to_string().contains("volume"));
    assert_eq!(mcp.create(json!({"volumes": {"maven": "~/.m2"}})).sh("cat ~/.m2/repository/a/own"), "own\n");
}

fn forks_of_a_large_snapshot_have_its_dependencies(world: &World) {
    project_with_packages(world);
    world.write("../.m2/repository/hosts", "");
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    sandbox.sh("head -c 70M /dev/urandom >~/big; rm -r node_modules/two; touch ~/.m2/repository/own");
    sandbox.call("snapshot", json!({"name": "large"}));
    let fork = mcp.create(json!({"from_snapshot": "large"}));
    assert_eq!(
        fork.sh("touch ~/.m2/repository/more; git mv src lib; ls node_modules; ls ~/.m2/repository"),
        "one\nhosts\nmore\nown\n"
    );
    let again = mcp.create(json!({"from_snapshot": fork.call("snapshot", json!({}))["snapshot_id"]}));
    assert_eq!(
        again.sh("cat node_modules/*/lib/i.js lib/deep/a; ls ~/.m2/repository"),
        "one\nsource\nhosts\nmore\nown\n"
    );
}

fn a_persistent_sandbox_has_its_own_copy(world: &World) {
    project_with_packages(world);
    world.sh(
        "echo target >>.gitignore; mkdir target; head -c 9M /dev/zero >target/big; mkdir -p ~/.m2/repository",
    );
    let created = world.cli(&["create", "--name=dev", "--workspace=.", "--persistent", "--disk-mb=10"]);
    assert_mentions!(String::from_utf8_lossy(&created.stderr), "disk_mb: target");
    // The next start must not follow this link on the host.
    world.cli_ok(&[
        "exec",
        "dev",
        "echo more >>node_modules/two/i.js; touch ~/.m2/repository/own; mv ~/.m2 ~/m2; ln -s ~/outside ~/.m2",
    ]);
    world.cli_ok(&["shutdown"]);
    world.sh("test $(cat node_modules/two/i.js) = two; rm -r node_modules; mkdir ~/outside");
    assert_eq!(
        world.cli_ok(&["exec", "dev", "cat node_modules/two/i.js; ls ~/m2/repository"]),
        "two\nmore\nown"
    );
    assert_eq!(world.sh("ls ~/outside"), "");
}

fn a_replay_has_the_dependencies_too(world: &World) {
    project_with_packages(world);
    for _ in 0..2 {
        world.cli_ok(&["run", "cat node_modules/two/i.js >made"]);
    }
    let replayed = world.cli_json(&["replay"]);
    assert_eq!((&replayed["is_same"], &replayed["files"]), (&json!(true), &json!([])), "{replayed}");
}

/// A ramfs has no extended attributes, and an overlay cannot be another's upper layer.
fn a_machine_without_overlays_gets_a_plain_copy(world: &World) {
    project_with_packages(world);
    world.sh("mkdir -p ~/.local/state/fumehood ~/lower ~/upper ~/work");
    let before = world.inventory();
    let own_user: &[_] = if rustix::process::geteuid().is_root() { &["-m"] } else { &["-cm", "--keep-caps"] };
    for mount in [
        "ramfs none",
        "overlay none -o userxattr,lowerdir=$HOME/lower,upperdir=$HOME/upper,workdir=$HOME/work",
    ] {
        let script = format!(
            r#"mount -t {mount} "$1" && chmod 700 "$1" && for round in 1 2; do
            "$0" run 'echo more >>node_modules/two/i.js; cat node_modules/two/i.js; git mv src lib; git mv lib src; grep -c "^overlay /workspace" /proc/mounts'
            done; "$0" shutdown"#
        );
        let output = world
            .command("unshare")
            .args(own_user)
            .args(["sh", "-c", &script])
            .arg(binary())
            .arg(&world.state)
            .output()
            .unwrap();
        let said = String::from_utf8_lossy(&output.stdout);
        assert_eq!(
            said.lines().filter(|line| ["two", "more"].contains(line)).count(),
            4,
            "{mount}: {output:?}"
        );
        assert_eq!(world.inventory(), before);
    }
}

fn nothing_is_left_of_the_layers_or_of_an_ended_sandbox(world: &World) {
    project_with_packages(world);
    world.cli_ok(&["run", "head -c 5M /dev/zero >node_modules/big"]);
    world.cli_ok(&["shutdown"]);
    eventually("the state folder is tidy", || {
        world.sh("cd ~/.local/state/fumehood; find copies sandboxes trash -mindepth 1; true").is_empty()
    });
    assert_eq!(world.sh("stat -c %h node_modules/two/i.js"), "1\n");
}

cases! {
    dependencies_are_known_by_name_or_marker_and_other_ignored_files_stay_out [Git],
    no_secret_comes_in_with_a_dependency,
    no_write_reaches_the_host_or_another_sandbox_or_comes_back [Git],
    a_virtual_environment_is_whole_where_git_ignores_only_a_part [Git],
    a_folder_that_ignores_itself_stays_ignored [Git],
    what_only_the_users_global_file_ignores_stays_ignored [Git],
    a_committed_fixture_goes_in_and_a_secret_in_its_place_does_not [Git],
    any_folder_can_be_renamed [Git, Python],
    each_new_sandbox_has_the_folder_as_it_is [Git],
    dependencies_take_no_room_in_a_sandbox_or_its_snapshot [Git],
    forks_of_a_large_snapshot_have_its_dependencies [Git],
    a_persistent_sandbox_has_its_own_copy [Git],
    a_replay_has_the_dependencies_too [Git],
    a_machine_without_overlays_gets_a_plain_copy [Git],
    nothing_is_left_of_the_layers_or_of_an_ended_sandbox [Git],
}
