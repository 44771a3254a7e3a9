use std::sync::Mutex;
use std::time::Duration;

use serde_json::json;

use super::*;
use crate::api::{Answer, Caller, Code, Exec, List, Project};
use crate::policy::Policy;
use crate::util::lock;

/// A client whose config is this text.
pub struct Fixed(Caller, Mutex<&'static str>);

impl Patron for Fixed {
    fn caller(&self) -> &Caller {
        &self.0
    }

    fn policy(&self, _: &Project) -> Result<Arc<Policy>> {
        Policy::parse("config.toml".as_ref(), lock(&self.1).as_bytes()).map(Arc::new)
    }
}

pub fn gate(folder: &Path) -> Gate {
    let store = Arc::new(Store::open(&folder.join("state.db")).unwrap());
    Gate::open(&folder.join("audit"), store, Box::new(|_, _| ())).unwrap()
}

pub fn asker(config: &'static str) -> (Asker, Arc<Fixed>) {
    let patron = Arc::new(Fixed(Caller::default(), config.into()));
    (
        Asker::new(patron.clone(), Project { folder: "/p".into(), other_roots: vec![] }, Patience::OnRetry)
            .unwrap(),
        patron,
    )
}

const ASKS: &str = "[[rules]]\ntool = 'exec'\naction = 'ask'";

async fn exec(gate: &Gate, asker: &Asker, sandbox: &str, command: &str) -> Option<Code> {
    let act: Exec = api::parse(json!({"sandbox_id": "n", "command": command})).unwrap();
    gate.admit(asker, sandbox.parse().ok().as_ref(), act).await.err().map(|error| error.code)
}

fn answer(gate: &Gate, asker: &Asker, answer: Answer) {
    let id = gate.queue.open_requests().remove(0).id;
    gate.queue.answer(asker, &id, (answer, "test".into()), |_, _| Ok(|| Ok(()))).unwrap();
}

#[tokio::test]
async fn what_cannot_be_recorded_is_not_permitted() {
    let folder = tempfile::tempdir().unwrap();
    let gate = gate(folder.path());
    std::os::unix::fs::symlink("/dev/full", folder.path().join("audit").join(audit::CURRENT)).unwrap();
    assert_eq!(gate.admit(&asker("").0, None, List {}).await.err().unwrap().code, Code::Unavailable);
}

#[tokio::test]
async fn an_approval_serves_its_own_act_once_even_across_a_restart() {
    let (folder, (asker, _)) = (tempfile::tempdir().unwrap(), asker(ASKS));
    assert_eq!(exec(&gate(folder.path()), &asker, "", "a").await, Some(Code::ApprovalPending));
    answer(&gate(folder.path()), &asker, Answer::Approve(None));
    assert_eq!(exec(&gate(folder.path()), &asker, "", "b").await, Some(Code::ApprovalPending));
    assert_eq!(exec(&gate(folder.path()), &asker, "sb_1", "a").await, Some(Code::ApprovalPending));
    assert_eq!(exec(&gate(folder.path()), &asker, "", "a").await, None);
    assert_eq!(exec(&gate(folder.path()), &asker, "", "a").await, Some(Code::ApprovalPending));
}

#[tokio::test(start_paused = true)]
async fn of_two_that_wait_for_one_approval_only_one_passes() {
    let (folder, asker) = (tempfile::tempdir().unwrap(), asker(ASKS).0.with(Patience::Usual));
    let gate = gate(folder.path());
    let approve = async {
        assert_eq!(gate.queue.open_requests().len(), 1);
        answer(&gate, &asker, Answer::Approve(None));
    };
    let (first, second, ()) =
        tokio::join!(exec(&gate, &asker, "sb_1", "a"), exec(&gate, &asker, "sb_1", "a"), approve);
    assert_eq!((first.and(second), first.or(second)), (None, Some(Code::ApprovalPending)));
}

#[tokio::test(start_paused = true)]
async fn a_deny_that_comes_during_the_wait_beats_the_approval() {
    let (folder, (asker, config)) = (tempfile::tempdir().unwrap(), asker(ASKS));
    let (gate, asker) = (gate(folder.path()), asker.with(Patience::Usual));
    let approve = async {
        *lock(&config.1) = "[[rules]]\naction = 'deny'";
        answer(&gate, &asker, Answer::Approve(Some(Extent::Sandbox)));
    };
    assert_eq!(tokio::join!(exec(&gate, &asker, "sb_1", "a"), approve).0, Some(Code::Denied));
}

#[tokio::test(start_paused = true)]
async fn an_open_dialog_keeps_a_caller_waiting_past_its_patience() {
    let (folder, asker) = (tempfile::tempdir().unwrap(), asker(ASKS).0.with(Patience::Usual));
    let gate = gate(folder.path());
    let dialog = async {
        let id = gate.queue.open_requests().remove(0).id;
        let slow = async {
            tokio::time::sleep(Duration::from_secs(300)).await;
            answer(&gate, &asker, Answer::Approve(None));
        };
        tokio::join!(gate.queue.attend(&id, true), slow);
    };
    assert_eq!(tokio::join!(exec(&gate, &asker, "sb_1", "a"), dialog).0, None);
}
