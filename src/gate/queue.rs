//! The one queue of requests for approval. Every view of it, and every answer, comes here.
//!
//! A change is in the audit log and on disk before it takes effect. An approval is bound to the effects
//! that the user saw, in one project and sandbox, and can be used once unless they said otherwise.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, SystemTime};

use tokio::sync::watch;
use tokio::time::Instant;

use super::audit::Sanitizer;
use super::ledger::Ledger;
use super::request::{Entry, Request, State};
use super::{Asker, Patience};
use crate::api::audit::Event;
use crate::api::{
    self, Allowance, Answer, Approval, ApprovalId, Digest, Effect, Error, Extent, Grant, Result, SandboxId,
};
use crate::store::Store;
use crate::util::{self, lock};

/// Unanswered or just denied: for one sandbox or one project's `create`s, and in all.
const MAX_OPEN_EACH: usize = 8;
const MAX_OPEN: usize = 64;
/// For one user of a shared server. Theirs do not count in all, so that nobody can crowd the others out.
const MAX_OPEN_REMOTE: usize = 16;

/// What an act needs from the user.
pub struct Petition {
    pub sandbox: Option<SandboxId>,
    pub tool: &'static str,
    pub effects: Vec<Effect>,
    pub rule: Option<String>,
    pub reason: Option<String>,
    pub choices: Vec<Extent>,
    /// Equal for two acts only if one approval of "exactly this" should do for either.
    pub fingerprint: Digest,
    /// The fingerprint that the same act has once its remembered effects are in the config.
    pub fingerprint_of_rest: Option<Digest>,
    /// It is the whole of what was approved, or its last part.
    pub is_last: bool,
}

pub struct Queue {
    entries: Mutex<Vec<Entry>>,
    changed: watch::Sender<()>,
    ledger: Arc<Ledger>,
    store: Arc<Store>,
}

struct Joined<'a> {
    id: ApprovalId,
    dismissals: u32,
    is_first: bool,
    _waiting: Token<'a>,
}

/// A place among an entry's waiters or holders.
struct Token<'a>(Option<Arc<()>>, &'a Queue);

impl Drop for Token<'_> {
    fn drop(&mut self) {
        self.0 = None;
        self.1.changed.send_replace(());
    }
}

impl Queue {
    pub fn open(ledger: Arc<Ledger>, store: Arc<Store>) -> Result<Arc<Self>> {
        let mut entries = Vec::new();
        for stored in store.approvals()? {
            let mut request: Request = serde_json::from_str(&stored).map_err(Error::internal)?;
            // No sandbox outlives its daemon.
            if request.approval.sandbox_id.is_some() {
                request.until = SystemTime::UNIX_EPOCH;
                request.state = if request.state == State::Pending { State::Pending } else { State::Spent };
            }
            entries.push(Entry::new(request));
        }
        Ok(Arc::new(Self { entries: Mutex::new(entries), changed: watch::Sender::new(()), ledger, store }))
    }

