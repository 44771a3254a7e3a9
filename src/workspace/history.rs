//! The git history that goes into a copy, beside its files.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::{Path, PathBuf};

use super::filter::UserFilter;
use super::git::Repository;
use super::host_file::{self, FileReader};
use super::objects::{FilteredHistory, Id, News, Position, Rules, SavedGraph, Wanted, Withheld};
use super::scan::{GitFolderState, SkipReason};
use super::scratch_repository::{Failure, GitEnvironment};
use super::subfolder::{Subfolder, SubfolderHistory};
use super::{Node, Tree, View, git};
use crate::api::{Error, Result, note_about_paths};

/// The `.git` folders of one host folder's latest copy, so that the next copy reads only what is new.
#[derive(Default)]
pub struct Histories {
    by_top: HashMap<PathBuf, CopiedHistory>,
    /// This is set if the host folder lies below the top of its repository.
    subfolder: Option<SubfolderHistory>,
}

#[derive(Default)]
struct CopiedHistory {
    /// The host's refs, index and settings. It never goes into a sandbox as it is.
    unfiltered: Tree,
    filtered: FilteredHistory,
}

/// A view's files, with each repository's `.git`.
pub struct WithHistory {
    pub tree: Tree,
    pub withheld: Withheld,
    /// The secrets on the host that are left out.
    pub secrets: Vec<PathBuf>,
    /// The files that have a withheld version, though they are neither such secrets nor excluded.
    pub withheld_from_history: Vec<PathBuf>,
    pub head: Option<Position>,
    pub inner_heads: BTreeMap<String, Id>,
    pub warnings: Vec<String>,
}

/// What a new sandbox gets.
#[derive(Clone)]
pub struct WorkspaceCopy {
    pub view: View,
    /// The view's tree, with each repository's `.git`.
    pub tree: Tree,
    pub withheld: Withheld,
    /// The commit that is checked out at the top of the tree.
    pub head: Option<Position>,
    /// The commit that is checked out in each repository below the top, such as a submodule.
    pub inner_heads: BTreeMap<String, Id>,
    pub warnings: Vec<String>,
}

impl WithHistory {
    /// Adds the warnings about what was left out.
    pub fn into_copy(self, view: &View) -> WorkspaceCopy {
        let Self { tree, withheld, secrets, withheld_from_history, head, inner_heads, mut warnings } = self;
        let tracked = Vec::from_iter(
            withheld.iter().flat_map(|(top, files)| files.iter().map(move |file| Path::new(top).join(file))),
        );
        let remarks = [
            note_about_paths(
                &secrets,
                "left out as secrets",
                "The user can name any of them in workspace.include",
            ),
            note_about_paths(
                &tracked,
                "left out, but tracked by git",
                "Git here has a one-line stand-in for their content",
            ),
            note_about_paths(
                &withheld_from_history,
                "withheld from git's history only, as old secrets or as files that are now ignored",
                "A push to a remote that lacks those versions fails. The user can name any of them in workspace.include",
            ),
            note_about_paths(
                &view.left_out(|skip| skip == SkipReason::Unreadable),
                "left out because they cannot be read",
                "Check their permissions on the host, and that they are at most 128 folders deep",
            ),
        ];
        warnings.extend(remarks.into_iter().flatten());
        WorkspaceCopy { view: view.clone(), tree, withheld, head, inner_heads, warnings }
    }
}

impl Histories {
    /// Adds each repository's `.git` to a view's files. `scratch` is a folder of the daemon's own, for temporary files.
    /// `graphs` is a folder that outlasts the daemon.
    pub fn add_to(
        &mut self,
        view: &View,
        filter: &UserFilter,
        reader: &FileReader,
        scratch: &Path,
        graphs: &Path,
    ) -> Result<WithHistory> {
        let environment = GitEnvironment { caller: &view.source.caller, reader, scratch };
        let mut copy = WithHistory {
            tree: view.tree().clone(),
            withheld: Vec::new(),
            secrets: view.left_out_secrets(),
            withheld_from_history: Vec::new(),
            head: None,
            inner_heads: BTreeMap::new(),
            warnings: warnings(view),
        };
        self.update_subfolder(view, environment, &mut copy.warnings)?;
        let mut repositories = Vec::new();
        for (top, repository) in view.repositories() {
            let old = self.by_top.get(&top).map(|old| &old.unfiltered);
            repositories.push((repository.history_without_objects(old, reader)?, top, repository));
        }
        if let Some((history, repository)) = self.subfolder.as_ref().zip(view.repository()) {
            repositories.push((history.git_folder.clone(), PathBuf::new(), repository));
        }
        self.by_top.retain(|known, _| repositories.iter().any(|(_, top, _)| top == known));

        let left_out = view.left_out(SkipReason::is_kept_out);
        let files = copy.secrets.iter().filter(|_| !repositories.is_empty());
        let secrets = Vec::from_iter(
            files.filter_map(|path| host_file::read_small(&view.source.folder.join(path)).ok()),
        );
        let named = HashSet::<PathBuf>::from_iter(left_out.iter().chain(&copy.secrets).cloned());
        for (unfiltered, top, repository) in repositories {
            let history = self.by_top.entry(top.clone()).or_default();
            let path = top.join(git::FOLDER);
            history.unfiltered = unfiltered;
            let saved = SavedGraph::of(graphs, &view.source.folder.join(&path));
            let rules = Rules { view, repository, filter, secrets: &secrets, top: &top };
            match history.filtered.update(&history.unfiltered, &rules, &saved, environment) {
                Ok(()) => {
                    if let Some(inside) = history.filtered.head.filter(|_| top == Path::new("")) {
                        let real = self.subfolder.as_ref().and_then(|subfolder| Id::parse(subfolder.head.as_ref()?));
                        copy.head = Some(Position { host: real.unwrap_or(inside), inside });
                    }
                    let folder = top.to_str().filter(|top| !top.is_empty()).map(String::from);
                    copy.inner_heads.extend(folder.zip(history.filtered.head));
                    let paths = history.filtered.withheld_paths.iter().map(|path| top.join(path));
                    copy.withheld_from_history.extend(paths.filter(|path| !path.ancestors().any(|above| named.contains(above))));
                    copy.tree.set(&path, Some(Node::Folder(history.filtered.git_folder.clone())));
                    copy.withheld.extend(withheld(view, &top, repository, &left_out, &history.filtered.unstaged));
                }
                Err(Failure::Git(cause)) => copy.warnings.push(format!(
                    "{} was left out, because its history{} cannot be checked for secrets: {cause}. Run `git fsck` on the host",
                    path.display(),
                    if repository.has_alternates() { ", which it borrows from another repository," } else { "" }
                )),
                Err(Failure::Fatal(error)) => return Err(error),
            }
        }
        Ok(copy)
    }

