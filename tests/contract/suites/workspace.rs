use std::io::Read;
use std::process::Stdio;

use serde_json::json;

use crate::harness::{Mcp, World};
use crate::{assert_mentions, cases};

const STATUS: &str = "git status --porcelain --branch; git stash list; git log --oneline 2>&1";
const FILES: &str = r"find . -name .git -prune -o ! -type d -printf '%P\n' | LC_ALL=C sort | xargs";

fn uncommitted_work_comes_in_and_ignored_files_do_not(world: &World) {
    world.sh(
        "git init -q; mkdir -p build src/deep; printf 'build/\\n*.log\\n' >.gitignore; echo '!keep.log' >src/.gitignore
        touch a gone build/forced; echo 'echo ran' >run; chmod +x run; ln -s a link; git add -A; git add -f build/forced; git commit -qm one
        echo stashed >a; git stash -q; echo staged >a; git add a; echo more >>a; rm gone
        echo mine >>.git/info/exclude; touch new mine build/output x.log src/deep/keep.log",
    );
    let mcp = world.mcp();
    let sandbox = mcp.create(json!({"workspace": "."}));
    assert_eq!(sandbox.sh(STATUS), world.sh(STATUS));
    assert_eq!(
        sandbox.sh(FILES),
        ".gitignore a build/forced link new run src/.gitignore src/deep/keep.log\n"
    );
    assert_eq!(sandbox.sh("./run; stat -c %y a"), world.sh("./run; stat -c %y a"));
}

fn git_works_inside_and_the_host_folder_never_changes(world: &World) {
    world.sh("git init -q; echo 1 >a; git add a; git commit -qm one; echo 2 >a; echo new >b");
    let inventory = r"find . -printf '%p %s %T@ %C@\n' | sort";
    let before = world.sh(inventory);
    let mcp = world.mcp();
    let (one, other) =
        (mcp.create(json!({"workspace": "."})), mcp.create(json!({"workspace": world.project})));
    let result = one.exec("git stash -uq && git stash pop -q && git add -A && git commit -qm two && git config a.b c && git fsck --no-dangling");
    assert_eq!((&result["exit_code"], &result["stderr"]), (&json!(0), &json!("")));
    assert_eq!(one.sh("git status --porcelain; git show --name-only --format="), "a\nb\n");
    assert_eq!(other.sh("git status --porcelain"), " M a\n?? b\n");
    assert_eq!(world.sh(inventory), before);
}

fn every_shape_of_repository_has_the_hosts_status(world: &World) {
    world.sh(
        "git init -q library; cd library; touch l; git add l; git commit -qm library; cd ..
        git init -q outer; cd outer; git -c protocol.file.allow=always submodule -q add ../library sub; git commit -qm outer
        echo edit >sub/l; git worktree add -q ../linked; touch ../linked/w; cd ..
        git init -q unborn; touch unborn/u unborn/v; git -C unborn add u
        git clone -q library split; git -C split update-index --split-index; git -C split gc -q
        git clone -q library merging; cd merging; git switch -qc side; echo 1 >l; git commit -qam 1; git switch -q -
        echo 2 >l; git commit -qam 2; ! git merge -q side",
    );
    let mcp = world.mcp();
    for folder in ["outer", "outer/sub", "linked", "unborn", "split", "merging"] {
        let sandbox = mcp.create(json!({"workspace": folder}));
        let status = format!("{STATUS} || true; git submodule status");
        assert_eq!(
            sandbox.sh(&status),
            world.sh(&format!("cd {folder}; {status}")),
            "{folder}: {}",
            sandbox.created
        );
    }
}

fn a_folder_without_git_obeys_its_ignore_files(world: &World) {
    world.write(".gitignore", "\u{feff}skipped\r\n");
    world.sh("touch kept skipped; mkfifo pipe; mkdir empty");
    let mcp = world.mcp();
    assert_eq!(mcp.create(json!({"workspace": "."})).sh("LC_ALL=C ls -A | xargs"), ".gitignore empty kept\n");
}