    /// The entries, without those whose time is up.
    fn entries(&self) -> MutexGuard<'_, Vec<Entry>> {
        let (mut entries, now) = (lock(&self.entries), SystemTime::now());
        for entry in entries.iter_mut().filter(|entry| entry.request.state != State::Lapsed) {
            // Once its waiters have passed, the config stands for an `always`.
            let is_replaced = entry.request.state == State::Granted(Extent::Always) && !entry.is_awaited();
            if is_replaced || entry.request.until <= now && !entry.is_for_life() {
                self.lapse(entry);
            }
        }
        entries.retain(|entry| entry.request.state != State::Lapsed || entry.is_awaited());
        entries
    }

    fn lapse(&self, entry: &mut Entry) {
        let id = entry.request.approval.id.clone();
        let recorded = match entry.request.state {
            State::Pending => self.record(entry, None, Event::ApprovalExpired { id: id.clone() }),
            _ => Ok(()),
        };
        if let Err(error) = recorded.and(self.store.forget_approval(&id).map_err(Error::from)) {
            tracing::error!(%error, %id, "a request's end was not recorded");
        }
        entry.request.state = State::Lapsed;
        self.changed.send_replace(());
    }

    fn record(&self, entry: &Entry, otherwise: Option<&Asker>, event: Event) -> Result<()> {
        let Approval { project, sandbox_id, .. } = &entry.request.approval;
        self.ledger.write(entry.asker.as_ref().or(otherwise), project, sandbox_id.as_ref(), event)?;
        self.ledger.sync()
    }

    fn change(&self, entry: &mut Entry, state: State, until: SystemTime) -> Result<()> {
        let request = Request { state, until, ..entry.request.clone() };
        let mut stored = request.clone();
        Sanitizer { redactor: &self.ledger.redactor, project: &request.approval.project }
            .approval(&mut stored.approval);
        self.store
            .keep_approval(&request.approval.id, &serde_json::to_string(&stored).map_err(Error::internal)?)?;
        entry.request = request;
        self.changed.send_replace(());
        Ok(())
    }

    /// Resolves whenever anything here may have changed.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    /// All that can still be answered, oldest first.
    pub fn open_requests(&self) -> Vec<Approval> {
        self.entries()
            .iter()
            .filter(|entry| entry.is_open())
            .map(|entry| entry.request.approval.clone())
            .collect()
    }

    /// Those that something waits for at this moment, and that pass the test.
    pub fn awaited(&self, test: impl Fn(&Asker, &Approval) -> bool) -> Vec<Approval> {
        let is_meant = |entry: &&Entry| {
            let Entry { request: Request { state, approval, .. }, asker, .. } = entry;
            *state == State::Pending
                && entry.is_awaited()
                && asker.as_ref().is_some_and(|asker| test(asker, approval))
        };
        self.entries().iter().filter(is_meant).map(|entry| entry.request.approval.clone()).collect()
    }

    /// What stands for the rest of a sandbox's life, each with its approval.
    pub(super) fn grants(&self, sandbox: &SandboxId) -> Vec<(Grant, ApprovalId)> {
        let of_entry = |entry: &Entry| {
            let Approval { effects, id, .. } = &entry.request.approval;
            Vec::from_iter(effects.iter().flat_map(Effect::grants).map(|grant| (grant, id.clone())))
        };
        self.entries()
            .iter()
            .filter(|entry| entry.is_for_life() && entry.is_in(sandbox))
            .flat_map(of_entry)
            .collect()
    }

    pub fn granted_hosts(&self, sandbox: &SandboxId) -> impl Iterator<Item = Allowance> + use<> {
        self.grants(sandbox)
            .into_iter()
            .filter_map(|(grant, _)| if let Grant::Host(host) = grant { Some(host) } else { None })
    }

    /// Uses up an approval of exactly this. `None` if the user has yet to be asked, or to answer.
    pub(super) fn redeem(&self, petition: &Petition) -> Result<Option<ApprovalId>> {
        let mut entries = self.entries();
        let is_answered = |entry: &&mut Entry| {
            let Request { fingerprint, fingerprint_of_rest, state, .. } = &entry.request;
            let is_same = *fingerprint == petition.fingerprint;
            match state {
                State::Granted(_) => is_same || fingerprint_of_rest.as_ref() == Some(&petition.fingerprint),
                State::Denied | State::Declined => is_same,
                _ => false,
            }
        };
        let Some(entry) = entries.iter_mut().find(is_answered) else { return Ok(None) };
        match entry.request.state {
            State::Granted(Extent::Once) if petition.is_last => {
                self.change(entry, State::Spent, entry.request.until)?
            }
            State::Granted(_) => {}
            _ => return Err(entry.tell_refusal()),
        }
        Ok(Some(entry.request.approval.id.clone()))
    }

    /// For an act that was approved and then came to nothing. The approval lapses when it would have.
    pub(super) fn refund(&self, id: &ApprovalId) -> Result<()> {
        let mut entries = self.entries();
        let spent = entries
            .iter_mut()
            .find(|entry| entry.request.approval.id == *id && entry.request.state == State::Spent);
        spent.map_or(Ok(()), |entry| self.change(entry, State::Granted(Extent::Once), entry.request.until))
    }

    /// Asks, unless the same is being asked already, and waits. `Ok` means that it is worth trying again.
    pub(super) async fn ask(
        self: &Arc<Self>,
        asker: &Asker,
        petition: Petition,
        since: Instant,
    ) -> Result<()> {
        let mut changes = self.changes();
        let Some(Joined { id, dismissals, is_first, _waiting }) = self.join(asker, petition)? else {
            return Ok(());
        };
        let deadline = match asker.patience {
            Patience::Endless => None,
            Patience::OnRetry if is_first => Some(since),
            _ => Some(since + Duration::from_secs(asker.policy.approvals.wait_seconds)),
        };
        loop {
            let deadline = {
                let mut entries = self.entries();
                let entry = entries.iter_mut().find(|entry| entry.request.approval.id == id);
                let entry =
                    entry.ok_or_else(|| Error::internal("a request left the queue while it was awaited"))?;
                let deadline = deadline.filter(|_| Arc::strong_count(&entry.holders) == 1);
                match entry.request.state {
                    State::Granted(_) | State::Spent => return Ok(()),
                    State::Pending
                        if deadline
                            .is_some_and(|due| due <= Instant::now() || entry.dismissals > dismissals) =>
                    {
                        return Err(entry.request.approval.pending());
                    }
                    State::Pending => deadline,
                    _ => return Err(entry.tell_refusal()),
                }
            };
            let patience = deadline.map_or(Duration::MAX, |due| due - Instant::now());
            let _ = tokio::time::timeout(patience, changes.changed()).await;
        }
    }

    /// `None` if an answer has come meanwhile.
    fn join(self: &Arc<Self>, asker: &Asker, petition: Petition) -> Result<Option<Joined<'_>>> {
        let mut entries = self.entries();
        let is_same = |entry: &Entry| {
            entry.request.fingerprint == petition.fingerprint
                && !matches!(entry.request.state, State::Spent | State::Lapsed)
        };
        let known = entries.iter().position(is_same);
        let index = match known {
            Some(index) if entries[index].request.state != State::Pending => return Ok(None),
            Some(index) => index,
            None => {
                check_room(&entries, asker, &petition)?;
                let entry = self.raise(asker, petition)?;
                entries.push(entry);
                entries.len() - 1
            }
        };
        let entry = &mut entries[index];
        entry.asker = Some(asker.clone());
        self.changed.send_replace(());
        Ok(Some(Joined {
            id: entry.request.approval.id.clone(),
            dismissals: entry.dismissals,
            is_first: known.is_none(),
            _waiting: Token(Some(entry.waiters.clone()), self),
        }))
    }

    fn raise(self: &Arc<Self>, asker: &Asker, petition: Petition) -> Result<Entry> {
        let Petition {
            sandbox, tool, effects, rule, reason, choices, fingerprint, fingerprint_of_rest, ..
        } = petition;
        let (id, now) = (ApprovalId::random()?, SystemTime::now());
        let lifetime = Duration::from_secs(asker.policy.approvals.expire_seconds);
        let event =
            Event::ApprovalRequested { id: id.clone(), effects: effects.clone(), reason: reason.clone() };
        let approval = Approval {
            command: format!("{} approve {id}", asker.caller().invocation),
            project: asker.project_name(),
            sandbox_id: sandbox,
            tool: tool.into(),
            requested_at: humantime::format_rfc3339_seconds(now).to_string(),
            expires_at: humantime::format_rfc3339_seconds(now + lifetime).to_string(),
            id,
            effects,
            rule,
            reason,
            choices,
        };
        let (config, until) = (asker.caller().config.clone(), now + lifetime);
        let mut entry = Entry::new(Request {
            approval,
            fingerprint,
            fingerprint_of_rest,
            config,
            state: State::Pending,
            until,
            lifetime,
        });
        self.record(&entry, Some(asker), event)?;
        self.change(&mut entry, State::Pending, until)?;
        let (queue, id) = (Arc::downgrade(self), entry.request.approval.id.clone());
        // The wall clock may have been set back by then.
        util::spawn(async move {
            tokio::time::sleep(lifetime).await;
            let Some(queue) = queue.upgrade() else { return };
            let is_it =
                |entry: &&mut Entry| entry.request.approval.id == id && entry.request.state == State::Pending;
            queue.entries().iter_mut().filter(is_it).for_each(|entry| queue.lapse(entry));
        });
        Ok(entry)
    }

    /// `draft` prepares a config file with the grants in it, and returns what puts that in place.
    /// Returns the request, and how far it was approved.
    pub fn answer<Commit: FnOnce() -> Result<()>>(
        &self,
        answerer: &Asker,
        id: &ApprovalId,
        (answer, via): (Answer, String),
        draft: impl FnOnce(&std::path::Path, &[Grant]) -> Result<Commit>,
    ) -> Result<api::Answered> {
        let mut entries = self.entries();
        let entry = entries.iter_mut().find(|entry| entry.request.approval.id == *id && entry.is_open());
        let entry = entry.ok_or_else(|| unknown(id))?;
        let (approval, id, by) = (entry.request.approval.clone(), id.clone(), answerer.person());
        let (mut answered, afresh) = (
            api::Answered { approval, approved: None, config: None },
            SystemTime::now() + entry.request.lifetime,
        );
        match answer {
            Answer::Dismiss => {
                entry.dismissals += 1;
                self.changed.send_replace(());
            }
            Answer::Deny | Answer::Decline => {
                self.record(entry, Some(answerer), Event::ApprovalDenied { id, by, via })?;
                self.change(
                    entry,
                    if answer == Answer::Deny { State::Denied } else { State::Declined },
                    entry.request.until,
                )?;
            }
            Answer::Approve(wanted) => {
                let extent = offered(&answered.approval, wanted)?;
                let grants = answered.approval.remembered(extent);
                let commit = match (!grants.is_empty()).then(|| draft(&entry.request.config, &grants)) {
                    // Where the config cannot be written, the act can still be approved one time.
                    Some(Err(_)) if extent != Extent::Always => None,
                    commit => commit.transpose()?,
                };
                self.record(entry, Some(answerer), Event::ApprovalGranted { id, extent, by, via })?;
                if let Some(commit) = commit {
                    commit()?;
                    answered.config = Some(entry.request.config.display().to_string());
                }
                // The config's hosts do not reach a sandbox that has its own `allow_hosts`.
                let narrowest = answered.approval.choices[0];
                self.change(
                    entry,
                    State::Granted(if narrowest == Extent::Sandbox { narrowest } else { extent }),
                    afresh,
                )?;
                answered.approved = Some(extent);
            }
        }
        Ok(answered)
    }

    /// Lasts while the request is unanswered. If `holds`, its waiters wait as long.
    pub async fn attend(&self, id: &ApprovalId, holds: bool) {
        let mut changes = self.changes();
        let holders = || {
            let entries = self.entries();
            let is_meant =
                |entry: &&Entry| entry.request.approval.id == *id && entry.request.state == State::Pending;
            entries.iter().find(is_meant).map(|entry| Arc::downgrade(&entry.holders))
        };
        let _holding = Token(holders().and_then(|holders| holders.upgrade()).filter(|_| holds), self);
        while holders().is_some() && changes.changed().await.is_ok() {}
    }

    /// A sandbox's requests and grants end with it.
    pub fn close(&self, sandbox: &SandboxId) {
        let mut entries = self.entries();
        let is_due = |entry: &&mut Entry| entry.is_in(sandbox) && entry.request.state != State::Lapsed;
        entries.iter_mut().filter(is_due).for_each(|entry| self.lapse(entry));
    }
}