    /// Returns what a running sandbox needs of one repository of the latest copy.
    pub fn news(
        &self,
        copy: WorkspaceCopy,
        environment: GitEnvironment<'_>,
        wanted: &Wanted,
    ) -> Result<News> {
        let unreadable =
            |cause: &str| Error::unavailable(format!("the user's history cannot be read: {cause}"));
        let top = &wanted.top;
        let history = self.by_top.get(top).filter(|_| copy.tree.get(&top.join(git::FOLDER)).is_some());
        let repository = match top == "" {
            true => copy.view.repository(),
            false => copy.view.repositories().into_iter().find(|(at, _)| at == top).map(|(_, inner)| inner),
        };
        let (history, repository) =
            history.zip(repository).ok_or_else(|| unreadable("run `git fsck` on the host"))?;
        match history.filtered.news(repository, environment, wanted) {
            Ok(news) => {
                let real_head =
                    copy.head.filter(|_| self.subfolder.is_some() && top == "").map(|head| head.host);
                Ok(News { real_head, absent: copy.withheld, ..news })
            }
            Err(Failure::Git(cause)) => Err(unreadable(&cause)),
            Err(Failure::Fatal(error)) => Err(error),
        }
    }

    /// Returns what the latest copy's `.git` folders count for against a disk limit.
    pub fn disk_usage(&self) -> u64 {
        self.by_top.values().map(|history| history.filtered.git_folder.disk_usage()).sum()
    }

    fn update_subfolder(
        &mut self,
        view: &View,
        environment: GitEnvironment<'_>,
        warnings: &mut Vec<String>,
    ) -> Result<()> {
        let old = self.subfolder.take();
        let folder = &view.source.folder;
        let Some(repository) = view.repository().filter(|repository| repository.top != *folder) else {
            return Ok(());
        };
        let subfolder = Subfolder { repository, folder, is_ignored: view.inherited.is_ignored_by_git };
        let history = match old.filter(|old| old.top == repository.top) {
            Some(old) if old.is_current() => Ok(old),
            old => subfolder.history(old.as_ref(), environment),
        };
        let whole = advice_on_whole_repository(view, repository);
        match history {
            Ok(history) => {
                warnings.push(format!(
                    "this folder is part of a larger repository. Git here has only the folder's own history, with other commit ids and no remote. {whole}"
                ));
                warnings.extend(history.warning().cloned());
                self.subfolder = Some(history);
            }
            Err(Failure::Git(cause)) => warnings.push(format!(
                "this folder is part of a larger repository, and the copy has no git history, since {cause}. {whole}"
            )),
            Err(Failure::Fatal(error)) => return Err(error),
        }
        Ok(())
    }
}

fn advice_on_whole_repository(view: &View, repository: &Repository) -> String {
    let is_allowed = view.source.roots.iter().any(|root| repository.top.starts_with(root));
    format!(
        "For the whole repository, with any packages and settings that the build needs from there, create a sandbox with `workspace` set to {}{}",
        serde_json::Value::from(repository.top.to_string_lossy()),
        if is_allowed { "" } else { ", which asks the user" }
    )
}

fn warnings(view: &View) -> Vec<String> {
    let mut warnings = Vec::from_iter(view.inherited.warning.clone());
    view.each_folder(|path, folder| {
        if let GitFolderState::Unusable(cause) = &folder.history {
            warnings.push(format!(
                "{} was left out, so only .gitignore files were obeyed: {cause}",
                path.join(git::FOLDER).display()
            ));
        }
    });
    warnings
}

/// Returns one repository's entry of [`Withheld`]. `top` is where the repository's `.git` is in the copy, and the
/// files' paths start there.
fn withheld(
    view: &View,
    top: &Path,
    repository: &Repository,
    left_out: &[PathBuf],
    unstaged: &foldhash::HashSet<PathBuf>,
) -> Option<(String, Vec<String>)> {
    let host_top = view.source.folder.join(top);
    let prefix = host_top.strip_prefix(&repository.top).ok()?;
    let mut files = Vec::new();
    for path in left_out.iter().map(|path| view.source.folder.join(path)) {
        let tracked = repository.tracked_under(&path).filter_map(|file| file.strip_prefix(prefix).ok());
        files.extend(
            tracked.filter(|file| !unstaged.contains(*file)).map(|file| file.to_string_lossy().into_owned()),
        );
    }
    (!files.is_empty()).then(|| (top.to_string_lossy().into_owned(), files))
}
