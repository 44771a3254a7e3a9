//! `apply` to a branch, against the same work in a `git worktree`.

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::workspace::{client, make_repository};
use crate::{Client, Comparison, run, timed};

const FILES: usize = 20_000;
const COMMITS: usize = 1000;

pub fn measure() {
    let scratch = tempfile::tempdir().unwrap();
    let project = scratch.path().join("project");
    make_repository(&project, FILES);
    on_host(
        &project,
        "git config user.name b; git config user.email b@example.com; git config gc.auto 0; git worktree add -q ../worktree",
    );
    let mut client = client(&project);
    for (files, rounds) in [(20, 30), (FILES, 3)] {
        uncommitted_work(&mut client, &project, files, rounds);
    }
    commits(&mut client, &project);
}

fn on_host(folder: &Path, script: &str) {
    assert!(Command::new("sh").args(["-ec", script]).current_dir(folder).status().unwrap().success());
}

fn sandbox_after(client: &mut Client, project: &Path, script: &str) -> Value {
    let id = client.call("create", json!({"workspace": project}))["sandbox_id"].take();
    let mut result =
        client.call("exec", json!({"sandbox_id": id, "command": script, "timeout_seconds": 600}));
    while result["exit_code"].is_null() {
        result = client
            .call("process", json!({"sandbox_id": id, "process_id": result["process_id"], "action": "read", "wait_seconds": 45}));
    }
    assert_eq!(result["exit_code"], 0, "{result}");
    id
}

fn apply(client: &mut Client, times: &mut Comparison, id: &Value, branch: &str) {
    run("sync");
    let applied =
        timed(&mut times.ours, || client.call("apply", json!({"sandbox_id": id, "branch": branch})));
    assert!(applied["commit"].is_string(), "{applied}");
    client.call("destroy", json!({"sandbox_id": id}));
    run("sync");
}

/// Each side writes other bytes, so that neither finds its objects in the repository.
fn uncommitted_work(client: &mut Client, project: &Path, files: usize, rounds: usize) {
    let worktree = project.with_file_name("worktree");
    let mut comparison = Comparison::default();
    for round in 0..rounds {
        let edit = |side| {
            format!(
                "for file in $(git ls-files '*.rs' | head -n {files}); do echo '// {side} {files} {round}' >>$file; done"
            )
        };
        let id = sandbox_after(client, project, &edit("ours"));
        on_host(&worktree, &edit("theirs"));
        apply(client, &mut comparison, &id, &format!("files-{files}-{round}"));
        timed(&mut comparison.theirs, || on_host(&worktree, "git add -A && git commit -qm change"));
    }
    comparison.report(&format!("{files} changed files to a branch"), "git add -A && git commit", 2.0);
}

fn commits(client: &mut Client, project: &Path) {
    let mut comparison = Comparison::default();
    for round in 0..3 {
        // Git's own `commit` would take minutes to make them.
        let commit = |side| {
            format!(
                r#"git ls-files '*.rs' | head -n {COMMITS} | while read -r file; do
                    printf 'commit refs/heads/work\ncommitter b <b@example.com> now\ndata <<.\nChange %s\n.\n' $file
                    test $started || echo "from $(git rev-parse HEAD)"; started=1
                    printf 'M 644 inline %s\ndata <<.\n// {side} {round}\n' $file; cat $file; echo .
                done | git -c fastimport.unpackLimit=100000 fast-import --quiet --date-format=now; git switch -q work"#
            )
        };
        let id = sandbox_after(client, project, &commit("ours"));
        let clone = project.with_file_name(format!("clone-{round}"));
        on_host(project, &format!("git clone -q . {0}; cd {0}; {1}", clone.display(), commit("theirs")));
        apply(client, &mut comparison, &id, &format!("commits-{round}"));
        let fetch = format!("git -C {} fetch -q {} work:fetched-{round}", project.display(), clone.display());
        timed(&mut comparison.theirs, || run(&fetch));
    }
    comparison.report(&format!("{COMMITS} commits to a branch"), "git fetch", 3.0);
}
