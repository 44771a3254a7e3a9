//! Bringing questions to whoever can put them to the user, and their answers back. And `request_access`.

use std::sync::Arc;

use super::sandbox::Lease;
use super::{Context, Service, Session, json, network, settings};
use crate::api::{
    Access, Allowance, Approval, ApprovalTask, Error, Operation, Progress, Project, Reference, RequestAccess,
    Result,
};
use crate::gate::{self, Admission, Asker};
use crate::policy::{EGRESS, Facts};

impl Service {
    /// Tells a caller of each request that its call waits for, and of those that the commands of the sandbox
    /// that it `follows` wait for.
    pub async fn with_questions<T>(
        &self,
        context: &Context,
        follows: Option<&Reference>,
        work: impl Future<Output = T>,
    ) -> T {
        let followed = follows
            .and_then(|reference| self.registry.find(context, reference).ok())
            .map(|sandbox| sandbox.id().clone());
        let is_meant = |asker: &Asker, approval: &Approval| {
            asker.errand == context.errand || approval.tool == EGRESS && approval.sandbox_id == followed
        };
        let relay = async {
            let (mut changes, mut told) = (self.gate.queue.changes(), Vec::new());
            changes.mark_changed();
            while changes.changed().await.is_ok() {
                for approval in self.gate.queue.awaited(is_meant) {
                    if !told.contains(&approval.id) {
                        told.push(approval.id.clone());
                        let _ = context.progress.send(Progress::Asking(Box::new(approval))).await;
                    }
                }
            }
        };
        crate::wire::beside(work, relay).await
    }

    /// An agent's client can answer only from an MCP dialog, and only for its own project.
    pub async fn approval_task(
        &self,
        session: &Arc<Session>,
        project: Project,
        task: ApprovalTask,
    ) -> Result<String> {
        let (answerer, queue) = (session.answerer(project)?, &self.gate.queue);
        let mut open = queue.open_requests();
        open.retain(|approval| {
            !session.caller.door.is_agents() || approval.project == answerer.project_name()
        });
        let door = session.caller.door;
        match task {
            ApprovalTask::List => json(open),
            ApprovalTask::Answer { .. }
                if door.is_agents() && (!door.is_mcp() || answerer.project.is_remote()) =>
            {
                Err(Error::denied("a token that runs agents approves nothing. Ask an approver"))
            }
            ApprovalTask::Answer { id, .. } | ApprovalTask::Attend { id, .. }
                if open.iter().all(|one| one.id != id) =>
            {
                Err(gate::unknown(&id))
            }
            ApprovalTask::Answer { id, answer, via } => {
                json(queue.answer(&answerer, &id, (answer, via), settings::draft_grants)?)
            }
            ApprovalTask::Attend { id, holds } => {
                queue.attend(&id, holds).await;
                json(())
            }
        }
    }

    pub(super) async fn request_access(
        self: &Arc<Self>,
        context: &Context,
        request: RequestAccess,
    ) -> Result<Access> {
        let reference = request.sandbox_id.clone();
        let sandbox = self.find(context, &reference).await.ok();
        let egress = sandbox.as_ref().and_then(|sandbox| sandbox.guest.egress());
        let registries = match (&request.host.0, egress) {
            // A call that a rule denies must not start the user's package managers.
            (Allowance::Preset(preset), Some(egress))
                if egress
                    .policy()
                    .and_then(|policy| policy.rules.check(RequestAccess::NAME, Facts::default()))
                    .is_ok() =>
            {
                Some(egress.registries_of(*preset).await)
            }
            _ => None,
        };
        let reach = egress.map(|egress| egress.reach()).unwrap_or_default();
        let open = |(sandbox, _): (Lease, _)| async move {
            network::update_presets(&sandbox).await.map(|()| Access { granted: true })
        };
        self.in_sandbox(context, &reference, Admission { request, reach, registries }, open).await
    }
}
