//! The work of one trial, and the account of what was acknowledged.

use std::collections::BTreeSet;
use std::process::{Child, Stdio};
use std::time::Duration;

use rustix::process::Pid;
use serde_json::{Value, json};

use crate::harness::{Mcp, World, eventually, text};
use crate::suites::branches::REPOSITORY;

#[derive(Debug, Clone, Copy, PartialEq, PartialOrd)]
pub enum Step {
    Create,
    Write,
    Commit,
    Snapshot,
    Edit,
    Apply,
    Undo,
    EditAgain,
    Destroy,
}

pub const STEPS: [Step; 9] = {
    use Step::*;
    [Create, Write, Commit, Snapshot, Edit, Apply, Undo, EditAgain, Destroy]
};

/// Lists the names and the content of the project, without its repository.
pub const LIST_FILES: &str = "find . -name .git -prune -o -type f -exec cksum {} + -o -print | LC_ALL=C sort";

impl Step {
    /// Returns a script that does the step's work.
    fn script(self) -> &'static str {
        match self {
            Self::Write => "echo written >w",
            Self::Commit => "echo committed >f; git commit -qam agent",
            Self::Edit => {
                "for n in 1 2 3 4; do echo edited >d/$n; done; rm -r old; mkdir -p new/deep; seq 70000 >new/deep/n"
            }
            Self::EditAgain => "echo again >g",
            _ => "true",
        }
    }

    /// Returns a condition that holds wherever the files have the step's work.
    pub fn condition(self) -> &'static str {
        match self {
            Self::Write => "grep -qx written w",
            Self::Commit => "grep -qx committed f",
            Self::Edit => {
                "[ $(cat d/* | grep -cx edited) = 4 ] && [ ! -e old/o ] && seq 70000 | cmp -s - new/deep/n"
            }
            Self::EditAgain => "grep -qx again g",
            _ => "true",
        }
    }
}

pub struct Workload<'a> {
    pub world: &'a World,
    /// The agent's client. There is none once it has been killed.
    pub mcp: Option<Mcp>,
    /// The user's command that is under way.
    command: Option<Child>,
    call: Option<u64>,
    /// The call's result, if that arrived before its client was killed.
    last_words: Option<Value>,
    /// The latest step that was begun, and the latest that was acknowledged.
    pub begun: Option<Step>,
    pub acknowledged: Option<Step>,
    /// The work of later steps than this is not promised.
    pub last_promised: Step,
    /// The error of the step that has failed.
    pub failure: String,
    pub folder_before: String,
    pub folder_after: String,
    /// The ids of the machines that were seen, pooled ones included.
    pub machines: BTreeSet<String>,
    /// What has happened, to be shown if the trial fails.
    pub story: Vec<String>,
}

impl<'a> Workload<'a> {
    /// Makes the project, and starts the daemon.
    pub fn new(world: &'a World, name: String) -> Self {
        let files = "mkdir d old; for n in 1 2 3 4; do echo $n >d/$n; done; echo old >old/o";
        let folder_before = world.sh(&format!("{files}; {REPOSITORY} {LIST_FILES}"));
        let applied =
            Vec::from_iter(STEPS.iter().take_while(|step| **step < Step::Apply).map(|step| step.script()));
        let folder_after =
            world.sh(&format!("cp -a . ../model; cd ../model; {}; {LIST_FILES}", applied.join("; ")));
        let mcp = world.mcp();
        mcp.call("list", json!({}));
        Self {
            world,
            mcp: Some(mcp),
            command: None,
            call: None,
            last_words: None,
            begun: None,
            acknowledged: None,
            last_promised: Step::Destroy,
            failure: String::new(),
            folder_before,
            folder_after,
            machines: BTreeSet::new(),
            story: vec![name],
        }
    }

