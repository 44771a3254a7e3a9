//! Seeded runs of random git commands on both sides, with applies and undos between them.
//!
//! Each edit replaces one line with a text of its own, and no two edits touch neighbouring lines. So every merge succeeds,
//! and at the end each text and each commit must be found.

use serde_json::json;

use super::branches::REPOSITORY;
use crate::cases;
use crate::harness::{Mcp, Rng, Sandbox, World, short_or_long};

const FILES: usize = 3;
const STEPS: usize = 40;

struct Run<'a> {
    world: &'a World,
    mcp: &'a Mcp,
    sandbox: Sandbox<'a>,
    folder: String,
    rng: Rng,
    edits: Vec<String>,
    commits: Vec<String>,
    /// The agent's edits, which its files must always have, unless the user has committed them.
    agents_edits: Vec<String>,
    is_user_away: bool,
    /// The latest apply went to the branch, and nothing has been built on it.
    can_undo: bool,
    log: Vec<String>,
}

impl Run<'_> {
    fn user(&mut self, script: &str) -> String {
        self.log.push(format!("user: {script}"));
        self.world.sh(&format!("cd {}; {script}", self.folder))
    }

    fn agent(&mut self, script: &str) -> String {
        self.log.push(format!("agent: {script}"));
        let result = self.sandbox.exec(&format!("set -e; {script}"));
        let is_sound = result["exit_code"] == 0
            && !["conflict", "not brought"].iter().any(|word| result["notes"].to_string().contains(word));
        assert!(is_sound, "{result}\n{}", self.log.join("\n"));
        result["stdout"].as_str().unwrap().into()
    }

    /// Returns a command that makes a new edit. A few add a file of their own.
    fn edit(&mut self, side: &str) -> String {
        let text = format!("{side}-{}.", self.edits.len());
        self.edits.push(text.clone());
        match self.rng.below(FILES + 1) {
            FILES => format!("echo {text} >new-{text}txt"),
            file => format!("sed -i '{}s/.*/{text}/' file{file}", 4 * self.edits.len()),
        }
    }

    fn commit(&mut self, side: &str, what: &str) -> String {
        let subject = format!("{side}-commit-{}.", self.commits.len());
        self.commits.push(subject.clone());
        // A rebase drops a commit whose changes are all upstream, so each has a file of its own.
        format!("echo >{subject}txt; git add {subject}txt {what}; git commit -qm {subject}")
    }

    fn apply_to_branch(&mut self) {
        self.log.push("apply to the branch".into());
        let request = self.sandbox.with(json!({"branch": "work"}));
        let applied = self.mcp.try_call("apply", request.clone()).or_else(|error| {
            assert!(error.starts_with("approval_pending"), "{error}\n{}", self.log.join("\n"));
            self.world.answer("approve");
            self.mcp.try_call("apply", request)
        });
        let applied = applied.unwrap();
        assert_eq!(applied["conflicts"], json!([]), "{}", self.log.join("\n"));
        self.can_undo = applied.get("undo_id").is_some();
    }

    fn step(&mut self) {
        match self.rng.below(14) {
            0..=2 => {
                let edit = self.edit("agent");
                self.agent(&edit);
                self.agents_edits.extend(self.edits.last().cloned());
            }
            3 | 4 => {
                let what = self.rng.pick(&["", "file0", "."]);
                let commit = self.commit("agent", what);
                self.agent(&commit);
            }
            5 => self.catch_up(),
            6 | 7 if !self.is_user_away => {
                let edit = self.edit("user");
                self.user(&edit);
            }
            8 if !self.is_user_away => {
                let what = self.rng.pick(&["file1", "."]);
                let commit = self.commit("user", what);
                self.user(&commit);
            }
            9 if self.is_user_away => self.come_back(),
            9 => {
                let place = self.rng.pick(&["other", "--detach work"]);
                self.user(&format!(
                    "touch stashed; git stash -qu; git switch -q {place} 2>/dev/null || git switch -q other"
                ));
                self.is_user_away = true;
            }
            10 | 11 => self.apply_to_branch(),
            12 if self.can_undo => {
                self.log.push("undo".into());
                self.world.cli_ok(&["undo"]);
                self.can_undo = false;
            }
            13 if !self.is_user_away && self.rng.below(2) == 0 => self.apply_and_maybe_undo(),
            _ => {}
        }
    }

    fn apply_and_maybe_undo(&mut self) {
        self.log.push("apply".into());
        let applied = self.sandbox.apply();
        assert_eq!(applied["conflicts"], json!([]), "{}", self.log.join("\n"));
        self.can_undo = false;
        if applied.get("undo_id").is_some() && self.rng.below(2) == 0 {
            self.log.push("undo".into());
            self.world.cli_ok(&["undo"]);
        } else {
            self.agents_edits.clear();
        }
    }

    fn come_back(&mut self) {
        self.user("git switch -q main; git stash pop -q; rm stashed");
        self.is_user_away = false;
    }

    /// Has the agent take the user's commits, by a rebase or a merge.
    fn catch_up(&mut self) {
        let command = self.rng.pick(&["rebase -q --empty=keep --reapply-cherry-picks", "merge -q --no-edit"]);
        let commit = self.commit("agent", ".");
        self.agent(&format!("{commit}; ! git rev-parse -q --verify host/main || git {command} host/main"));
    }

    #[track_caller]
    fn assert_has(&self, text: &str, wanted: &[String], place: &str) {
        let missing = Vec::from_iter(wanted.iter().filter(|one| !text.contains(*one)));
        assert!(missing.is_empty(), "{place} lacks {missing:?}\n{}", self.log.join("\n"));
    }

    fn finish(mut self) {
        if self.is_user_away {
            self.come_back();
        }
        let commit = self.commit("user", ".");
        self.user(&commit);
        self.catch_up();
        assert_eq!(self.agent("git status --short; git fsck --no-dangling"), "", "{}", self.log.join("\n"));
        self.apply_to_branch();
        let [files, log] =
            ["git grep -h -e - work", "git log --format=%s work"].map(|script| self.user(script));
        self.assert_has(&files, &self.edits, "the branch");
        self.assert_has(&log, &self.commits, "the branch's log");
        assert_eq!(
            self.user("git fsck --strict --no-dangling; git rev-parse work"),
            self.agent("git rev-parse HEAD")
        );
    }
}

