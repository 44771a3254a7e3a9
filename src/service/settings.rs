//! The files that a policy is made from, and `policy show` and `policy trust`.

use std::collections::HashMap;
use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use super::{Context, Service};
use crate::api::audit::Event;
use crate::api::{
    self, Caller, Digest, Error, Grant, PolicyTask, Project, ProjectFile, Result, Scope, Secret, Secrets,
    Settings, Standing,
};
use crate::policy::{self, Layer, PROJECT_FILE, Policy};
use crate::store::read_settings;
use crate::util::lock;
use crate::workspace::worktree::WorktreeFolder;

/// Each overrides one key of the user's config.
pub const VARIABLES: [(&str, &str); 2] = [("FUMEHOOD_RUNTIME", "runtime"), ("FUMEHOOD_PROFILE", "profile")];

/// For each project, the content of its file that the user has trusted.
pub type Trust = Mutex<HashMap<String, Digest>>;

/// As they were at one moment.
#[derive(PartialEq)]
pub struct Files {
    managed: Option<Vec<u8>>,
    user: Option<Vec<u8>>,
    project: Option<Vec<u8>>,
    /// The user has trusted this content of the project's file.
    is_trusted: bool,
}

impl Files {
    pub fn read(caller: &Caller, project: &Project, trust: &Trust) -> Result<Self> {
        let (own, has_folder) =
            (project_file(caller, project), !project.is_remote() && project.folder.is_dir());
        // An error would quote whatever file of the user's it led to.
        if has_folder && own.is_symlink() {
            return Err(Error::invalid(format!(
                "{} is a link. The user must put the file itself there",
                own.display()
            )));
        }
        let managed = read(&caller.managed, false)?;
        let user = read(&caller.config, caller.config_required)?;
        let content = if has_folder { read(&own, false)? } else { None };
        let is_trusted =
            content.as_ref().is_some_and(|content| is_trusted(&project.folder, &Digest::of(content), trust));
        Ok(Self { managed, user, project: content, is_trusted })
    }

    pub fn policy(&self, caller: &Caller, project: &Project) -> Result<Policy> {
        let mut layers = Vec::from_iter(layer(Scope::Managed, &caller.managed, &self.managed)?);
        for (variable, key) in VARIABLES {
            if let Some(value) = caller.variable(variable) {
                let text = format!("{key} = {}", toml::Value::from(value));
                let unknown = |_| {
                    Error::invalid(format!(
                        "{variable} is {value:?}, which is no {key}. The user must correct it"
                    ))
                };
                layers.push(Layer::parse(Scope::Environment, variable, text.as_bytes()).map_err(unknown)?);
            }
        }
        layers.extend(layer(Scope::User, &caller.config, &self.user)?);
        let own = layer(Scope::Project, &project_file(caller, project), &self.project)?;
        layers.extend(own.map(|layer| layer.trusted(self.is_trusted)));
        Ok(policy::merge(&caller.config, layers)?.for_project(project))
    }
}

/// A folder of a linked worktree shares the trust in the same folder of its repository's other working trees.
fn is_trusted(folder: &Path, content: &Digest, trust: &Trust) -> bool {
    let with_content = Vec::from_iter(
        lock(trust)
            .iter()
            .filter(|(_, trusted)| *trusted == content)
            .map(|(project, _)| PathBuf::from(project)),
    );
    let is_shared = || {
        let own = WorktreeFolder::of(folder).filter(|own| own.is_in_linked_worktree);
        own.is_some_and(|own| with_content.iter().any(|project| own.corresponds_to(project)))
    };
    with_content.iter().any(|project| project == folder) || !with_content.is_empty() && is_shared()
}

/// The trusted projects that are this same folder, in any working tree of its repository.
fn trusted_counterparts(folder: &Path, trust: &Trust) -> Vec<String> {
    let Some(own) = WorktreeFolder::of(folder) else { return Vec::new() };
    let trusted = Vec::from_iter(lock(trust).keys().cloned());
    trusted.into_iter().filter(|project| own.corresponds_to(project.as_ref())).collect()
}

/// The nearest in its repository, so that working in a subfolder sheds no rule.
fn project_file(caller: &Caller, project: &Project) -> PathBuf {
    let has = |folder: &Path, name| folder.join(name).symlink_metadata().is_ok();
    let mut outward = project.folder.ancestors().take_while(|above| !caller.home.starts_with(above));
    let nearest = outward.clone().find(|above| has(above, PROJECT_FILE) || has(above, ".git"));
    let nearest =
        nearest.filter(|nearest| *nearest == project.folder || outward.any(|above| has(above, ".git")));
    nearest.unwrap_or(&project.folder).join(PROJECT_FILE)
}