fn a_subfolder_is_a_repository_of_its_own(world: &World) {
    world.sh("git init -q; echo '*.log' >.gitignore; mkdir app; touch app/a app/x.log; git add -A; git commit -qm one");
    let mcp = world.mcp();
    let sandbox = mcp.create(json!({"workspace": "app"}));
    assert_eq!(sandbox.sh("ls; git ls-tree --name-only HEAD; git status --porcelain"), "a\na\n");
    assert_mentions!(sandbox.created["warnings"], "part of a larger repository");
}

fn secrets_hooks_and_git_credentials_stay_outside(world: &World) {
    world.write("deploy/server.pem", format!("-----BEGIN {} KEY-----\nCANARY", "PRIVATE"));
    world.write(".npmrc", "//example.com/:_authToken=CANARY");
    world.sh(
        "git init -q; mkdir -p .ssh .git/hooks; for f in .env deploy/.env.production id_rsa .ssh/config .git/hooks/pre-commit; do echo CANARY >$f; done
        touch .env.example; git remote add origin https://user:CANARY@example.com/r.git; git config credential.helper '!echo CANARY'
        git config http.extraHeader 'Authorization: CANARY'; git config core.fsmonitor 'touch ../ran #CANARY'; echo CANARY >.git/FETCH_HEAD",
    );
    let mcp = world.mcp();
    let sandbox = mcp.create(json!({"workspace": "."}));
    assert_eq!(sandbox.sh("grep -rl CANARY /workspace ~; true"), "");
    assert_eq!(sandbox.sh(FILES), ".env.example\n");
    assert_eq!(sandbox.sh("git config remote.origin.url"), "https://example.com/r.git\n");
    assert_mentions!(sandbox.created["warnings"], "deploy/server.pem", ".env");
    assert!(!world.home.join("ran").exists(), "the host's git ran nothing of the repository's");
}

fn a_tracked_secret_never_shows_as_deleted(world: &World) {
    world.sh("git init -q; echo CANARY >.env; touch a; git add -A; git commit -qm one");
    let mcp = world.mcp();
    let sandbox = mcp.create(json!({"workspace": "."}));
    assert_mentions!(sandbox.created["warnings"], ".env", "stand-in");
    assert_eq!(sandbox.sh("test ! -e .env && git status --porcelain"), "");
    assert_eq!(
        sandbox.sh("echo 1 >a; git add -A; git commit -qm two; git ls-tree --name-only HEAD"),
        ".env\na\n"
    );
}

fn a_git_file_cannot_fetch_another_repository(world: &World) {
    world.sh("git init -q ../private; git -C ../private commit -q --allow-empty -m CANARY; echo 'gitdir: ../private/.git' >.git");
    world.sh("mkdir sub; ln -s ../../private/.git sub/.git; git init -q common; echo ../../../private/.git >common/.git/commondir");
    let mcp = world.mcp();
    let sandbox = mcp.create(json!({"workspace": "."}));
    assert_eq!(sandbox.sh("find . -name .git"), "");
    assert_mentions!(sandbox.created["warnings"], "does not point back");
}

fn the_user_can_exclude_and_include(world: &World) {
    world.configure("[workspace]\nexclude = ['*.bin']\ninclude = ['node_modules', '/.env', 'out/keep']");
    world.sh("printf 'node_modules\\nout\\n' >.gitignore; mkdir -p node_modules/m out; touch a.bin .env node_modules/m/i.js node_modules/m/.env out/keep out/no");
    let mcp = world.mcp();
    assert_eq!(
        mcp.create(json!({"workspace": "."})).sh(FILES),
        ".env .gitignore node_modules/m/i.js out/keep\n"
    );
}

fn only_the_project_and_the_users_roots_may_be_copied(world: &World) {
    world.sh("mkdir -p ../other ../.ssh ../code/app; ln -s ../other link; touch file");
    world.configure("[workspace]\nroots = ['~/code', '~/.ssh', '/']");
    let mcp = world.mcp();
    mcp.create(json!({"workspace": "~/code/app"}));
    for folder in ["../other", "link", "../missing"] {
        mcp.refusal("approval_pending", "create", json!({"workspace": folder}));
    }
    for folder in ["/", "~", "..", "~/.ssh", "/etc", world.state.to_str().unwrap()] {
        mcp.refusal("denied", "create", json!({"workspace": folder}));
    }
    for folder in ["missing", "file"] {
        mcp.refusal("not_found", "create", json!({"workspace": folder}));
    }
    let at_home = Mcp::start(world.fumehood().arg("mcp").current_dir(&world.home));
    at_home.refusal("denied", "create", json!({"workspace": "."}));
    at_home.refusal("approval_pending", "create", json!({"workspace": "project"}));
}

