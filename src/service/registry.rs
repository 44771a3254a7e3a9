//! Which sandboxes exist, who may see them, and when each one ends.

use std::collections::VecDeque;
use std::path::Path;
use std::sync::{Arc, Mutex};

use super::Context;
use super::sandbox::Sandbox;
use super::session::SessionId;
use crate::api::{Error, Name, Reference, Result, RuntimeChoice, SandboxId, SandboxInfo};
use crate::policy::Quota;
use crate::util::{self, lock};

/// On this machine, and in clusters.
const MAX_SANDBOXES: [usize; 2] = [256, 4096];
/// Ended sandboxes that are remembered, so that a late call can be told what became of its sandbox.
const REMEMBERED: usize = 256;

#[derive(Default)]
pub struct Registry {
    /// Oldest first. One stays here, unseen, while it is being cleaned up.
    sandboxes: Mutex<Vec<Arc<Sandbox>>>,
    ended: Mutex<VecDeque<(SandboxInfo, String)>>,
    slots: Arc<Mutex<Vec<Place>>>,
}

#[derive(Clone, PartialEq)]
struct Place {
    project: String,
    is_pod: bool,
}

/// Room for one sandbox, held from before it starts until nothing of it is left.
pub struct Slot {
    place: Place,
    among: Arc<Mutex<Vec<Place>>>,
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut slots = lock(&self.among);
        slots.iter().position(|place| *place == self.place).map(|own| slots.swap_remove(own));
    }
}

pub fn is_visible(info: &SandboxInfo, context: &Context) -> bool {
    context.confinement().is_none_or(|project| project == Path::new(&info.project))
}

impl Registry {
    /// The user's `stopped` sandboxes count against their quota. With `None` this one runs already, and is let in.
    pub fn reserve(
        &self,
        context: &Context,
        name: Option<&Name>,
        runtime: RuntimeChoice,
        stopped: Option<usize>,
    ) -> Result<Slot> {
        let project = context.project_name();
        check_name(&lock(&self.sandboxes), &project, name)?;
        let mut slots = lock(&self.slots);
        if let Some((quota, stopped)) = context.quota().zip(stopped) {
            let running = slots.iter().filter(|other| other.project == project).count();
            Quota::check("sandboxes", (running + stopped) as u64, quota.sandboxes)?;
        }
        let place = Place { project, is_pod: runtime == RuntimeChoice::Kubernetes };
        let most = MAX_SANDBOXES[usize::from(place.is_pod)];
        if slots.iter().filter(|other| other.is_pod == place.is_pod).count() >= most {
            return Err(Error::limit(format!(
                "{most} sandboxes are running, which is the most. Destroy one"
            )));
        }
        slots.push(place.clone());
        Ok(Slot { place, among: self.slots.clone() })
    }

    pub fn insert(self: &Arc<Self>, sandbox: Arc<Sandbox>, slot: Slot) -> Result<()> {
        let mut sandboxes = lock(&self.sandboxes);
        let is_free = check_name(&sandboxes, &sandbox.info.project, sandbox.info.name.as_ref());
        if is_free.is_err() {
            sandbox.end("its name was taken meanwhile");
        }
        sandboxes.push(sandbox.clone());
        util::spawn(self.clone().see_out(sandbox, slot));
        is_free
    }

    /// The one way out of the registry, whatever ends a sandbox.
    async fn see_out(self: Arc<Self>, sandbox: Arc<Sandbox>, slot: Slot) {
        let cause = sandbox.live().await;
        sandbox.journal.ended(&cause);
        {
            let mut ended = lock(&self.ended);
            ended.truncate(REMEMBERED - 1);
            let notes = sandbox.legacy.get().into_iter().flat_map(|legacy| &legacy.notes);
            ended.push_front((
                sandbox.info.clone(),
                notes.fold(cause, |told, note| format!("{told}; {note}")),
            ));
        }
        lock(&self.sandboxes).retain(|other| !Arc::ptr_eq(other, &sandbox));
        drop(slot);
        sandbox.gone.cancel();
    }

    /// But for those that are ending.
    pub fn all(&self) -> Vec<Arc<Sandbox>> {
        lock(&self.sandboxes).iter().filter(|sandbox| sandbox.cause_of_end().is_none()).cloned().collect()
    }

    pub fn visible(&self, context: &Context) -> Vec<Arc<Sandbox>> {
        self.all().into_iter().filter(|sandbox| is_visible(&sandbox.info, context)).collect()
    }

    /// Another project's sandbox gets the same answer as one that never was.
    pub fn find(&self, context: &Context, reference: &Reference) -> Result<Arc<Sandbox>> {
        let is_meant = |info: &SandboxInfo| info.answers_to(reference) && is_visible(info, context);
        let meant: Vec<_> =
            lock(&self.sandboxes).iter().filter(|sandbox| is_meant(&sandbox.info)).cloned().collect();
        let ending = meant.iter().find_map(|sandbox| sandbox.cause_of_end().map(str::to_owned));
        let live = meant.into_iter().filter(|sandbox| sandbox.cause_of_end().is_none()).collect();
        context.pick(reference, live, |sandbox| &sandbox.info.project)?.ok_or_else(|| {
            let ended =
                || lock(&self.ended).iter().find(|(info, _)| is_meant(info)).map(|(_, cause)| cause.clone());
            Error::not_found(match ending.or_else(ended) {
                Some(cause) => format!("the sandbox `{reference}` has ended: {cause}. Create a new one"),
                None => format!("there is no sandbox `{reference}`. List the ones that exist, or create one"),
            })
        })
    }

    /// Even one that is ending.
    pub fn get(&self, id: &SandboxId) -> Option<Arc<Sandbox>> {
        lock(&self.sandboxes).iter().find(|sandbox| sandbox.id() == id).cloned()
    }

    /// Ends one client's sandboxes, or else all, and waits until they are gone.
    pub async fn end_all(&self, owner: Option<SessionId>, cause: &str) {
        let doomed: Vec<_> = lock(&self.sandboxes)
            .iter()
            .filter(|sandbox| {
                sandbox.info.service_of.is_none() && (owner.is_none() || sandbox.origin.owner == owner)
            })
            .cloned()
            .collect();
        doomed.iter().for_each(|sandbox| sandbox.retire(cause));
        for sandbox in doomed {
            sandbox.gone.cancelled().await;
        }
    }

    pub fn is_empty(&self) -> bool {
        lock(&self.slots).is_empty()
    }
}

fn check_name(sandboxes: &[Arc<Sandbox>], project: &str, name: Option<&Name>) -> Result<()> {
    let Some(name) = name else { return Ok(()) };
    let has_it = |other: &Arc<Sandbox>| {
        other.info.project == project && other.info.answers_to(name) && other.cause_of_end().is_none()
    };
    if sandboxes.iter().any(has_it) {
        return Err(Error::conflict(format!(
            "a sandbox named `{name}` exists. Use it, destroy it, or choose another name"
        )));
    }
    Ok(())
}
