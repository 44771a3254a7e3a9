//! Asks a sandbox's own git about its repository, and has it take the user's commits. Every answer is the sandbox's word.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::copy::WorkingCopy;
use super::fetch::FetchedFile;
use super::git_state::Head;
use super::guest_files::SCRIPT_TIMEOUT;
use crate::api::{Error, Result, shell_word};
use crate::wire::{Child, SPOOL_FOLDER};
use crate::workspace::commits::Id;
use crate::workspace::{Blob, Leaf, is_plain_name};

/// The most bytes of a list of paths or commits.
const MAX_LIST: u64 = 16 << 20;
/// The start of each script. No hook of the agent's runs, and no commit is swapped for another.
const PRELUDE: &str = r#"command -v git >/dev/null || { echo "the sandbox has no git" >&2; exit 1; }
export GIT_DIR=.git GIT_WORK_TREE=. GIT_NO_REPLACE_OBJECTS=1 GIT_LITERAL_PATHSPECS=1
g() { git -c core.hooksPath=/dev/null -c core.fsmonitor= -c gc.auto=0 "$@"; }
"#;
/// Git runs the filter of a file that is as new as the index. An encrypting filter always fails here, which must not stop git.
const WITH_OPTIONAL_FILTERS: &str = r#"export GIT_CONFIG_PARAMETERS="$(g config --name-only --get-regexp '^filter\..*\.required$' | sed "s/.*/'&=false'/" | tr '\n' ' ')"
"#;
#[rustfmt::skip]
const OPERATIONS: [&str; 6] = ["rebase-merge", "rebase-apply", "MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD", "BISECT_START"];

/// Where the sandbox's `HEAD` meets the user's branch.
pub struct Meeting {
    /// The newest commit in `HEAD` that the branch has, or had at the sandbox's base.
    pub with_either: Option<Id>,
    /// The newest commit in `HEAD` that the branch has now.
    pub with_tip: Option<Id>,
}

/// Returns the ref under which the sandbox has a branch of the user's. Git also takes it without `refs/`.
pub fn host_ref(branch: Option<&str>) -> String {
    format!("refs/host/{}", branch.unwrap_or("HEAD"))
}

/// Returns a script that moves the checked-out branch and the index from one commit to another, and leaves the files alone.
/// What is staged stays, unless the move changes that very file.
pub fn move_head_script(from: Id, to: Id) -> String {
    format!(
        r#"{WITH_OPTIONAL_FILTERS}test "$(g rev-parse HEAD)" = {from} || exit
        g read-tree -i -m {from} {to} 2>/dev/null ||
            g diff-tree -r -z --name-only --no-renames {from} {to} | g reset --quiet {to} --pathspec-from-file=- --pathspec-file-nul || exit
        g update-ref -m "the user's commits" HEAD {to} {from} || exit
        test "$(g config --bool core.sparseCheckout)" != true || g sparse-checkout reapply; :"#
    )
}

pub struct GuestGit<'a>(pub &'a WorkingCopy);