pub fn unknown(id: &ApprovalId) -> Error {
    Error::not_found(format!(
        "no request {id} is waiting: it was answered, it expired, or its sandbox ended. See `fumehood approvals`"
    ))
}

/// A host cannot be had once, and what makes a sandbox has none yet, so those two stand for each other.
fn offered(approval: &Approval, wanted: Option<Extent>) -> Result<Extent> {
    match wanted {
        Some(Extent::Always) if !approval.choices.contains(&Extent::Always) => Err(Error::denied(
            "this cannot be approved for always, by its nature or under the managed config. Approve it once",
        )),
        _ => Ok(approval.nearest_choice(wanted)),
    }
}

fn check_room(entries: &[Entry], asker: &Asker, petition: &Petition) -> Result<()> {
    let (project, is_remote) = (asker.project_name(), asker.project.is_remote());
    let open = entries.iter().filter(|entry| entry.is_open() || entry.request.state == State::Denied);
    let open = open.map(|entry| &entry.request.approval);
    let own = open.clone().filter(|approval| approval.project == project);
    let (in_all, most) = match is_remote {
        true => (own.clone().count(), MAX_OPEN_REMOTE),
        false => (open.filter(|approval| approval.project.starts_with('/')).count(), MAX_OPEN),
    };
    if in_all < most && own.filter(|approval| approval.sandbox_id == petition.sandbox).count() < MAX_OPEN_EACH
    {
        return Ok(());
    }
    Err(Error::limit(format!(
        "too many requests are waiting or were just denied ({MAX_OPEN_EACH} for a sandbox, {most} in all), so the user was not asked. They can see them with `{} approvals`",
        asker.caller().invocation
    )))
}
