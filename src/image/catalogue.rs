//! Resolves a template's name. It stands for the user's own file, an image that they built or imported, or one of the
//! files in `sandboxes/`, in that order.

use std::collections::BTreeSet;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::{Library, host};
use crate::api::{
    self, Allowance, Caller, CommandLine, Digest, Env, Error, ImageRef, Name, Result, Services, TemplateInfo,
    Whole,
};
use crate::policy::{self, Policy};

const BUILT_IN: [(&str, &str); 7] = [
    ("base", include_str!("../../sandboxes/base.toml")),
    ("python", include_str!("../../sandboxes/python.toml")),
    ("node", include_str!("../../sandboxes/node.toml")),
    ("rust", include_str!("../../sandboxes/rust.toml")),
    ("go", include_str!("../../sandboxes/go.toml")),
    ("fullstack", include_str!("../../sandboxes/fullstack.toml")),
    ("docker", include_str!("../../sandboxes/docker.toml")),
];
/// Begins the pin of an image that no registry has. No reference can begin so.
const OWN_PIN: &str = "template ";

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct File {
    /// The format's version. A file without one is version 1.
    #[serde(rename = "version")]
    _version: Option<Whole<1, 1>>,
    description: Option<String>,
    image: Option<ImageRef>,
    dockerfile: Option<PathBuf>,
    user: Option<String>,
    privileged: bool,
    env: Env,
    setup: Vec<CommandLine>,
    setup_allow: Vec<Allowance>,
    services: Services,
}

/// A template's definition: where its image comes from, and the settings that go over that image.
#[derive(Debug, Clone)]
pub struct Recipe {
    pub name: String,
    pub description: String,
    pub source: Source,
    /// The user that replaces the image's `USER`.
    pub user: Option<String>,
    /// Whether commands are the real root of a virtual machine. Only a template's file can set this.
    pub is_privileged: bool,
    pub env: Env,
    /// Commands that run once, as root and reaching only `setup_allow`. What they write becomes a layer over the
    /// source's image.
    pub setup: Vec<CommandLine>,
    pub setup_allow: Vec<Allowance>,
    pub services: Services,
    /// The services that this user of a shared server does not get, since they hold a secret.
    pub withheld_services: Vec<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Source {
    Host,
    /// An image in a registry. `is_template` is false if a caller gave the reference itself, which policy must then
    /// allow.
    Registry {
        image: ImageRef,
        is_template: bool,
    },
    /// An image that is built from this Dockerfile, or else was built or imported by hand.
    Own(Option<PathBuf>),
}

impl Recipe {
    fn plain(name: impl ToString, description: &str, source: Source) -> Self {
        Self {
            name: name.to_string(),
            description: description.into(),
            source,
            user: None,
            is_privileged: false,
            env: Env::default(),
            setup: Vec::new(),
            setup_allow: Vec::new(),
            services: Services::new(),
            withheld_services: Vec::new(),
        }
    }

    /// Returns the recipe of an image that a caller has named.
    pub fn of_image(image: ImageRef) -> Self {
        Self::plain(image.clone(), "An image", Source::Registry { image, is_template: false })
    }

    /// Returns this recipe without its `setup`.
    pub fn base(&self) -> Self {
        Self { setup: Vec::new(), ..self.clone() }
    }

    /// Returns the prefix of the pin of each image that a `setup` of this template has made.
    pub fn derived_pins(&self) -> String {
        format!("{OWN_PIN}{} with ", self.name)
    }

    /// Returns the recipe of an image that the user is about to build or import.
    pub fn own(name: &Name) -> Self {
        Self::plain(name, "Built or imported on this machine", Source::Own(None))
    }

    /// Returns the name that the recipe's image is pinned under.
    pub fn pin(&self) -> String {
        match &self.source {
            _ if !self.setup.is_empty() => {
                let env = self.env.iter().map(|(name, value)| format!("{name}={value}"));
                let inputs = Vec::from_iter(
                    self.setup.iter().map(ToString::to_string).chain([self.base().pin()]).chain(env),
                );
                format!("{}{:.16}", self.derived_pins(), Digest::of(inputs.join("\0").as_bytes()).hex())
            }
            Source::Registry { image, .. } => image.to_string(),
            Source::Host | Source::Own(_) => format!("{OWN_PIN}{}", self.name),
        }
    }
}

/// The templates that one caller can use.
pub struct Catalogue<'a> {
    folder: PathBuf,
    caller: &'a Caller,
    policy: &'a Policy,
    pub library: Library,
}

impl<'a> Catalogue<'a> {
    pub fn new(caller: &'a Caller, policy: &'a Policy, library: Library) -> Self {
        Self { folder: caller.settings_folder().join("fumehood/templates"), caller, policy, library }
    }

    /// Returns the folder of the user's own template files.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Finds a template by its name, or an image by its reference. A bare word that names no template is taken for an
    /// image only if policy allows that image: far more often it is a typo.
    pub fn find(&self, wanted: &str) -> Result<Recipe> {
        if wanted.contains(['/', ':', '@']) {
            return wanted
                .parse()
                .map(Recipe::of_image)
                .map_err(|cause| Error::invalid(format!("`template`: {cause}")));
        }
        let allowed =
            || wanted.parse().ok().filter(|image| self.policy.images.allows(image)).map(Recipe::of_image);
        let found = wanted.parse().ok().map(|name| self.named(&name)).transpose()?.flatten();
        found.or_else(allowed).ok_or_else(|| {
            let names = self.names();
            let nearest = api::nearest(wanted, names.iter().map(String::as_str)).unwrap_or_default();
            Error::not_found(format!(
                "there is no template `{}`; did you mean `{nearest}`? There are: {}. An image's name needs its tag",
                api::abridged(wanted, 80),
                names.join(", ")
            ))
        })
    }