fn fumehoods_own_files_are_never_part_of_a_workspace(world: &World) {
    let config = world.write("fumehood.toml", world.read("../.config/fumehood/config.toml"));
    let fumehood = || {
        let mut command = world.fumehood();
        command.env("FUMEHOOD_HOME", "state").env("FUMEHOOD_CONFIG", &config);
        command
    };
    let listing = Mcp::start(fumehood().arg("mcp")).create(json!({"workspace": "."})).sh("ls -A");
    fumehood().arg("shutdown").output().unwrap();
    assert_eq!(listing, "");
}

fn a_workspace_larger_than_the_disk_is_refused(world: &World) {
    world.write("big", vec![1; 3 << 20]);
    assert_mentions!(
        world.mcp().refusal("limit_exceeded", "create", json!({"workspace": ".", "disk_mb": 2})),
        "workspace.exclude"
    );
}

fn naming_a_subfolder_gets_round_no_pattern(world: &World) {
    world.configure("[workspace]\nexclude = ['./private/', 'conf/prod', '~/project/conf/own']\ninclude = ['/.env', 'dist/**']");
    world.sh(
        "git init -q; printf 'secrets/\\n*.local\\ndist\\n' >.gitignore; mkdir -p private/deep secrets/deep conf/prod dist
        touch private/deep/a secrets/deep/a conf/prod/a conf/own conf/db.local conf/.env conf/kept dist/.env dist/built",
    );
    let mcp = world.mcp();
    for folder in ["private", "private/deep", "secrets", "secrets/deep", "conf/prod", ".git", ".git/objects"]
    {
        mcp.refusal("denied", "create", json!({"workspace": folder}));
    }
    assert_eq!(mcp.create(json!({"workspace": "conf"})).sh(FILES), "kept\n");
    assert_eq!(mcp.create(json!({"workspace": "dist"})).sh(FILES), "built\n");
    assert_eq!(mcp.create(json!({"workspace": "."})).sh(FILES), ".gitignore conf/kept dist/built\n");
    let opened = Mcp::start(world.fumehood().args(["mcp", "--project", "secrets"]));
    assert_eq!(opened.create(json!({"workspace": "."})).sh(FILES), "deep/a\n");
}

fn a_git_folder_under_another_name_keeps_its_logins(world: &World) {
    world.sh("git init -q --separate-git-dir .bare app; git -C app remote add origin https://CANARY@example.com/r; touch app/a");
    let mcp = world.mcp();
    let sandbox = mcp.create(json!({"workspace": "."}));
    assert_eq!(sandbox.sh("grep -rl CANARY .; git -C app status --porcelain"), "?? a\n");
    mcp.refusal("denied", "create", json!({"workspace": ".bare"}));
}

fn the_project_is_at_its_host_path_and_at_workspace(world: &World) {
    let file = world.write("src/a", "1\n");
    world.write("private/a", "");
    world.configure("rules = [{ tool = 'read_file', path = 'private/*', action = 'deny' }]");
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    assert_eq!(sandbox.created["workdir"], json!(world.project));
    assert_eq!(sandbox.call("read_file", json!({"path": file}))["content"], "1\n");
    sandbox.refusal("denied", "read_file", json!({"path": world.project.join("private/a")}));
    for cwd in [world.project.join("src"), "src".into(), "/workspace/src".into()] {
        assert_eq!(sandbox.call("exec", json!({"command": "echo 2 >>a", "cwd": cwd}))["exit_code"], 0);
    }
    assert_eq!(
        sandbox.sh("pwd; find /workspace -size +0 -type f | xargs cat"),
        world.sh("pwd") + "1\n2\n2\n2\n"
    );
    assert_eq!(sandbox.call("changes", json!({"paths": [file]}))["total_files"], 1);
    let restored = mcp.create(json!({"from_snapshot": sandbox.call("snapshot", json!({}))["snapshot_id"]}));
    assert_eq!(restored.call("read_file", json!({"path": file}))["content"], "1\n2\n2\n2\n");
}

