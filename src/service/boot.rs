//! Starting one sandbox: its machine, its files and its network, in that order.

use std::sync::Arc;

use super::content::{Content, Folder};
use super::guest::Guest;
use super::journal::Journal;
use super::recording::{Beginning, Recorder};
use super::sandbox::{Origin, Sandbox};
use super::session::SessionId;
use super::work::{Seating, Tie, Work};
use super::{Context, Service, network, snapshots, timestamp};
use crate::api::audit::Event;
use crate::api::{
    Allowance, Created, Env, Limits, Name, Result, SandboxId, SandboxInfo, SnapshotId, WORKDIR,
};
use crate::gate::Patience;
use crate::image::Template;
use crate::policy::network::{Phase, Reach};
use crate::runtime::{Runtime, Seat, Spec};
use crate::store::Basis;

/// What a sandbox shares with those that run its set-up.
pub struct Blueprint {
    pub runtime: Arc<dyn Runtime>,
    pub template: Template,
    pub template_name: String,
    /// The user named the template's image, and not just a pattern that a caller's choice fits.
    pub is_users_choice: bool,
    pub basis: Option<Basis>,
    pub limits: Limits,
    pub allow_hosts: Option<Vec<Allowance>>,
    /// Those of them that the user has just approved.
    pub granted: Vec<Allowance>,
}

/// What is one sandbox's own.
pub struct Particulars {
    pub id: SandboxId,
    pub name: Option<Name>,
    pub owner: Option<SessionId>,
    pub phase: Phase,
    pub env: Env,
    /// That of whatever it sends out.
    pub patience: Patience,
    pub is_recorded: bool,
    pub tie: Option<Tie>,
}

impl Blueprint {
    pub fn reach(&self, phase: Phase) -> Reach {
        // What the user's own set-up may reach is not for a caller to ask about.
        let granted = if phase == Phase::Agent { self.granted.clone() } else { Vec::new() };
        Reach { phase, only: self.allow_hosts.clone(), granted, registries: Vec::new() }
    }

    /// A guest that is as the template makes it, and no sandbox. It ends when it is dropped.
    pub async fn pristine_guest(&self) -> Result<Guest> {
        let Self { runtime, template, limits, .. } = self;
        let spec =
            Spec { id: &SandboxId::random()?, template, limits: *limits, seat: Seat::Empty, saved: None };
        Ok(Guest::new(runtime.start(&spec).await?.machine))
    }
}

impl Service {
    pub(super) async fn boot(
        &self,
        context: &Context,
        blueprint: &Blueprint,
        own: Particulars,
        content: &Content,
    ) -> Result<(Arc<Sandbox>, Created)> {
        let Blueprint { runtime, template, template_name, limits, basis, .. } = blueprint;
        let Particulars { id, name, owner, phase, env, patience, is_recorded, tie } = own;
        let (asker, project) = (context.with(patience), context.project_name());
        let slot = self.registry.reserve(&project, name.as_ref())?;

        let seating = Seating::prepare(&**runtime, content, tie.as_ref()).await?;
        let saved = content.resumed().map(|snapshot| self.machines.folder_of(snapshot));
        let processes = content.resumed().map(|snapshot| self.machines.processes_of(snapshot)).transpose()?;
        let spec = Spec { id: &id, template, limits: *limits, seat: seating.seat(), saved: saved.as_deref() };
        let started = runtime.start(&spec).await?;
        let guest = Guest::new(started.machine);
        let as_its_own = Context { asker: asker.clone(), ..context.clone() };
        let egress = self.egress_for(&as_its_own, blueprint, &id, phase, &guest, saved.is_none()).await?;
        let is_recorded = is_recorded && context.policy.replay_days > 0;
        let of_content = content.fill(&guest, basis.as_ref(), &self.store, seating.laid().is_some()).await?;
        let (reserved_ports, of_network) = network::hook_up(&guest, egress, started.reserves_ports).await?;

        let info = SandboxInfo {
            sandbox_id: id.clone(),
            name,
            project,
            template: template_name.clone(),
            runtime: runtime.name(),
            isolation: started.isolation,
            workspace: content
                .origin()
                .or_else(|| Some(tie.as_ref()?.view.source.folder.to_string_lossy().into())),
            created_at: timestamp(),
            expires_in_seconds: limits.ttl_seconds.get(),
        };
        let mut warnings = [started.warnings, of_content, of_network].concat();
        let recorder = is_recorded.then(|| self.begin_recording(&info, blueprint, &env, content)).transpose();
        let recorder = recorder.unwrap_or_else(|error| {
            warnings.push(format!("this sandbox cannot be replayed: {}", error.message));
            None
        });
        let journal = Journal { id: id.clone(), asker, gate: self.gate.clone(), recorder };
        let image = if let Template::Image(fitted) = template { Some(fitted.image.clone()) } else { None };
        journal.note(Event::Started {
            runtime: runtime.name(),
            isolation: started.isolation,
            template: template_name.clone(),
            image: image.as_ref().map(|image| image.id.clone()),
        });
        let origin = Origin { owner, env, basis: basis.clone(), _image: image };
        if let Some((Folder { mirror, tree }, audience)) =
            content.folder().cloned().zip(seating.laid().map(|laid| laid.audience)).filter(|_| tie.is_some())
        {
            tokio::task::spawn_blocking(move || mirror.prepare_spare(&tree, audience));
        }
        let work = tie.map(|tie| Work::new(self, context, tie, seating));
        let sandbox = Arc::new(Sandbox::new(info, origin, *limits, guest, journal, work));
        processes.into_iter().for_each(|processes| processes.hand_to(&sandbox));
        self.registry.insert(sandbox.clone(), slot)?;
        let created = Created {
            sandbox_id: id,
            runtime: runtime.name(),
            isolation: started.isolation,
            workdir: WORKDIR.into(),
            limits: started.limits,
            reserved_ports,
            warnings,
        };
        Ok((sandbox, created))
    }

    fn begin_recording(
        &self,
        info: &SandboxInfo,
        blueprint: &Blueprint,
        env: &Env,
        content: &Content,
    ) -> Result<Recorder> {
        let original = content.snapshot.as_ref().map(|record| record.info.snapshot_id.clone());
        let folder = content
            .folder()
            .map(|folder| snapshots::record_of(info, None).map(|record| (record, folder.tree.clone())))
            .transpose()?;
        let beginning = Beginning {
            project: info.project.clone(),
            name: info.name.clone(),
            template: info.template.clone(),
            basis: blueprint.basis.clone(),
            runtime: info.runtime,
            limits: blueprint.limits,
            allow_hosts: blueprint.allow_hosts.clone(),
            env: env.clone(),
            snapshot: original.as_ref().map(|_| SnapshotId::random()).transpose()?,
            folder: folder.as_ref().map(|(record, _)| record.info.snapshot_id.clone()),
            withheld: content.withheld.clone(),
        };
        self.recordings.begin(&info.sandbox_id, &beginning, original, folder)
    }
}