    pub fn begin(&mut self, step: Step) {
        self.begun = Some(step);
        let (tool, arguments) = match step {
            Step::Create => ("create", json!({"name": "dev", "workspace": "."})),
            Step::Write => ("write_file", json!({"sandbox_id": "dev", "path": "w", "content": "written\n"})),
            Step::Snapshot => ("snapshot", json!({"sandbox_id": "dev", "name": "taken"})),
            Step::Apply => ("apply", json!({"sandbox_id": "dev"})),
            Step::Destroy => ("destroy", json!({"sandbox_id": "dev"})),
            Step::Commit | Step::Edit | Step::EditAgain => {
                ("exec", json!({"sandbox_id": "dev", "command": format!("set -e; {}", step.script())}))
            }
            Step::Undo => {
                let mut undo = self.world.fumehood();
                self.command =
                    Some(undo.arg("undo").stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap());
                return;
            }
        };
        self.call = Some(self.mcp.as_ref().unwrap().begin_call(tool, arguments));
    }

    /// Waits for the step that has begun, and returns whether it was acknowledged.
    pub fn finish(&mut self, step: Step) -> bool {
        let result = match (self.command.take(), self.call.take(), &self.mcp) {
            (Some(command), ..) => {
                let output = command.wait_with_output().unwrap();
                if output.status.success() { Ok(Value::Null) } else { Err(format!("{output:?}")) }
            }
            (_, Some(call), Some(mcp)) => mcp.finish_call(call),
            _ => self.last_words.take().ok_or("its client was killed".into()),
        };
        self.story
            .push(format!("{step:?}: {}", result.as_ref().map_or_else(String::clone, Value::to_string)));
        match result {
            Ok(result) if result.get("process_id").is_some() && result["exit_code"] != 0 => {}
            Ok(result) if result["conflicts"].get(0).is_some() => {}
            Ok(_) => self.acknowledged = Some(step),
            Err(error) => self.failure = error,
        }
        self.acknowledged == Some(step)
    }

    pub fn run(&mut self, step: Step) -> bool {
        self.begin(step);
        self.finish(step)
    }

    pub fn has_acknowledged(&self, step: Step) -> bool {
        self.acknowledged >= Some(step)
    }

    pub fn clients(&self) -> Vec<Pid> {
        let agents = self.mcp.iter().map(|mcp| Pid::from_child(&mcp.server.borrow()));
        agents.chain(self.command.iter().map(Pid::from_child)).collect()
    }

    /// Takes note that the agent's client has had a fatal signal.
    pub fn lose_client(&mut self) {
        let mcp = self.mcp.take().unwrap();
        self.last_words = self.call.and_then(|call| mcp.kill_during(call));
    }

    pub fn note_machines(&mut self) {
        self.machines.extend(self.world.machines());
    }

    /// Waits until the autosave has the work so far, and gives up the promise of any later work.
    pub fn promise_only_the_autosave(&mut self) {
        self.last_promised = self.acknowledged.unwrap_or(Step::Create);
        if !self.has_acknowledged(Step::Write) || self.has_acknowledged(Step::Destroy) {
            return;
        }
        let changes = self.mcp.as_ref().unwrap().call("changes", json!({"sandbox_id": "dev"}));
        let wanted = [changes["total_files"].as_i64().unwrap(), self.has_acknowledged(Step::Commit).into()];
        let store = open_store(self.world);
        let query = "SELECT EXISTS (SELECT 1 FROM snapshots WHERE kind = 'autosave' AND complete
                     AND resident ->> 'files' = ? AND coalesce(resident ->> 'commits', 0) = ?)";
        eventually("the autosave has the work", || store.query_row(query, wanted, |row| row.get(0)).unwrap());
        self.story.push(format!("the autosave has {}", text(&changes["digest"])));
    }
}

pub fn open_store(world: &World) -> rusqlite::Connection {
    let store = rusqlite::Connection::open(world.state.join("state.db")).unwrap();
    store.busy_timeout(Duration::from_secs(10)).unwrap();
    store
}

impl Drop for Workload<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("FAILED {}", self.story.join("\n    "));
        }
    }
}
