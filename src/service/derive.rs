//! A template's own `setup`: commands that run once, in a sandbox, and whose files become a layer of its image.

use std::sync::Arc;

use tokio::time::Instant;

use super::boot::Blueprint;
use super::content::Content;
use super::setup::Stage;
use super::{Context, Service, snapshots};
use crate::api::{Code, Env, Error, Result};
use crate::image::{Fitted, Image, Library, Meter, Recipe, Template, derive};
use crate::policy::network::Phase;
use crate::runtime::Runtime;
use crate::store::Basis;
use crate::util::blocking;

impl Service {
    /// Nothing of a caller's reaches that sandbox, so it may reach the template's `setup_allow` unasked. `base` must
    /// be installed.
    pub(super) async fn derive(
        self: &Arc<Self>,
        context: &Context,
        recipe: &Recipe,
        base: Arc<Image>,
        runtime: &Arc<dyn Runtime>,
        deadline: Option<Instant>,
    ) -> Result<Arc<Image>> {
        let (policy, key) =
            (&context.policy, format!("{} {}", base.library.folder().display(), recipe.pin()));
        let granted = policy.beyond_config(&recipe.setup_allow);
        policy.check_new_hosts(&granted)?;
        let home = Env::try_from(std::collections::BTreeMap::from([("HOME".into(), derive::HOME.into())]));
        let env = home.and_then(|home| recipe.env.with(&home)).map_err(Error::invalid)?;
        let as_root = Recipe { user: Some("0".into()), env, ..recipe.base() };
        let blueprint = Blueprint {
            runtime: runtime.clone(),
            basis: Some(Basis {
                image: base.id.clone(),
                user: as_root.user.clone(),
                env: as_root.env.clone(),
            }),
            template: Template::Image(Fitted::new(base.clone(), &as_root)),
            template_name: recipe.name.clone(),
            is_users_choice: true,
            limits: policy.limits,
            allow_hosts: Some(recipe.setup_allow.clone()),
            granted,
            workdir: None,
        };
        let remedy = (Code::Unavailable, format!("It belongs to the template `{}`", recipe.name));
        let stage = Stage {
            commands: recipe.setup.clone(),
            phase: Phase::Agent,
            env: Env::default(),
            volumes: Default::default(),
            remedy,
        };
        let (service, detached, recipe, lines) =
            (self.clone(), context.detached(), recipe.clone(), context.progress.downgrade());
        let work = |meter: Meter| {
            Ok(async move {
                let doomed = service
                    .run_stage(&detached, &blueprint, &stage, &Content::default(), &meter, lines)
                    .await?;
                meter.begin("saving the template", 0);
                let (id, store) = (
                    snapshots::save(&service.store, &doomed.sandbox, None).await?.snapshot_id,
                    service.store.clone(),
                );
                blocking(move || {
                    let image = derive::derive(&base, &recipe.pin(), &meter, |send| store.restore(&id, send));
                    store.remove(&id)?;
                    image.and_then(|image| unpin(&base.library, &recipe, Some(&recipe.pin())).map(|()| image))
                })
                .await
            })
        };
        self.images.join(key, &context.progress, deadline, work).await
    }
}

/// Lets go of the images that a template's earlier set-ups have made.
pub fn unpin(library: &Library, recipe: &Recipe, but: Option<&str>) -> Result<()> {
    let earlier = library
        .pins()
        .into_iter()
        .filter(|pin| pin.name.starts_with(&recipe.derived_pins()) && Some(&*pin.name) != but);
    earlier.into_iter().try_for_each(|pin| library.unpin(&pin.name))
}