fn files_are_ignored_as_git_ignores_them(world: &World) {
    world.write(".gitignore", "# padding\n".repeat(30_000) + "*.LOCAL\n{{name}}/out\n{a,b}\n");
    world.sh("git init -q; git config core.ignorecase true; mkdir '{{name}}'; touch db.local '{{name}}/out' '{{name}}/in' '{a,b}' a");
    let mcp = world.mcp();
    assert_eq!(mcp.on_project().sh(FILES), ".gitignore a {{name}}/in\n");
}

fn copies_of_secrets_and_agents_tokens_stay_outside(world: &World) {
    world.write("deploy", format!("\u{feff}-----BEGIN {} KEY-----\nCANARY", "PRIVATE"));
    world.write(".mcp.json", r#"{"env": {"API_TOKEN": "CANARY"}}"#);
    world.write(".claude/settings.local.json", r#"{"env": {"API_KEY": "CANARY"}}"#);
    world.write(".cursor/mcp.json", r#"{"env": {"API_TOKEN": "${env:TOKEN}"}}"#);
    world.sh("mkdir .streamlit; echo CANARY | tee '.env copy' 'id_rsa (1)' .streamlit/secrets.toml");
    let mcp = world.mcp();
    assert_eq!(mcp.on_project().sh(FILES), ".cursor/mcp.json\n");
}

fn an_edit_through_a_hard_link_is_seen_at_the_next_call(world: &World) {
    world.sh("mkdir d; echo 1 | tee d/early d/late; ln d/early ../early; sleep 0.1");
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    world.sh("echo 2 >>../early");
    assert_eq!(sandbox.sh("cat d/early"), "1\n2\n");
    world.sh("ln d/late ../late; echo 3 >>../late; rm ../late");
    assert_eq!(sandbox.sh("cat d/late"), "1\n3\n");
}

fn a_new_sandbox_sees_a_write_through_a_memory_map(world: &World) {
    world.sh("mkdir d; printf old >d/mapped; sleep 0.1");
    let mcp = world.mcp();
    mcp.on_project();
    let script = "import mmap; file = open('d/mapped', 'r+b'); map = mmap.mmap(file.fileno(), 0); map[:] = b'new'; print(flush=True); input()";
    let mut writer = world
        .command("python3")
        .args(["-c", script])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    writer.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
    let seen = mcp.on_project().sh("cat d/mapped");
    writer.kill().and_then(|()| writer.wait()).unwrap();
    assert_eq!(seen, "new");
}

cases! {
    files_are_ignored_as_git_ignores_them [Git],
    copies_of_secrets_and_agents_tokens_stay_outside,
    an_edit_through_a_hard_link_is_seen_at_the_next_call,
    a_new_sandbox_sees_a_write_through_a_memory_map [Python],
    the_project_is_at_its_host_path_and_at_workspace,
    uncommitted_work_comes_in_and_ignored_files_do_not [Git],
    git_works_inside_and_the_host_folder_never_changes [Git],
    every_shape_of_repository_has_the_hosts_status [Git],
    a_folder_without_git_obeys_its_ignore_files,
    a_subfolder_is_a_repository_of_its_own [Git],
    secrets_hooks_and_git_credentials_stay_outside [Git],
    a_tracked_secret_never_shows_as_deleted [Git],
    a_git_file_cannot_fetch_another_repository [Git],
    the_user_can_exclude_and_include,
    only_the_project_and_the_users_roots_may_be_copied,
    fumehoods_own_files_are_never_part_of_a_workspace,
    a_workspace_larger_than_the_disk_is_refused,
    naming_a_subfolder_gets_round_no_pattern [Git],
    a_git_folder_under_another_name_keeps_its_logins [Git],
}
