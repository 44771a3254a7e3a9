//! Flags the changes that the user must see before they are applied.
//!
//! Any source file runs once the user runs it. The flagged files run, or are obeyed, without that step.

use std::cell::{OnceCell, RefCell};
use std::collections::{BTreeSet, HashMap, HashSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use globset::{Glob, GlobSet};

use super::file_attributes::Inode;
use super::line_diff::lines;
use super::names::{self, folded};
use super::scripts::{Scripts, may_name_scripts, resolve_links};
use super::text::Lines;
use super::{Change, Leaf, Node, View, apply, manifests};
use crate::api::{self, ChangedFile, Flag, Result};
use crate::gate::has_known_token;
use crate::policy::secrets;
use crate::util::text::{BOM, strip_bom};

/// Names in lower case, of a file or of any folder above it.
#[rustfmt::skip]
const RUNS_ON_HOST: &[&str] = &[
    // Version control, and its hooks. A folder with a `HEAD` can pass for a repository.
    ".{git,hg,svn,jj,sl}", "head", ".git{attributes,modules,config}", ".lfsconfig", ".{husky,githooks,git-hooks,hooks}",
    ".huskyrc*", ".pre-commit-{config,hooks}.y*ml", "{.,}lefthook*", ".lintstagedrc*", ".overcommit.yml", ".simple-git-hooks*",
    // CI.
    ".{github,gitlab,gitea,forgejo,circleci,buildkite,ci,tekton,teamcity,semaphore}", ".woodpecker*", "jenkinsfile*",
    ".{gitlab-ci,travis,drone,cirrus,readthedocs}.y*ml", "{azure-pipelines,bitbucket-pipelines,cloudbuild,buildspec}*.y*ml",
    "{.,}appveyor.yml", "netlify.toml", "vercel.json", "codeowners",
    // Editors.
    ".{vscode,idea,run,zed,fleet,helix,vim,vs,devcontainer}", ".devcontainer.json", "*.{code-workspace,sublime-project}",
    ".{exrc,nvimrc,vimrc,lvimrc,nvim.lua,lazy.lua,dir-locals.el,gdbinit,lldbinit,clangd,rprofile}", "rust-analyzer.toml",
    // What an editor's test discovery and linters load when a project is opened.
    "conftest.py", "{.,}{pytest,mypy}.{ini,toml}", "{.,}pylintrc", ".{flake8,pdbrc,irbrc,rspec,ruby-lsp}", ".{rubocop,solargraph}.yml",
    ".{mocha,stylelint,commitlint,remark}rc*", ".markdownlint*.{cjs,mjs}", ".{formatter,iex,credo}.exs", ".php-cs-fixer*.php",
    // Agents.
    ".{cursor,windsurf,claude,codex,gemini,continue,roo,kiro,amazonq,agents,junie,opencode,claude-plugin}", ".aider*",
    ".{cursor,windsurf,cline,roo,}rules", ".cursorignore", "{.,}mcp.json", "opencode.json*", "{claude,agents,gemini}{,.local,.override}.md",
    ".fumehood.toml",
    // Shells, and the tools that choose other tools.
    ".envrc*", ".direnv", ".{autoenv,bashrc,bash_profile,zshrc,zshenv,profile}", "{.,}mise{,.*}.toml", ".mise", ".tool-versions",
    "rust-toolchain{,.toml}", "{flake,shell,default,devenv}.nix",
    // Builds.
    "{gnu,bsd,}makefile{,.am,.in,.pl,.inc,.common,.local}", ".{eslint,prettier,babel}rc*", "*.{mk,make,cmake,bzl,bazel,gradle,gradle.kts,sbt,gyp,gemspec,podspec}", "{.,}justfile", "taskfile*.y*ml",
    "{rake,gem,pod,vagrant,tilt,earth,fast,brew}file", "cmake{lists.txt,presets.json}", "meson.build", "configure{,.ac}", ".bazelrc",
    "build.{rs,zig,xml,sh}", "setup.{py,cfg}", "{noxfile,hatch_build,sitecustomize,usercustomize}.py", "tox.ini", "*.pth", "mix.exs",
    "package.swift", "pom.xml", "{gradlew,mvnw}{,.bat,.cmd}", "gradle{,-wrapper}.properties", "gradle-wrapper.jar", "buildsrc", ".{cargo,mvn,yarn,bundle}",
    "*.{csproj,fsproj,vcxproj,pbxproj,props,targets}", "{docker,container}file*", "{docker-,}compose{,.*}.y*ml", "{gulp,grunt}file.*",
    ".{npmrc,yarnrc,yarnrc.yml,pnpmfile.cjs,pnp.cjs}", "{bunfig,uv}.toml", "nuget.config", "node_modules", "site-packages",
    "*.config.{js,cjs,mjs,ts,cts,mts}", ".*rc.{js,cjs,mjs}",
];
#[rustfmt::skip]
const DEPENDENCIES: &[&str] = &[
    "*.lock", "*.lockb", "*-lock.{json,yaml}", "*.lock.{json,hcl}", "npm-shrinkwrap.json", "pnpm-workspace.yaml", "go.{mod,sum,work}",
    "{*requirements,constraints}*.{txt,in}", "pylock*.toml", "environment.y*ml", "gemfile", "pom.xml", "*.gradle{,.kts}", "libs.versions.toml",
    "package.resolved", "pubspec.yaml", "vcpkg.json", "conanfile.*", "packages.config", ".gitmodules",
];
const LICENSES: &[&str] =
    &["{licen[cs]e,copying,unlicense}{,-*,.md,.txt,.rst,.lesser}", "{notice,copyright,patents}{,.md,.txt}"];

/// How many lines of each flagged file a request for approval shows.
const SHOWN_LINES: usize = 8;
const SHOWN_LINE: usize = 240;

fn set(patterns: &[&str]) -> GlobSet {
    let globs =
        patterns.iter().map(|pattern| globset::GlobBuilder::new(pattern).empty_alternates(true).build());
    globs
        .collect::<std::result::Result<Vec<Glob>, _>>()
        .and_then(GlobSet::new)
        .expect("the built-in patterns are valid")
}

fn has_auto_run_name(path: &Path) -> bool {
    static NAMES: LazyLock<GlobSet> = LazyLock::new(|| set(RUNS_ON_HOST));
    // A folder called `head`, `configure` or `makefile` is just a folder.
    let is_significant = |name: &String| {
        name.contains('.') || ["node_modules", "site-packages", "buildsrc"].contains(&name.as_str())
    };
    let mut names = path.iter().rev().map(folded);
    names.next().into_iter().chain(names.filter(is_significant)).any(|name| NAMES.is_match(name))
}

fn is_manifest(path: &Path) -> bool {
    manifests::is_manifest(&folded(path.file_name().unwrap_or_default()))
}

/// A change with its flags.
#[derive(Clone)]
pub struct Reviewed {
    pub change: Change,
    pub file: ChangedFile,
    /// The lines that caused the file's flags.
    pub lines: Vec<String>,
}

/// Flags changes to the files of one view.
pub struct Inspector<'a> {
    view: &'a View,
    /// The paths that the user's git runs or reads as settings, and the targets of links whose names would be flagged.
    aliases: Vec<PathBuf>,
    /// Each folder's manifests are read when a path in it is first asked about.
    scripts: RefCell<(Scripts, HashSet<PathBuf>)>,
    /// The names in the view of each file that has several.
    hard_links: OnceCell<HashMap<Inode, Vec<PathBuf>>>,
}

