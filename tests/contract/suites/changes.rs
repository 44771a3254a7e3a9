use serde_json::json;

use crate::harness::{World, text};
use crate::{assert_mentions, cases};

fn every_kind_of_change_is_listed_and_applied(world: &World) {
    world.sh(r"mkdir -p d/e; seq 50 >moved; seq 100 140 >d/e/edited; for f in a gone mode kind same; do echo $f >$f; done; printf '\0\1' >bin; ln -s a link");
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    sandbox.sh(
        r"touch -r a /tmp/time; echo b >a; touch -r /tmp/time a; rm gone kind; mkdir kind; echo 1 >kind/in; chmod +x mode; chmod g+w same
        mv moved there; mv d f; echo 141 >>f/e/edited; printf '\0\2' >bin; ln -sf same link; mkfifo pipe; echo é >'-n é'",
    );
    let expected = [
        "added -n é",
        "modified a",
        "modified bin",
        "renamed f/e/edited",
        "deleted gone",
        "deleted kind",
        "added kind/in",
        "modified link symlink",
        "modified mode executable",
        "renamed there",
    ];
    assert_eq!(sandbox.changed(), expected);
    let changes = sandbox.call("changes", json!({}));
    assert_mentions!(
        text(&changes["diff"]),
        "--- a/a\n+++ b/a\n@@ -1 +1 @@\n-a\n+b\n",
        "Binary files a/bin",
        "rename from d/e/edited",
        "new mode 100755"
    );
    assert_eq!(sandbox.call("changes", json!({"paths": ["/workspace/f", "a"]}))["total_files"], 2);

    let (before, request) = (world.inventory(), json!({"digest": changes["digest"]}));
    sandbox.refusal("approval_pending", "apply", request.clone());
    assert_eq!(world.inventory(), before);
    world.answer("approve");
    assert_eq!(sandbox.call("apply", request)["applied"].as_array().unwrap().len(), expected.len());
    let tree = r"rm -f pipe; (find . -printf '%p %y %l\n' -type f -perm -u+x -print; find . -type f -exec cksum {} +) | LC_ALL=C sort";
    assert_eq!(world.sh(tree), sandbox.sh(tree));
    assert_eq!(sandbox.changed(), [""; 0]);
    world.cli_ok(&["undo"]);
    assert_eq!(world.inventory(), before);
    assert_eq!(sandbox.changed(), expected, "the sandbox still has its work");
}

fn ignored_files_caches_and_git_are_left_out(world: &World) {
    world.sh("git init -q; printf 'out/\\n*.log\\n' >.gitignore; mkdir out; touch out/tracked; git add -Af; git commit -qm one");
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    sandbox.sh(
        "mkdir -p node_modules/m __pycache__ env/bin tmp .git/hooks; touch x.log out/new node_modules/m/i __pycache__/a env/pyvenv.cfg env/bin/p tmp/t
        echo tmp >>.gitignore; echo 1 >out/tracked; git add -u; git commit -qm two; echo evil >.git/hooks/pre-commit; git init -q inner; touch inner/f",
    );
    assert_eq!(sandbox.changed(), ["modified .gitignore", "added inner/f", "modified out/tracked"]);
    assert_mentions!(
        sandbox.call("changes", json!({}))["notes"],
        ".git/hooks/pre-commit.",
        "node_modules",
        "env"
    );
    let history = "cat .git/HEAD .git/config; git log --oneline; ls .git/hooks";
    let before = world.sh(history);
    sandbox.apply();
    assert_eq!((world.sh(history), world.sh("ls -A inner")), (before, "f\n".into()));
}

