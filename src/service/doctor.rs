//! What works on this machine, found out by doing it.

use std::sync::Arc;

use tokio::sync::mpsc;

use super::{Circumstances, Context, Service, Session, commands, plan, settings};
use crate::api::{
    self, Check, CheckStatus, Create, Created, Destroy, Error, Exec, Progress, Reference, Result,
};
use crate::image::Source;
use crate::notify;

impl Service {
    pub async fn doctor(
        self: &Arc<Self>,
        session: &Arc<Session>,
        circumstances: Circumstances,
        progress: mpsc::Sender<Progress>,
    ) -> Vec<Check> {
        let config = &session.caller.config;
        let mut checks = vec![Check::new("state", CheckStatus::Ok, self.state.0.display())];
        let context = match session.context(circumstances, progress) {
            Ok(context) => context,
            Err(error) => {
                checks.push(Check::new("config", CheckStatus::Failed, error.message));
                return checks;
            }
        };
        let absent = if config.exists() { "" } else { " (absent, so the defaults hold)" };
        checks.push(Check::new("config", CheckStatus::Ok, format!("{}{absent}", config.display())));
        checks.extend(
            settings::distrust_warning(&context)
                .map(|warning| Check::new("project", CheckStatus::Warning, warning)),
        );
        let keyless = context.policy.webhooks.iter().filter_map(|hook| notify::key(&context, hook).err());
        checks.extend(keyless.map(|cause| Check::new("webhook", CheckStatus::Failed, cause)));
        checks.extend(self.runtimes.probe(&context).await);
        if let Some(name) = self.unfetched_default(&context).await {
            let detail = format!(
                "not tried, since the image of `{name}` is not here yet. Run `fumehood template pull {name}`"
            );
            checks.push(Check::new("sandbox", CheckStatus::Warning, detail));
            return checks;
        }
        match self.trial(&context, Create::default()).await {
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
                        .map(|warning| Check::new("sandbox", CheckStatus::Warning, warning)),
                );
                if created.limits.warnings("").is_empty() {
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

    /// The default template, if all that a trial lacks is a download that nobody asked for.
    async fn unfetched_default(&self, context: &Context) -> Option<String> {
        let wish = plan::wish(context, &Create::default());
        let recipe = self.default_recipe(context, wish).ok()?;
        let is_unfetched = matches!(recipe.source, Source::Registry { .. })
            && self.catalogue(context).ok()?.describe(&recipe).digest.is_none();
        (is_unfetched && self.runtimes.choose(context, wish, false).await.is_ok()).then_some(recipe.name)
    }

    /// A real sandbox and a real command, through the gate as any other.
    pub(super) async fn trial(self: &Arc<Self>, context: &Context, request: Create) -> Result<Created> {
        let created = self.create(context, request, true).await?;
        let id = Reference::from(created.sandbox_id.clone());
        let command: Exec = api::parse(serde_json::json!({"sandbox_id": id, "command": "exit 0"}))?;
        let result = self.in_sandbox(context, &id, command, commands::exec).await;
        self.destroy(context, Destroy { sandbox_id: Some(id), ..Destroy::default() }).await?;
        let result = result?;
        match result.exit_code {
            Some(0) => Ok(created),
            _ => Err(Error::unavailable(format!("the sandbox's shell does not work: {}", result.stderr))),
        }
    }
}