impl<'a> Inspector<'a> {
    pub fn new(view: &'a View) -> Self {
        let folder = &view.source.folder;
        let caller = &view.source.caller;
        let top = view.repository().map_or(folder, |repository| &repository.top);
        let mut scripts = Scripts::new(top, caller);
        let repositories = view.repositories().into_iter().map(|(_, inner)| inner).chain(view.repository());
        let mut targets =
            Vec::from_iter(repositories.flat_map(|repository| repository.hook_and_config_paths(caller)));
        for hook in &targets {
            scripts.add_hook(hook);
        }

        let mut entries = view.left_out(|_| true);
        view.tree().walk(&mut |path, node| {
            let is_significant = node.leaf().is_some_and(|leaf| leaf.is_link)
                || path.file_name().is_some_and(may_name_scripts);
            entries.extend(is_significant.then(|| path.into()));
            true
        });
        let above = folder.ancestors().skip(1).take_while(|above| above.starts_with(top));
        let beside = above.flat_map(std::fs::read_dir).flatten().flatten().map(|entry| entry.path());
        for path in entries.iter().map(|path| folder.join(path)).chain(beside) {
            if path.file_name().is_some_and(may_name_scripts) {
                scripts.add_entry(&path);
            }
        }
        let significant = entries
            .iter()
            .filter(|path| has_auto_run_name(path) || is_manifest(path))
            .map(|path| folder.join(path));
        targets.extend(significant.filter(|path| path.is_symlink()));
        let inside = |target: &PathBuf| Some(resolve_links(target).strip_prefix(folder).ok()?.into());
        Self {
            view,
            aliases: targets.iter().filter_map(inside).collect(),
            scripts: (scripts, HashSet::new()).into(),
            hard_links: OnceCell::new(),
        }
    }