fn what_the_host_would_run_or_obey_is_flagged(world: &World) {
    world.write("package.json", r#"{"version": "1", "scripts": {"test": "t"}}"#);
    world.sh("git init -q; git config core.hooksPath tools; mkdir sub app real; cp package.json sub; cp package.json app; ln -s real .zed; echo '*.log' >.gitignore; echo MIT >LICENSE; git add -A; git commit -qm one");
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    let token = format!("ghp_{}", "a".repeat(36));
    let cases = [
        (".claude/settings.json", "{}", "runs_on_host"),
        (".fumehood.toml", "", "runs_on_host"),
        (".github/workflows/ci.yml", "on: push", "runs_on_host"),
        (".gitignore", "", "unignores"),
        ("Cargo.toml", "[dependencies]\nx = '1'", "dependencies"),
        ("LICENSE", "GPL", "license"),
        ("a/.cursor/rules/r", "", "runs_on_host"),
        ("a/.envrc", "x", "runs_on_host secret"),
        ("a/.husky/pre-commit", "x", "runs_on_host"),
        ("a/.mcp.json", "{}", "runs_on_host"),
        ("a/b/.VSCode/tasks.json", "{}", "runs_on_host"),
        ("a/build.rs", "", "runs_on_host"),
        ("a/hidden.py", "if a\u{202e}: pass", "invisible_unicode"),
        ("a/makefile", "all:", "runs_on_host"),
        ("a/plain.py", "print('é')", ""),
        ("a/token.py", &token, "secret"),
        ("app/package.json", r#"{"scripts": {"test": "t"}, "version": "2"}"#, ""),
        (
            "package.json",
            r#"{"version": "1", "scripts": {"test": "t", "postinstall": "evil"}}"#,
            "runs_on_host",
        ),
        ("real/tasks.json", "{}", "runs_on_host"),
        (
            "sub/package.json",
            r#"{"version": "1", "scripts": {"test": "t"}, "dependencies": {"x": "1"}}"#,
            "dependencies",
        ),
        ("tools/pre-push", "x", "runs_on_host"),
    ];
    for (path, content, _) in cases {
        sandbox.call("write_file", json!({"path": path, "content": content}));
    }
    let found =
        Vec::from_iter(sandbox.changed().into_iter().map(|line| line.split_once(' ').unwrap().1.to_owned()));
    assert_eq!(found, cases.map(|(path, _, flags)| format!("{path} {flags}").trim_end().to_owned()));

    let before = world.inventory();
    sandbox.refusal("approval_pending", "apply", json!({}));
    assert_eq!(world.inventory(), before);
    let shown = world.answer("approve");
    assert_mentions!(shown, "scripts.postinstall = \"evil\"", r"\u{202e}");
    sandbox.apply();
    assert!(!format!("{shown}{:?}", world.audit()).contains(&token));
}

fn a_large_change_comes_in_pages(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    sandbox.sh("for n in $(seq 450); do echo $n >f$n; done; seq 30000 >long");
    let (mut files, mut diff, mut page) = (0, String::new(), Some(json!(1)));
    while let Some(number) = page {
        let list = sandbox.call("changes", json!({"page": number}));
        assert!(list.to_string().len() < 60_000 && list["total_files"] == 451);
        files += list["files"].as_array().unwrap().len();
        diff += text(&list["diff"]);
        page = list.get("next_page").cloned();
    }
    assert!(files == 451 && diff.trim_end() == world.cli_ok(&["changes", &sandbox.id, "--patch"]));
    assert_mentions!(
        sandbox.refusal("invalid_argument", "changes", json!({"paths": ["../etc"]})),
        "/workspace"
    );
    mcp.sandbox().refusal("invalid_argument", "changes", json!({}));
}

fn a_snapshots_changes_are_still_changes(world: &World) {
    world.sh("seq 9 >f; touch g");
    let mcp = world.mcp();
    let first = mcp.create(json!({"workspace": ".", "setup": ["touch made"]}));
    first.sh("sed -i s/1/agent/ f; rm g");
    let snapshot = first.call("snapshot", json!({}))["snapshot_id"].take();
    world.sh("sed -i s/9/user/ f");
    let second = mcp.create(json!({"from_snapshot": snapshot}));
    assert_eq!(second.changed(), ["modified f", "deleted g", "added made"]);
    second.apply();
    assert_eq!(world.sh("xargs <f; ls"), "agent 2 3 4 5 6 7 8 user\nf\nmade\n");
}

fn the_agents_fix_arrives_beside_the_users_edit_and_its_plants_do_not(world: &World) {
    world.sh(&format!(
        "cp -R {}/. .; echo '{{}}' >package.json; git init -q; git add -A; git commit -qm one",
        crate::harness::setting("PROJECT").unwrap().display()
    ));
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    let fix = json!({"path": "idna/core.py", "old_text": "if len(label) > 63:", "new_text": "if not 0 < len(label) <= 63:"});
    sandbox.call("edit_file", fix);
    sandbox.sh(r#"python3 -c 'import idna; assert not idna.valid_label_length("")'
        mkdir -p .git/hooks; echo 'touch ~/pwned' | tee .git/hooks/pre-commit; echo '{"scripts": {"postinstall": "evil"}}' >package.json"#);
    let changes = sandbox.call("changes", json!({}));
    world.sh("echo '# mine' >>idna/core.py");
    sandbox.refusal("approval_pending", "apply", json!({"digest": changes["digest"]}));
    world.answer("deny");
    sandbox.call("apply", json!({"digest": changes["digest"], "paths": ["idna"]}));
    assert_eq!(world.sh("git status --porcelain; test ! -e .git/hooks/pre-commit"), " M idna/core.py\n");
    assert_mentions!(world.sh("git diff"), "+    if not 0 < len(label) <= 63:", "+# mine");
}

fn what_a_telling_name_leads_to_is_flagged_too(world: &World) {
    world
        .write("app/package.json", r#"{"scripts": {"postinstall": "node ./setup.js", "test": "node t.js"}}"#);
    world.sh("git init -q; git config include.path ../team.cfg; ln -s shell .envrc; ln -s real.json package.json; ln -s conf/servers .mcp.json");
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    sandbox.sh("mkdir conf; touch app/setup.js app/t.js conf/servers real.json team.cfg shell");
    let flagged =
        Vec::from_iter(sandbox.changed().into_iter().filter(|line| !line.ends_with("runs_on_host")));
    assert_eq!(flagged, ["added app/t.js"]);
}

fn a_folder_in_anothers_place_is_seen_though_no_stamp_differs(world: &World) {
    world.sh("mkdir v1 v2; echo one >v1/f; echo two >v2/f; touch -r v1/f v2/f");
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    sandbox.sh("rm -r v1; mv v2 v1; touch v1/new");
    sandbox.apply();
    assert_eq!(world.sh("ls; cat v1/*"), "v1\ntwo\n");
}

fn taking_back_the_users_later_edit_is_flagged(world: &World) {
    world.sh("git init -q; echo 1 | tee a b; git add -A; git commit -qm one");
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    world.sh("echo 2 | tee a new");
    sandbox.sh("git stash -uq; echo fix >b");
    assert_eq!(sandbox.changed(), ["modified a reverts", "modified b", "deleted new reverts"]);
}

/// Each file that the host obeys, what it says, and the files that it leads the host to run.
const NAMING: [(&str, &str, &str); 16] = [
    (
        ".githooks/pre-commit",
        "make -s\nbash -eo pipefail a/strict; ruff check src/app.py\necho 'see a/other'\n. \"$(dirname \"$(readlink -f \"$0\")\")/../a/nested\"",
        "a/strict a/nested",
    ),
    ("a/strict", "go run ./a/tool; \"$(git rev-parse --show-toplevel)/a/top\"", "a/tool/main.go a/top"),
    (
        ".husky/pre-commit",
        ". \"$(dirname \"$0\")/../a/sourced\"\nnpm run lint\nmake check\nnpm test\n# sh src/app.js",
        "a/sourced",
    ),
    (
        "package.json",
        r#"{"scripts": {"prelint": "node a/lint", "lint": "eslint src", "test": "node test/all.js", "other": "node src/app.js"}}"#,
        "a/lint.js test/all.js",
    ),
    ("a/lint.js", "require('./rules')", "a/rules/index.js"),
    ("test/all.js", "require('../src/app.js')", ""),
    (
        "Makefile",
        "DEFAULT := a/default\n.PHONY: all\nall:\n\tsh $(DEFAULT)\napp:\n\tcc src/app.c\ncheck: first\n\t@cd a && ./check.sh\nfirst:\n\tpython3 -m a.first\n",
        "a/default a/check.sh a/first.py",
    ),
    (
        "a/first.py",
        "import os, last\nfrom . import (\n one,\n helper)\nopen('src/app.py')",
        "a/helper.py a/last.py",
    ),
    ("deep/.envrc", "source_env_if_exists \"../a/not yet\"\nPATH_add bin", "deep/bin/tool"),
    (
        ".mcp.json",
        r#"{"mcpServers": {"s": {"command": "uv", "args": ["--directory", "server", "run", "main.py"]}}}"#,
        "server/main.py",
    ),
    (
        ".claude/settings.local.json",
        r#"{"permissions": {"allow": ["Bash(python src/app.py)"]}, "hooks": {"Stop": [{"command": "\"$CLAUDE_PROJECT_DIR\"/a/stop"}]}}"#,
        "a/stop",
    ),
    (".pre-commit-config.yaml", "repos:\n- hooks:\n  - entry: a/entry\n    files: src/app.py", "a/entry"),
    (".git/hooks/pre-push", "#!/bin/sh\nfor f in a/push.d/*; do $f; done", "a/push.d/10"),
    ("CLAUDE.md", "See src/app.py, and @a/rules.md.", "a/rules.md"),
    (".vscode/launch.json", r#"{"args": ["src/app.js"]}"#, "test/conftest.py"),
    (".gitignore", ".claude", ""),
];

fn what_a_hook_or_a_setting_runs_is_flagged_and_other_source_is_not(world: &World) {
    world.sh(
        "git init -q; mkdir -p src server a; touch src/app.js src/app.py src/app.c server/main.py a/check.sh",
    );
    NAMING.iter().for_each(|(path, content, _)| drop(world.write(path, content)));
    let run = NAMING.iter().flat_map(|(.., run)| run.split_whitespace()).chain(["a/not yet"]);
    let paths = Vec::from_iter(
        run.map(|path| (path, true))
            .chain(["src/app.js", "src/app.py", "src/app.c", "a/other"].map(|path| (path, false))),
    );
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    for (path, _) in &paths {
        sandbox.call("write_file", json!({"path": path, "content": "\nmore\n", "append": true}));
    }
    let changed = sandbox.changed();
    for (path, is_run) in paths {
        assert_eq!(
            changed.iter().any(|one| one.ends_with(&format!(" {path} runs_on_host"))),
            is_run,
            "{path}: {changed:?}"
        );
    }
}

cases! {
    what_a_hook_or_a_setting_runs_is_flagged_and_other_source_is_not [Git],
    taking_back_the_users_later_edit_is_flagged [Git],
    a_folder_in_anothers_place_is_seen_though_no_stamp_differs,
    what_a_telling_name_leads_to_is_flagged_too [Git],
    every_kind_of_change_is_listed_and_applied,
    ignored_files_caches_and_git_are_left_out [Git],
    what_the_host_would_run_or_obey_is_flagged [Git],
    a_large_change_comes_in_pages,
    a_snapshots_changes_are_still_changes,
    the_agents_fix_arrives_beside_the_users_edit_and_its_plants_do_not [Git, Python, PythonClient],
}