fn layer(scope: Scope, path: &Path, bytes: &Option<Vec<u8>>) -> Result<Option<Layer>> {
    bytes.as_ref().map(|bytes| Layer::parse(scope, &path.to_string_lossy(), bytes)).transpose()
}

fn read(path: &Path, is_required: bool) -> Result<Option<Vec<u8>>> {
    // A link that leads nowhere is a config gone missing, not the lack of one.
    let is_broken_link = || path.ancestors().any(|part| part.is_symlink() && !part.exists());
    match read_settings(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound && !is_required && !is_broken_link() => {
            Ok(None)
        }
        text => text.map(Some).map_err(|error| {
            Error::invalid(format!(
                "cannot read the config file {}: {error}. The user must correct that",
                path.display()
            ))
        }),
    }
}

/// For the client's own process: the values of the variables that its credentials name.
pub fn secrets(caller: &Caller) -> Secrets {
    let layers = [(Scope::Managed, &caller.managed), (Scope::User, &caller.config)]
        .map(|(scope, path)| layer(scope, path, &read(path, false).ok()?).ok()?);
    let names = layers.iter().flatten().flat_map(Layer::secret_variables);
    names.filter_map(|name| Some((name.into(), Secret::new(std::env::var(name).ok()?)))).collect()
}

/// Returns what adds them to the user's config, in one step. If that is a link, it stays one.
pub fn draft_grants(config: &Path, grants: &[Grant]) -> Result<impl FnOnce() -> Result<()> + use<>> {
    let amended =
        policy::with_grants(&config.to_string_lossy(), &read(config, false)?.unwrap_or_default(), grants)?;
    let write = || {
        let target = config.canonicalize().unwrap_or_else(|_| config.into());
        let folder = target.parent().ok_or(io::ErrorKind::InvalidInput)?;
        fs::create_dir_all(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        if let Ok(old) = fs::metadata(&target) {
            if !old.is_file() || old.permissions().readonly() {
                return Err(io::Error::other("it is not a file that may be changed"));
            }
            file.as_file().set_permissions(old.permissions())?;
        }
        file.write_all(amended.as_bytes())?;
        file.as_file().sync_all()?;
        io::Result::Ok((file, target))
    };
    let shown = config.display().to_string();
    let failed = move |error: io::Error| {
        Error::unavailable(format!(
            "cannot write to {shown}: {error}. Mend that, or approve it for less than always"
        ))
    };
    let (file, target) = write().map_err(&failed)?;
    Ok(move || file.persist(target).map(drop).map_err(|error| failed(error.into())))
}

/// If the project's file asks for something that it does not get.
pub fn distrust_warning(context: &Context) -> Option<String> {
    let ignored = context.policy.settings.iter().filter(|setting| setting.standing == Standing::Untrusted);
    let mut keys: Vec<_> = ignored.map(|setting| setting.key.as_str()).collect();
    keys.dedup();
    (!keys.is_empty()).then(|| {
        format!(
            "{PROJECT_FILE} is not trusted, so it loosens nothing, and this has no effect: {}. The user can run `{} policy trust --project {}`",
            keys.join(", "),
            context.caller().invocation,
            api::shell_word(&context.project_name())
        )
    })
}

impl Service {
    pub fn policy_task(&self, context: &Context, task: PolicyTask) -> Result<Settings> {
        context.insist_on_user()?;
        let (caller, project) = (context.caller(), &context.project);
        let mut files = Files::read(caller, project, &self.trust)?;
        let digest = files.project.as_deref().map(Digest::of);
        if let PolicyTask::Trust(wanted) = task {
            if wanted.is_some() && wanted != digest {
                return Err(Error::conflict(format!(
                    "{PROJECT_FILE} has changed since it was shown. Look at it again"
                )));
            }
            self.gate.ledger.record(
                context,
                None,
                Event::Trusted { digest: wanted.clone(), by: context.person() },
            )?;
            self.gate.ledger.sync()?;
            self.store.trust(&context.project_name(), wanted.as_ref())?;
            if wanted.is_none() {
                // Otherwise a linked worktree would go on sharing the trust in another working tree.
                for counterpart in trusted_counterparts(&project.folder, &self.trust) {
                    self.store.trust(&counterpart, None)?;
                }
            }
            *lock(&self.trust) = self.store.trusted()?;
            files.is_trusted = wanted.is_some();
        }
        let path = project_file(caller, project).to_string_lossy().into_owned();
        let project_file = digest.map(|digest| ProjectFile { is_trusted: files.is_trusted, digest, path });
        Ok(Settings { settings: files.policy(caller, project)?.settings, project_file })
    }
}