    fn runs_on_host(&self, path: &Path) -> bool {
        // The workspace may itself be a folder such as `.github`.
        has_auto_run_name(&self.view.prefix().join(path))
            || self.aliases.iter().any(|alias| path.starts_with(alias))
            || self.is_script(path)
    }

    fn is_script(&self, path: &Path) -> bool {
        let (scripts, asked) = &mut *self.scripts.borrow_mut();
        let host_path = self.view.source.folder.join(path);
        let depth = self.view.prefix().iter().chain(path).count();
        for folder in host_path.ancestors().skip(1).take(depth).filter(|folder| asked.insert(folder.into())) {
            scripts.add_manifests(folder);
        }
        scripts.contains(&host_path)
    }

    /// Returns whether a write to this file of the user's reaches a name that is outside the folder, left out, or run
    /// by the host.
    fn has_hidden_link(&self, path: &Path, is_renamed: bool) -> bool {
        let describe = |path: &Path| self.view.source.folder.join(path).symlink_metadata().ok();
        let Some(file) = describe(path).filter(|file| file.is_file() && file.nlink() > 1) else {
            return false;
        };
        let names = self.hard_links.get_or_init(|| {
            let mut names = HashMap::<_, Vec<PathBuf>>::new();
            self.view.tree().walk(&mut |path, node| {
                if let Some(file) = node.leaf().and_then(|_| describe(path)).filter(|file| file.nlink() > 1) {
                    names.entry(Inode::of(&file)).or_default().push(path.into());
                }
                true
            });
            names
        });
        let is_harmless =
            |other: &&PathBuf| *other == path || !(self.runs_on_host(other) || is_manifest(other));
        let harmless = names.get(&Inode::of(&file)).into_iter().flatten().filter(is_harmless).count() as u64;
        is_renamed || harmless < file.nlink()
    }

    /// Returns the paths that a sandbox that has the folder itself must not write. A folder stands for all that it
    /// holds.
    pub fn protected_paths(&self) -> BTreeSet<PathBuf> {
        let mut paths = BTreeSet::from_iter(
            self.view.left_out(|_| true).into_iter().filter(|path| self.runs_on_host(path)),
        );
        self.view.tree().walk(&mut |path, node| {
            let is_protected = match node {
                Node::Folder(_) => self.runs_on_host(&path.join("any")),
                Node::Leaf(_) => self.runs_on_host(path) || is_manifest(path),
            };
            paths.extend(is_protected.then(|| path.into()));
            !is_protected
        });
        paths
    }