impl GuestGit<'_> {
    async fn output(&self, script: &str, input: impl Into<Vec<u8>>, limit: u64) -> Result<Blob> {
        let mut writer = self.0.folders.mirrors.blob_writer();
        let mut output = Blob::of([]);
        let keep = |bytes: &[u8]| {
            if output.size() + bytes.len() as u64 > limit {
                return Err(Error::limit(format!(
                    "the sandbox's git answered with over {} MiB",
                    limit >> 20
                )));
            }
            writer.extend(&mut output, bytes)
        };
        self.0
            .files
            .guest
            .stream_internal(&format!("{PRELUDE}{script}"), input.into(), SCRIPT_TIMEOUT, keep)
            .await?;
        Ok(output)
    }

    pub async fn text(&self, script: &str, input: impl Into<Vec<u8>>) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.output(script, input, MAX_LIST).await?.read_start()?).into())
    }

    async fn paths(&self, script: &str) -> Result<Vec<PathBuf>> {
        let listing = self.output(script, "", MAX_LIST).await?.read_start()?;
        let is_plain = |path: &&[u8]| {
            path.split(|&byte| byte == b'/').all(|name| is_plain_name(name) && name != b".git")
        };
        Ok(listing
            .split(|&byte| byte == 0)
            .filter(is_plain)
            .map(|path| OsStr::from_bytes(path).into())
            .collect())
    }

    /// Runs a script that changes the repository, and puts it in the recording.
    pub async fn change(&self, script: &str) -> Result<()> {
        self.0.files.run(format!("{PRELUDE}{script}")).await
    }

    pub async fn head(&self) -> Result<Head> {
        let mut fetcher = self.0.fetcher();
        let listing = fetcher.list(&[".git".as_ref()]).await?.pop().flatten().unwrap_or_default();
        let listing = HashMap::<OsString, Child>::from_iter(listing);
        let has = |name: &str| listing.contains_key(OsStr::new(name));
        if !has("HEAD") {
            return Ok(Head::default());
        }
        let mut read = async |name: &str| match fetcher.fetch(&[Path::new(".git").join(name)]).await?.pop() {
            Some(FetchedFile::Leaf { leaf, .. }) => {
                Ok(Some(String::from_utf8_lossy(&leaf.content.read_start()?).trim().to_owned()))
            }
            _ => Result::Ok(None),
        };
        let text = read("HEAD").await?.unwrap_or_default();
        let branch = text.strip_prefix("ref: ").filter(|name| name.starts_with("refs/") && name.len() < 1000);
        let id = match branch {
            _ if has("reftable") => self
                .text("g rev-parse --quiet --verify HEAD; :", "")
                .await
                .map(|id| Some(id.trim().into()))?,
            Some(name) => match read(name).await? {
                None => read("packed-refs").await?.and_then(|refs| {
                    refs.lines().find_map(|line| Some(line.strip_suffix(name)?.strip_suffix(' ')?.to_owned()))
                }),
                found => found,
            },
            None => Some(text.clone()),
        };
        Ok(Head {
            commit: id.and_then(Id::parse),
            branch: branch.map(String::from),
            is_in_operation: OPERATIONS.into_iter().any(has),
            index: if let Some(Child::Leaf(stamp)) = listing.get(OsStr::new("index")) {
                Some(*stamp)
            } else {
                None
            },
        })
    }

    /// Packs what these lines for `git rev-list` select.
    pub async fn pack(&self, revisions: String) -> Result<Blob> {
        let script = "(set -o pipefail) 2>/dev/null && set -o pipefail
            g rev-list --objects --ignore-missing --missing=allow-any --stdin | g pack-objects --quiet --stdout --delta-base-offset --compression=1";
        self.output(script, revisions, self.0.files.guest.disk_bytes()).await
    }

    /// Returns the commits of the sandbox's remote-tracking refs, without those that the lines leave out.
    pub async fn published(&self, known: &str) -> Result<Vec<Id>> {
        let listing = self
            .text(
                "g rev-list --ignore-missing --missing=allow-any --max-count=100000 --remotes --stdin",
                known,
            )
            .await?;
        Ok(listing.lines().filter_map(Id::parse).collect())
    }

    /// Returns the files that the index has and a commit lacks.
    pub async fn added_since(&self, commit: Option<Id>) -> Result<Vec<PathBuf>> {
        match commit {
            Some(id) => {
                self.paths(&format!("g diff-index --cached --name-only --no-renames --diff-filter=A -z {id}"))
                    .await
            }
            None => self.paths("g ls-files -z").await,
        }
    }

    /// Returns the tracked files that may differ from `HEAD`.
    pub async fn uncommitted(&self) -> Result<Vec<PathBuf>> {
        let list = "g diff-index --name-only --no-renames --ignore-submodules=all -z HEAD --";
        self.paths(&format!("{WITH_OPTIONAL_FILTERS}{list}")).await
    }

    /// Returns these files as a checkout of `HEAD` would write them.
    pub async fn committed_versions(&self, paths: &[PathBuf]) -> Result<Vec<Option<Leaf>>> {
        let folder = Path::new(SPOOL_FOLDER).join("head");
        let place = shell_word(&folder.to_string_lossy());
        let script = format!(
            "rm -rf {place} && mkdir -p {place} && export GIT_INDEX_FILE={place}/index && g read-tree HEAD || exit
            g checkout-index --quiet --force --prefix={place}/files/ -z --stdin; :"
        );
        let names =
            Vec::from_iter(paths.iter().flat_map(|path| [path.as_os_str().as_bytes(), b"\0"].concat()));
        self.text(&script, names).await?;
        let found = self
            .0
            .fetcher()
            .fetch(&Vec::from_iter(paths.iter().map(|path| folder.join("files").join(path))))
            .await?;
        self.text(&format!("rm -rf {place}"), "").await?;
        Ok(found
            .into_iter()
            .map(|file| if let FetchedFile::Leaf { leaf, .. } = file { Some(leaf) } else { None })
            .collect())
    }

    /// Adds the packs `.git/kept-*.pack`, and returns whether the repository has all of the commits below `tip`. If not, the
    /// packs are taken out again.
    pub async fn add_kept_packs(&self, tip: Id) -> Result<bool> {
        let script = format!(
            r#"for pack in .git/kept-*.pack; do added="$added $(g index-pack --stdin <"$pack")" && rm "$pack" || exit; done
            g rev-list --quiet {tip} --not --all 2>/dev/null || for name in $added; do rm -f ".git/objects/pack/pack-$name".*; done"#
        );
        self.change(&script).await?;
        Ok(self.text(&format!("g rev-list --quiet {tip} --not --all"), "").await.is_ok())
    }

    pub async fn meeting(&self, head: Id, tip: Id, base: Id) -> Result<Meeting> {
        let script =
            format!(r#"echo "$(g merge-base {head} {tip} {base})"; echo "$(g merge-base {head} {tip})""#);
        let answer = self.text(&script, "").await?;
        let mut ids = answer.lines().map(Id::parse);
        Ok(Meeting { with_either: ids.next().flatten(), with_tip: ids.next().flatten() })
    }

    pub async fn move_head(&self, from: Id, to: Id) -> Result<()> {
        self.change(&move_head_script(from, to)).await
    }
}