    pub fn named(&self, name: &Name) -> Result<Option<Recipe>> {
        if &**name == host::NAME {
            return Ok(Some(Recipe::plain(name, host::description(), Source::Host)));
        }
        let path = self.folder.join(format!("{name}.toml"));
        match crate::store::read_settings(&path) {
            Ok(text) => return Ok(Some(self.without_others_secrets(self.parse(name, &path, &text)?))),
            Err(error) if error.kind() == io::ErrorKind::NotFound && !path.is_symlink() => {}
            Err(error) => {
                return Err(Error::invalid(format!(
                    "cannot read {}: {error}. The user must correct that",
                    path.display()
                )));
            }
        }
        let own = Recipe::own(name);
        if self.library.pin(&own.pin())?.is_some() {
            return Ok(Some(own));
        }
        let built_in = BUILT_IN.iter().find(|(known, _)| *known == &**name);
        built_in.map(|(_, text)| self.parse(name, &path, text.as_bytes())).transpose()
    }

    /// Removes the secrets that this user may not have. A template file on a shared server is the operator's, as the
    /// config is.
    fn without_others_secrets(&self, mut recipe: Recipe) -> Recipe {
        recipe.env = self.policy.team.shared_env(&recipe.env);
        recipe.withheld_services = self.policy.team.withhold_services(&mut recipe.services);
        recipe
    }

    fn parse(&self, name: &Name, path: &Path, text: &[u8]) -> Result<Recipe> {
        let file: File = policy::parse_toml(path, text)?;
        let source = match (file.image, file.dockerfile) {
            (Some(image), None) => Source::Registry { image, is_template: true },
            (None, dockerfile) => {
                Source::Own(dockerfile.map(|file| self.folder.join(self.caller.expand(file))))
            }
            (Some(_), Some(_)) => {
                return Err(Error::invalid(format!(
                    "{} has both `image` and `dockerfile`. The user must take one out",
                    path.display()
                )));
            }
        };
        if file.privileged && file.user.is_some() {
            return Err(Error::invalid(format!(
                "{} has both `privileged` and `user`, and a privileged template runs as root. The user must take one out",
                path.display()
            )));
        }
        let description = api::abridged(file.description.as_deref().unwrap_or("The user's own"), 200).into();
        let File { user, privileged, env, setup, setup_allow, services, .. } = file;
        Ok(Recipe {
            name: name.to_string(),
            description,
            source,
            user,
            is_privileged: privileged,
            env,
            setup,
            setup_allow,
            services,
            withheld_services: Vec::new(),
        })
    }

    /// Returns the names of all templates, the built-in ones first.
    fn names(&self) -> Vec<String> {
        let files = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let filed =
            files.filter_map(|file| Some(file.file_name().to_str()?.strip_suffix(".toml")?.to_owned()));
        let pinned =
            self.library.pins().into_iter().filter_map(|pin| Some(pin.name.strip_prefix(OWN_PIN)?.into()));
        let mut own: BTreeSet<String> =
            filed.chain(pinned).filter(|name| name.parse::<Name>().is_ok()).collect();
        let host = cfg!(target_os = "linux").then_some(host::NAME);
        let built_in: Vec<String> =
            host.into_iter().chain(BUILT_IN.map(|(name, _)| name)).map(Into::into).collect();
        own.retain(|name| !built_in.contains(name));
        built_in.into_iter().chain(own).collect()
    }

    /// Lists every template, and then the pulled images that no template names: all of them, or only those that policy
    /// allows.
    pub fn list(&self, all_images: bool) -> Vec<TemplateInfo> {
        let broken = |name: &str, error: Error| {
            self.describe(&Recipe::plain(name, &format!("Unusable: {}", error.message), Source::Host))
        };
        let describe = |name: &String| {
            self.find(name).map_or_else(|error| broken(name, error), |found| self.describe(&found))
        };
        let names = self.names();
        let mut list: Vec<_> = names.iter().map(describe).collect();
        for pin in self.library.pins() {
            let is_shown =
                pin.name.parse().is_ok_and(|image| all_images || self.policy.images.allows(&image));
            if is_shown && !list.iter().any(|known| known.image.as_ref() == Some(&pin.name)) {
                list.extend(self.find(&pin.name).map(|found| self.describe(&found)));
            }
        }
        list
    }

    pub fn describe(&self, recipe: &Recipe) -> TemplateInfo {
        let pin = self.library.pin(&recipe.pin()).ok().flatten();
        TemplateInfo {
            name: recipe.name.clone(),
            description: recipe.description.clone(),
            image: matches!(recipe.source, Source::Registry { .. }).then(|| recipe.base().pin()),
            size: pin.as_ref().and_then(|pin| Some(self.library.image(&pin.image).ok()??.size())),
            digest: pin.map(|pin| pin.digest),
        }
    }
}