    /// Flags one change. The user sees the lines of a change that `reverts` their work, as they do for any other flag.
    pub fn review(&self, change: Change, reverts: bool) -> Result<Reviewed> {
        let content = |leaf: &Option<Leaf>| {
            leaf.as_ref()
                .map_or(Result::Ok(Vec::new()), |leaf| Ok(Lines::of(leaf.content.read_start()?).bytes))
        };
        let old = content(&change.old)?;
        let new = content(&change.new)?;
        let old_lines = lines(&old);
        let new_lines = lines(&new);
        let added = missing_from(&old_lines, &new_lines);
        let removed = missing_from(&new_lines, &old_lines);
        let mut flags = self.flags_of_path(&change)?;
        let mut shown = Vec::new();

        let name = |path: &Path| folded(path.file_name().unwrap_or_default());
        for path in change.paths().filter(|path| manifests::is_manifest(&name(path))) {
            let old = if change.from.is_some() { &[][..] } else { &old };
            let is_cut = change.new.as_ref().is_some_and(|leaf| leaf.content.size() > new.len() as u64);
            let mut found = manifests::compare(&name(path), old, if is_cut { b"?" } else { &new });
            found.sort_by_key(|(flag, _)| *flag);
            flags.extend(found.iter().map(|(flag, _)| *flag));
            shown.extend(found.into_iter().map(|(_, line)| line));
        }
        let is_text = !new.contains(&0);
        // A byte order mark may begin a file.
        let hiding = Vec::from_iter(added.iter().copied().filter(|line| {
            is_text && has_invisible(if new.starts_with(line) { strip_bom(line) } else { line })
        }));
        let is_spdx = |line: &&[u8]| memchr::memmem::find(line, b"SPDX-License-Identifier").is_some();
        let is_key = |line: &&[u8]| {
            line.trim_ascii().starts_with(b"-----BEGIN ")
                && memchr::memmem::find(line, b"PRIVATE KEY").is_some()
        };
        let is_link = change.new.as_ref().is_some_and(|leaf| leaf.is_link);
        let findings = [
            (Flag::Reverts, reverts),
            (Flag::Refused, added.iter().any(|line| super::objects::is_placeholder(line))),
            (Flag::InvisibleUnicode, !hiding.is_empty()),
            (Flag::License, change.new.is_some() && removed.iter().any(is_spdx)),
            (
                Flag::Secret,
                added.iter().any(|line| has_known_token(line) || is_key(line))
                    || secrets::has_secret_content(name(&change.path).as_ref(), &new),
            ),
            (
                Flag::Unignores,
                change.paths().any(|path| name(path) == ".gitignore")
                    && (change.from.is_some() || is_link || unignores(&old, &new)),
            ),
        ];
        flags.extend(findings.into_iter().filter_map(|(flag, holds)| holds.then_some(flag)));

        let signed = |sign, lines: &[&[u8]]| {
            Vec::from_iter(
                lines
                    .iter()
                    .take(SHOWN_LINES + 1)
                    .map(|line| format!("{sign}{}", String::from_utf8_lossy(line.trim_ascii_end()))),
            )
        };
        if shown.is_empty() && is_text {
            let mut sides =
                [signed('+', if hiding.is_empty() { &added } else { &hiding }), signed('-', &removed)];
            sides.rotate_left(usize::from(flags.iter().eq([&Flag::Reverts])));
            shown = sides.concat();
        }
        if shown.len() > SHOWN_LINES {
            shown.splice(SHOWN_LINES.., ["and more, which `fumehood changes` shows".into()]);
        }
        let is_shown = !flags.is_empty() && !flags.contains(&Flag::Secret);
        let lines =
            shown.iter().filter(|_| is_shown).map(|line| api::abridged(line, SHOWN_LINE).into()).collect();
        let text = |path: &PathBuf| path.to_string_lossy().into_owned();
        let file = ChangedFile {
            path: text(&change.path),
            status: change.status(),
            from: change.from.as_ref().map(text),
            flags: flags.into_iter().collect(),
        };
        Ok(Reviewed { change, file, lines })
    }

    /// Returns the flags that do not depend on a file's content.
    fn flags_of_path(&self, change: &Change) -> Result<BTreeSet<Flag>> {
        static NAMED: LazyLock<[GlobSet; 2]> = LazyLock::new(|| [DEPENDENCIES, LICENSES].map(set));
        let Change { path, from, old, new } = change;
        let source = &self.view.source;
        let any = |holds: &dyn Fn(&Path) -> bool| change.paths().any(|path| holds(path));
        let is_named =
            |names: &GlobSet| any(&|path| names.is_match(folded(path.file_name().unwrap_or_default())));
        let is_own = |path: &Path| {
            let fold = |path: &Path| PathBuf::from_iter(path.iter().map(folded));
            path.iter().any(apply::is_staging)
                || source.own_paths.iter().any(|own| {
                    own.starts_with(&source.folder) && fold(&source.folder.join(path)).starts_with(fold(own))
                })
        };
        let link = new.as_ref().filter(|leaf| leaf.is_link).map(Leaf::target).transpose()?;
        let is_new = old.is_none() || from.is_some();
        let is_executable = |leaf: &Option<Leaf>| leaf.as_ref().is_some_and(Leaf::is_executable);
        let is_odd = |name: &str| has_invisible(name.as_bytes()) || name.contains(char::is_control);
        let findings = [
            (
                Flag::Refused,
                any(&names::reaches_git)
                    || any(&is_own)
                    || link.as_ref().is_some_and(|target| names::destination(path, target).is_none()),
            ),
            (Flag::RunsOnHost, any(&|path| self.runs_on_host(path))),
            (Flag::Executable, is_executable(new) && (is_new || !is_executable(old))),
            (Flag::Symlink, link.is_some()),
            (
                Flag::HardLink,
                old.is_some()
                    && new.is_some()
                    && self.has_hidden_link(from.as_ref().unwrap_or(path), from.is_some()),
            ),
            (
                Flag::Secret,
                any(&|path| {
                    secrets::has_secret_name(path, false)
                        || path.ancestors().any(|above| secrets::has_secret_name(above, true))
                }),
            ),
            (Flag::Unignores, is_new && self.view.ignores_new_file(path)),
            (Flag::Dependencies, is_named(&NAMED[0])),
            (Flag::License, is_named(&NAMED[1])),
            (Flag::InvisibleUnicode, is_new && path.to_str().is_none_or(is_odd)),
        ];
        Ok(findings.into_iter().filter_map(|(flag, holds)| holds.then_some(flag)).collect())
    }
}

