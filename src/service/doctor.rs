//! What works on this machine, found out by doing it.

use std::sync::Arc;

use super::{Context, Service, Session, commands, sandbox};
use crate::api::{
    self, Check, CheckStatus, Create, Created, Destroy, Error, Exec, Project, Reference, Result,
};

impl Service {
    pub async fn doctor(&self, session: &Arc<Session>, project: Project) -> Vec<Check> {
        let config = &session.caller.config;
        let mut checks = vec![Check::new("state", CheckStatus::Ok, self.state.0.display())];
        let context = match session.context(project) {
            Ok(context) => context,
            Err(error) => {
                checks.push(Check::new("config", CheckStatus::Failed, error.message));
                return checks;
            }
        };
        let absent = if config.exists() { "" } else { " (absent, so the defaults hold)" };
        checks.push(Check::new("config", CheckStatus::Ok, format!("{}{absent}", config.display())));
        for runtime in self.runtimes.all() {
            checks.extend(runtime.probe().await);
        }
        match self.trial(&context).await {
            Ok(created) => {
                let detail = format!(
                    "ran a command on the {} runtime, with {} isolation",
                    created.runtime, created.isolation
                );
                checks.push(Check::new("sandbox", CheckStatus::Ok, detail));
                checks.extend(
                    created
                        .warnings
                        .iter()
                        .map(|warning| Check::new("limits", CheckStatus::Warning, warning)),
                );
                if created.warnings.is_empty() {
                    checks.push(Check::new(
                        "limits",
                        CheckStatus::Ok,
                        "CPU, memory, processes and disk are all enforced",
                    ));
                }
            }
            Err(error) => checks.push(Check::new("sandbox", CheckStatus::Failed, error.message)),
        }
        checks
    }

    /// A real sandbox and a real command, through the gate as any other.
    async fn trial(&self, context: &Context) -> Result<Created> {
        let created = self.create(context, Create::default()).await?;
        let id = Reference::from(created.sandbox_id.clone());
        let command: Exec = api::parse(serde_json::json!({"sandbox_id": id, "command": "exit 0"}))?;
        let result = commands::exec(self.admit_to(context, &id, command)?).await?;
        sandbox::destroy(self.admit_to(
            context,
            &id,
            Destroy { sandbox_id: Some(id.clone()), snapshot_id: None },
        )?)
        .await;
        match result.exit_code {
            Some(0) => Ok(created),
            _ => Err(Error::unavailable(format!("the sandbox's shell does not work: {}", result.stderr))),
        }
    }
}
