//! Telling others of what the audit log has just recorded: the user's desktop, and their webhooks.
//!
//! Nothing waits for either, and neither can answer a request.

pub mod browser;
mod desktop;
mod webhook;

use std::path::PathBuf;
use std::sync::{Arc, OnceLock, Weak};

use tokio::sync::Semaphore;

pub use self::webhook::key;
use crate::api::Caller;
use crate::api::audit::Event;
use crate::gate::{Asker, Ledger, Listener, Written};
use crate::util::BackgroundTasks;

/// Posts that are under way at once. Any more are recorded as undelivered.
const MAX_POSTS: usize = 128;

pub struct Announcer {
    state: PathBuf,
    chores: BackgroundTasks,
    room: Semaphore,
    ledger: OnceLock<Weak<Ledger>>,
}

impl Announcer {
    pub fn new(state: PathBuf, chores: BackgroundTasks) -> Arc<Self> {
        Arc::new(Self { state, chores, room: Semaphore::new(MAX_POSTS), ledger: OnceLock::new() })
    }

    pub fn listener(self: &Arc<Self>) -> Listener {
        let announcer = self.clone();
        Box::new(move |asker, written| announcer.announce(asker, written))
    }

    /// Where a post that fails is recorded.
    pub fn report_to(&self, ledger: &Arc<Ledger>) {
        self.ledger.get_or_init(|| Arc::downgrade(ledger));
    }

    /// The command that opens the console on this daemon, under that caller's config.
    fn console(&self, caller: &Caller) -> Option<std::process::Command> {
        let mut command = crate::util::program::this_program().ok()?;
        command.arg("console").env("FUMEHOOD_HOME", &self.state).env("FUMEHOOD_MANAGED", &caller.managed);
        command.envs(caller.config_required.then_some(("FUMEHOOD_CONFIG", &caller.config)));
        Some(command)
    }

    fn announce(self: &Arc<Self>, asker: &Asker, Written { record, line }: &Written) {
        if let (Event::ApprovalRequested { id, effects, .. }, true) =
            (&record.event, asker.policy.approvals.notifies)
        {
            let message = desktop::message(asker, id, effects);
            self.chores.spawn(desktop::notify(asker.clone(), message, self.console(asker.caller())));
        }
        for hook in asker.policy.webhooks.iter().filter(|hook| hook.wants(&record.event)) {
            let (this, asker, hook, line) = (self.clone(), asker.clone(), hook.clone(), line.clone());
            let (seq, sandbox) = (record.seq, record.sandbox_id.clone());
            self.chores.spawn(async move {
                let posted = match this.room.try_acquire() {
                    Ok(_turn) => webhook::post(&asker, &hook, line.trim_ascii_end()).await,
                    Err(_) => Err(format!("{MAX_POSTS} posts were under way")),
                };
                if let (Err(cause), Some(ledger)) = (posted, this.ledger.get().and_then(Weak::upgrade)) {
                    ledger.note(
                        &asker,
                        sandbox.as_ref(),
                        Event::Undelivered { record: seq, host: hook.url.at.to_string(), cause },
                    );
                }
            });
        }
    }
}