/// Returns whether a `.gitignore` has done more than gain patterns at its end or between the old ones. What it no
/// longer ignores would be copied into the sandbox.
fn unignores(old: &[u8], new: &[u8]) -> bool {
    let old = String::from_utf8_lossy(old);
    let text = String::from_utf8_lossy(new);
    let mut rest = old.lines().filter(|line| !line.is_empty() && !line.starts_with('#')).peekable();
    let mut added = text.lines().filter(|line| rest.next_if_eq(line).is_none());
    added.any(|line| line.trim_start_matches(BOM).starts_with('!'))
        || rest.next().is_some()
        || new.len() > crate::wire::CHUNK
}

fn missing_from<'a>(known: &[&[u8]], lines: &[&'a [u8]]) -> Vec<&'a [u8]> {
    let known: HashSet<_> = known.iter().collect();
    lines.iter().filter(|line| !known.contains(line)).copied().collect()
}

/// Returns whether a line has invisible characters.  Emoji and some scripts need
/// joiners and selectors, one at a time.
fn has_invisible(line: &[u8]) -> bool {
    let text = String::from_utf8_lossy(line);

    let is_hidden = |(before, character): (char, char)| match character {
        '\u{200c}' | '\u{200d}' => before.is_ascii() || matches!(before, '\u{200c}' | '\u{200d}'),
        '\u{fe0e}' | '\u{fe0f}' => before.is_ascii_alphabetic() || matches!(before, '\u{fe00}'..='\u{fe0f}'),
        '\u{1b}' | '\u{8}' | '\u{ad}' | '\u{34f}' | '\u{61c}' | '\u{115f}' | '\u{1160}' | '\u{180e}'
        | '\u{3164}' | '\u{feff}' | '\u{ffa0}' => true,
        '\u{200b}'..='\u{200f}'
        | '\u{2028}'..='\u{202e}'
        | '\u{2060}'..='\u{206f}'
        | '\u{fe00}'..='\u{fe0d}' => true,
        _ => ('\u{e0000}'..='\u{e0fff}').contains(&character),
    };
    [' '].into_iter().chain(text.chars()).zip(text.chars()).any(is_hidden)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn ordinary_source_is_not_flagged() {
        for path in [
            "src/main.rs",
            "README.md",
            "src/hooks/useThing.ts",
            "head/a.c",
            "docs/configure/x.md",
            "app/config.js",
            "tests/test_x.py",
        ] {
            assert!(!has_auto_run_name(path.as_ref()), "{path}");
        }
        for line in ["\u{feff}plain", "👨\u{200d}👩 ❤\u{fe0f} 1\u{fe0f}\u{20e3}", "می\u{200c}روم"]
        {
            assert!(!has_invisible(strip_bom(line.as_bytes())), "{line}");
        }
    }

    #[test]
    fn hidden_text_is_seen() {
        for line in [
            "a\u{202e}b",
            "a\u{200b}",
            "a\u{200d}b",
            "x\u{e0041}",
            "a\u{feff}",
            "\u{3164}",
            "❤\u{fe0f}\u{fe0f}",
        ] {
            assert!(has_invisible(strip_bom(line.as_bytes())), "{line:?}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn neither_depth_nor_case_hides_a_name(
            above in "([a-z]{1,3}/){0,3}",
            name in r"(?i)(\.husky/x|\.envrc|\.github/workflows/a|\.vscode/tasks\.json|\.cursor/r|\.claude/s|\.mcp\.json|makefile|build\.rs|agents\.md)\.?",
        ) {
            prop_assert!(has_auto_run_name((above + &name).as_ref()));
        }
    }
}
