//! Where the package managers are asked about their registries: on the host, or in an untouched template.
//!
//! A sandbox that has run anything is never asked, since it could name any host.

use std::collections::BTreeSet;

use async_trait::async_trait;
use futures_util::FutureExt;

use super::Context;
use super::boot::Blueprint;
use super::guest::Guest;
use crate::api::Preset;
use crate::egress::presets::{Answers, Findings, OnHost, Pristine, RegistryFinder};
use crate::gate::Asker;
use crate::image::{Template, host};
use crate::policy::network::PresetHint;

pub struct Finder {
    answers: Answers,
    asker: Asker,
    /// It is kept only for an image, whose own package managers may have to be asked.
    blueprint: Option<Blueprint>,
}

impl Finder {
    pub fn new(answers: &Answers, context: &Context, blueprint: Option<&Blueprint>) -> Self {
        let blueprint = blueprint.filter(|blueprint| matches!(blueprint.template, Template::Image(_)));
        Self { answers: answers.clone(), asker: context.asker.clone(), blueprint: blueprint.cloned() }
    }

    /// Without a `pristine` guest, one is started if the image has to be asked.
    pub async fn find_with(&self, presets: BTreeSet<Preset>, pristine: Option<&Guest>) -> Findings {
        let Some(blueprint @ Blueprint { template: Template::Image(fitted), .. }) = &self.blueprint else {
            return self.find_in(presets, None).await;
        };
        let stand_in = &tokio::sync::OnceCell::new();
        let run = |script: &'static str| {
            let output = async move {
                let guest = match pristine {
                    Some(guest) => guest,
                    None => stand_in.get_or_try_init(|| blueprint.pristine_guest()).await.ok()?,
                };
                guest.run_aside(script, "/", Vec::new()).await.ok()?
            };
            output.map(|output| output.map(|bytes| String::from_utf8_lossy(&bytes).into_owned())).boxed()
        };
        let template = Pristine {
            image: &fitted.image.id,
            is_users_choice: blueprint.is_users_choice,
            cargo_home: fitted.env.get("CARGO_HOME").map(String::as_str),
            run: &run,
        };
        self.find_in(presets, Some(&template)).await
    }

    pub async fn find_in(&self, presets: BTreeSet<Preset>, template: Option<&Pristine<'_>>) -> Findings {
        if presets.is_empty() {
            return Findings::default();
        }
        self.answers.find(presets, &self.host(), template).await
    }

    fn host(&self) -> OnHost<'_> {
        let caller = self.asker.caller();
        let toolchains = host::usual_path(caller);
        // A project's own virtual environment would bring the project's own settings.
        let folders = caller.path_outside(&self.asker.project).into_iter().chain(toolchains);
        OnHost { caller, path: std::env::join_paths(folders).unwrap_or_default() }
    }
}

#[async_trait]
impl RegistryFinder for Finder {
    async fn find(&self, presets: BTreeSet<Preset>) -> Findings {
        self.find_with(presets, None).await
    }

    async fn hints(&self) -> Vec<PresetHint> {
        self.answers.hints(&self.host()).await
    }
}