fn no_commit_or_edit_of_either_side_is_lost(world: &World) {
    let mcp = world.mcp();
    for seed in 0..short_or_long(4, 100) {
        let folder = format!("run{seed}");
        world.sh(&format!(
            "mkdir {folder}; cd {folder}; {REPOSITORY} git branch other; for file in $(seq 0 {FILES}); do seq {} >file$file; done; git add -A; git commit -qm files",
            4 * STEPS + 8
        ));
        let mut run = Run {
            world,
            mcp: &mcp,
            sandbox: mcp.create(json!({"workspace": folder})),
            folder,
            rng: Rng::new(seed),
            edits: Vec::new(),
            commits: Vec::new(),
            agents_edits: Vec::new(),
            is_user_away: false,
            can_undo: false,
            log: vec![format!("seed {seed}")],
        };
        for _ in 0..STEPS {
            run.step();
            if run.rng.below(3) == 0 {
                let files = run.agent("cat file* new-* 2>/dev/null | grep -e - || true");
                run.assert_has(&files, &run.agents_edits, "the sandbox");
            }
        }
        let id = run.sandbox.id.clone();
        run.finish();
        assert_eq!(mcp.call("destroy", json!({"sandbox_id": id})).get("snapshot_id"), None);
    }
}

cases! {
    no_commit_or_edit_of_either_side_is_lost [Git],
}
