//! What a `host` sandbox has at each path, and the basic steps that build that view.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Component, Path, PathBuf};

use super::context::HostContext;
use crate::policy::is_credential_folder;

/// The most links that a path may lead through, as in the kernel.
const MAX_LINKS: usize = 40;

#[derive(Debug, Clone, PartialEq)]
pub enum Part {
    /// This path of the host's, read-only.
    ReadOnly(PathBuf),
    /// The host's folder of the same path, where the sandbox's writes stay its own.
    Overlay,
    /// An empty folder of the sandbox's own.
    Writable,
    /// Covers what a part above it shows.
    Hidden,
    Link(PathBuf),
    File(String),
}

#[derive(Debug, Default, Clone, PartialEq)]
pub struct View {
    /// The user's own home path, unless the sandbox is another user's or that path cannot be used.
    pub home: Option<PathBuf>,
    /// The parts, in the order in which they are mounted. No path here leads through a link.
    pub parts: BTreeMap<PathBuf, Part>,
    pub path: Vec<PathBuf>,
    pub env: BTreeMap<String, String>,
    pub warnings: Vec<String>,
}

impl View {
    pub(super) fn home_inside(&self) -> &Path {
        self.home.as_deref().unwrap_or(crate::api::SANDBOX_HOME.as_ref())
    }

    /// Returns the nearest part at or above a path.
    pub fn part_over<'a>(&'a self, path: &'a Path) -> Option<(&'a Path, &'a Part)> {
        path.ancestors().find_map(|above| Some((above, self.parts.get(above)?)))
    }

    /// Returns whether the sandbox has what the host has at this path.
    pub fn shows(&self, path: &Path) -> bool {
        matches!(self.part_over(path), Some((_, Part::ReadOnly(_) | Part::Overlay | Part::Link(_))))
    }

    /// Adds a part. An earlier part at the same path stays.
    pub(super) fn add(&mut self, path: &Path, part: Part) {
        if matches!(part, Part::ReadOnly(_) | Part::Overlay) && !self.parts.contains_key(path) {
            // Such links and files would be created inside the host's folder, which has them already.
            self.parts.retain(|inner, part| {
                !(inner.starts_with(path) && matches!(part, Part::Link(_) | Part::File(_)))
            });
        }
        self.parts.entry(path.into()).or_insert(part);
    }
}

/// Returns a path with its links resolved, and each link on the way with its target.
pub fn links_to(path: &Path) -> Option<(PathBuf, Vec<(PathBuf, PathBuf)>)> {
    let mut real = PathBuf::new();
    let mut links = Vec::new();
    let mut rest = path.to_owned();
    loop {
        let mut components = rest.components();
        let Some(next) = components.next() else { return Some((real, links)) };
        let mut later = components.as_path().to_owned();
        if next == Component::ParentDir {
            real.pop();
        } else if next != Component::CurDir {
            real.push(next);
            if fs::symlink_metadata(&real).ok()?.is_symlink() {
                let target = fs::read_link(&real).ok().filter(|_| links.len() < MAX_LINKS)?;
                later = target.join(later);
                links.push((real.clone(), target));
                real.pop();
            }
        }
        rest = later;
    }
}

/// A view that is being built.
pub(super) struct Builder<'a> {
    pub host: &'a HostContext<'a>,
    pub view: View,
    /// Programs and folders on the user's `PATH` that the sandbox lacks.
    pub unshown: Vec<PathBuf>,
    /// Folders on the user's `PATH` whose programs may need more than the sandbox has.
    pub partly_shown: Vec<PathBuf>,
}

impl Builder<'_> {
    /// Returns whether no rule may bring this path into view.
    pub fn is_private(&self, path: &Path) -> bool {
        let HostContext { places, secret_files, .. } = self.host;
        path.ancestors().any(is_credential_folder)
            || [&places.state, &places.config]
                .into_iter()
                .chain(*secret_files)
                .any(|own| path.starts_with(own))
            || ["/proc", "/dev", "/workspace"].iter().any(|reserved| path.starts_with(reserved))
    }

    pub fn is_in_project(&self, path: &Path) -> bool {
        self.host.workdir.is_some_and(|workdir| path.starts_with(workdir))
    }

    /// Adds the links on the way to a path, and returns where they lead.
    pub fn add_links_to(&mut self, path: &Path) -> Option<PathBuf> {
        let (real, links) = links_to(path)?;
        for (link, target) in links {
            if !self.view.shows(&link) && !self.is_in_project(&link) {
                self.view.add(&link, Part::Link(target));
            }
        }
        Some(real)
    }

    /// Returns where a path leads, if that may be added to the view.
    fn resolve_if_allowed(&mut self, path: &Path) -> Option<PathBuf> {
        let real = path.canonicalize().ok()?;
        let is_too_much = self.host.places.home.starts_with(&real);
        if self.is_private(&real) || self.is_in_project(&real) || is_too_much {
            return None;
        }
        if real == path { Some(real) } else { self.add_links_to(path) }
    }

    pub fn show(&mut self, path: &Path) {
        if let Some(real) = self.resolve_if_allowed(path).filter(|real| !self.view.shows(real)) {
            self.view.add(&real, Part::ReadOnly(real.clone()));
        }
    }

    /// Shows a folder, and lets the sandbox write over it.
    pub fn add_overlay(&mut self, folder: &Path) {
        let is_new = |view: &View, real: &Path| !matches!(view.part_over(real), Some((_, Part::Overlay)));
        if let Some(real) =
            self.resolve_if_allowed(folder).filter(|real| real.is_dir() && is_new(&self.view, real))
        {
            self.view.add(&real, Part::Overlay);
        }
    }

    /// Shows a folder, and makes it writable if it is in the home folder. The user can install there, so the sandbox
    /// can too.
    pub fn add_writable_if_at_home(&mut self, folder: &Path) {
        if folder.starts_with(&self.host.places.home) { self.add_overlay(folder) } else { self.show(folder) }
    }

    pub fn hide(&mut self, path: &Path) {
        // What a link leads to is in view only if another rule has shown it.
        let real = path.canonicalize().ok().filter(|_| !path.is_symlink());
        if let Some(real) = real.filter(|real| real.parent().is_some_and(|parent| self.view.shows(parent))) {
            self.view.add(&real, Part::Hidden);
        }
    }

    /// Gives the sandbox a file with this content, unless it has the host's own.
    pub fn add_file(&mut self, path: &Path, content: Option<String>) {
        let Some((content, name)) = content.zip(path.file_name()) else { return };
        let folder = path.parent().and_then(|folder| self.add_links_to(folder));
        if let Some(real) = folder.map(|folder| folder.join(name))
            && !self.view.shows(&real)
            && !self.is_in_project(&real)
        {
            self.view.add(&real, Part::File(content));
        }
    }
}
