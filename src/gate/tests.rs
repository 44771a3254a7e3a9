use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::json;

use super::*;
use crate::api::{self, Answer, Call, Caller, Code, Exec, Extent, Frontend, List, Project, Result};
use crate::policy::Policy;
use crate::store::{ApprovalStore, Database};
use crate::util::lock;

/// A client whose config is this text.
pub struct Fixed(Caller, Mutex<&'static str>);

impl PolicySource for Fixed {
    fn caller(&self) -> &Caller {
        &self.0
    }

    fn policy(&self, _: &Project) -> Result<Arc<Policy>> {
        Policy::parse("config.toml".as_ref(), lock(&self.1).as_bytes()).map(Arc::new)
    }
}

pub fn gate(folder: &Path) -> Gate {
    let store = ApprovalStore(Database::open(&folder.join("state.db")).unwrap());
    Gate::open(&folder.join("audit"), store, Box::new(|_, _| ())).unwrap()
}

pub fn context_for(config: &'static str) -> (RequestContext, Arc<Fixed>) {
    let policy_source = Arc::new(Fixed(Caller::default(), config.into()));
    (
        RequestContext::new(
            policy_source.clone(),
            Project { folder: "/p".into(), other_roots: vec![] },
            ApprovalWait::OnRetry,
        )
        .unwrap(),
        policy_source,
    )
}

const ASKS: &str = "[[rules]]\ntool = 'exec'\naction = 'ask'";

async fn exec(gate: &Gate, context: &RequestContext, sandbox: &str, command: &str) -> Option<Code> {
    let act: Exec = api::parse(json!({"sandbox_id": "n", "command": command})).unwrap();
    gate.admit(context, sandbox.parse().ok().as_ref(), act).await.err().map(|error| error.code)
}

fn answer(gate: &Gate, context: &RequestContext, answer: Answer) {
    let id = gate.queue.open_requests().remove(0).id;
    gate.queue.answer(context, &id, (answer, "test".into()), |_, _| Ok(|| Ok(()))).unwrap();
}

#[tokio::test]
async fn a_call_for_another_role_is_refused_on_record() {
    let folder = tempfile::tempdir().unwrap();
    let gate = gate(folder.path());
    let mut records = gate.audit_log.subscribe();
    let exec = Call::Exec(api::parse(json!({"sandbox_id": "n", "command": "x"})).unwrap()).row();
    let gc = Call::from(api::Collect { days: None, volumes: Vec::new() }).row();
    let id = api::ApprovalId::random().unwrap();
    let answer =
        Call::from(api::AnswerApproval { id, answer: Answer::Approve(None), via: String::new() }).row();
    let cases = [
        (Frontend::Cli, "/p", [true, true, true]),
        (Frontend::Mcp, "/p", [true, false, true]),
        (Frontend::Http, "user:ada", [true, false, false]),
        (Frontend::Rest, "/p", [true, false, false]),
        (Frontend::Console, "/p", [false, false, true]),
    ];
    for (frontend, folder, expected) in cases {
        let client = Arc::new(Fixed(Caller { frontend, ..Caller::default() }, "".into()));
        let context = RequestContext::new(
            client,
            Project { folder: folder.into(), other_roots: vec![] },
            ApprovalWait::AsConfigured,
        )
        .unwrap();
        for (row, is_allowed) in [exec, gc, answer].into_iter().zip(expected) {
            assert_eq!(gate.authorize(&context, row).is_ok(), is_allowed, "{frontend:?} {}", row.name);
            assert_eq!(records.try_recv().is_ok(), !is_allowed, "{frontend:?} {}", row.name);
        }
    }
}

#[tokio::test]
async fn what_cannot_be_recorded_is_not_permitted() {
    let folder = tempfile::tempdir().unwrap();
    let gate = gate(folder.path());
    std::os::unix::fs::symlink("/dev/full", folder.path().join("audit").join(audit::CURRENT)).unwrap();
    assert_eq!(gate.admit(&context_for("").0, None, List {}).await.err().unwrap().code, Code::Unavailable);
}

#[tokio::test]
async fn an_approval_serves_its_own_act_once_even_across_a_restart() {
    let (folder, (context, _)) = (tempfile::tempdir().unwrap(), context_for(ASKS));
    assert_eq!(exec(&gate(folder.path()), &context, "", "a").await, Some(Code::ApprovalPending));
    answer(&gate(folder.path()), &context, Answer::Approve(None));
    assert_eq!(exec(&gate(folder.path()), &context, "", "b").await, Some(Code::ApprovalPending));
    assert_eq!(exec(&gate(folder.path()), &context, "sb_1", "a").await, Some(Code::ApprovalPending));
    assert_eq!(exec(&gate(folder.path()), &context, "", "a").await, None);
    assert_eq!(exec(&gate(folder.path()), &context, "", "a").await, Some(Code::ApprovalPending));
}

#[tokio::test(start_paused = true)]
async fn of_two_that_wait_for_one_approval_only_one_passes() {
    let (folder, context) =
        (tempfile::tempdir().unwrap(), context_for(ASKS).0.with_approval_wait(ApprovalWait::AsConfigured));
    let gate = gate(folder.path());
    let approve = async {
        assert_eq!(gate.queue.open_requests().len(), 1);
        answer(&gate, &context, Answer::Approve(None));
    };
    let (first, second, ()) =
        tokio::join!(exec(&gate, &context, "sb_1", "a"), exec(&gate, &context, "sb_1", "a"), approve);
    assert_eq!((first.and(second), first.or(second)), (None, Some(Code::ApprovalPending)));
}

#[tokio::test(start_paused = true)]
async fn a_deny_that_comes_during_the_wait_beats_the_approval() {
    let (folder, (context, config)) = (tempfile::tempdir().unwrap(), context_for(ASKS));
    let (gate, context) = (gate(folder.path()), context.with_approval_wait(ApprovalWait::AsConfigured));
    let approve = async {
        *lock(&config.1) = "[[rules]]\naction = 'deny'";
        answer(&gate, &context, Answer::Approve(Some(Extent::Sandbox)));
    };
    assert_eq!(tokio::join!(exec(&gate, &context, "sb_1", "a"), approve).0, Some(Code::Denied));
}

#[tokio::test(start_paused = true)]
async fn an_open_dialog_keeps_a_caller_waiting_past_its_patience() {
    let (folder, context) =
        (tempfile::tempdir().unwrap(), context_for(ASKS).0.with_approval_wait(ApprovalWait::AsConfigured));
    let gate = gate(folder.path());
    let dialog = async {
        let id = gate.queue.open_requests().remove(0).id;
        let slow = async {
            tokio::time::sleep(Duration::from_secs(300)).await;
            answer(&gate, &context, Answer::Approve(None));
        };
        tokio::join!(gate.queue.wait_while_pending(&id, true), slow);
    };
    assert_eq!(tokio::join!(exec(&gate, &context, "sb_1", "a"), dialog).0, None);
}
