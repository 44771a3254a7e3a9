//! Lists the remotes of a workspace's repository and of its submodules, as the host's git would reach them.
//!
//! These remotes may be reached with the user's SSH key, and their settings name a program that runs on the host. So
//! they come only from settings that no sandbox can write: never from `.gitmodules`, or from just any nested repository.

use super::View;
use super::git::{FOLDER, Repository};
use super::git_config::GitConfig;
use crate::policy::secrets::without_login;

/// One URL in the host's settings.
#[derive(Debug, PartialEq)]
pub struct Remote {
    /// The URL as a sandbox's settings have it.
    pub url_in_sandbox: String,
    /// The URL after `insteadOf`.
    pub fetch_url: String,
    /// Where a push to this URL goes. There is none if the remote's `pushurl` leads elsewhere.
    pub push_url: Option<String>,
    /// The repository's `core.sshCommand`.
    pub ssh_command: Option<String>,
    /// The repository's `ssh.variant`.
    pub ssh_variant: Option<String>,
}

#[derive(Default)]
pub struct Remotes {
    pub list: Vec<Remote>,
    /// Whether the repository is one that the user has named, as a project or in `workspace.roots`, or is a worktree or
    /// a submodule of such a repository. A sandbox with a mount could have made any other.
    pub is_users_own: bool,
}

impl Remotes {
    /// A folder of a larger repository has no remotes, since a fetch would bring in the rest of that repository.
    pub fn of(view: &View) -> Self {
        let repositories = view.repositories();
        let Some((_, top)) = repositories.iter().find(|(path, _)| path.as_os_str().is_empty()) else {
            return Self::default();
        };
        let modules = top.own.join("modules");
        let submodules = repositories.iter().filter(|(_, inner)| inner.own.starts_with(&modules));
        let all: Vec<&Repository> =
            [&***top].into_iter().chain(submodules.map(|(_, inner)| &***inner)).collect();
        // A submodule's own settings come before what its parent says of it.
        let named = all.iter().flat_map(|repository| named_remotes(&repository.config));
        let of_submodules = all.iter().flat_map(|repository| submodule_remotes(&repository.config));
        let mut roots = view.source.roots.iter();
        Self {
            list: named.chain(of_submodules).collect(),
            is_users_own: roots.any(|root| *root == top.top || top.own.starts_with(root.join(FOLDER))),
        }
    }
}

fn named_remotes(config: &GitConfig) -> Vec<Remote> {
    let urls = values(config, "remote.", ".url").map(|(name, url)| {
        let has_push_url = config.get(&format!("remote.{name}.pushurl")).is_some();
        remote(config, url, (!has_push_url).then(|| push_url(config, url)))
    });
    let push_urls = values(config, "remote.", ".pushurl")
        .map(|(_, url)| remote(config, url, Some(fetch_url(config, url))));
    urls.chain(push_urls).collect()
}

/// Returns the URLs that `git submodule init` has copied to the settings. A push needs the submodule's own remote.
fn submodule_remotes(config: &GitConfig) -> Vec<Remote> {
    values(config, "submodule.", ".url").map(|(_, url)| remote(config, url, None)).collect()
}

fn remote(config: &GitConfig, url: &str, push_url: Option<String>) -> Remote {
    Remote {
        url_in_sandbox: without_login(url),
        fetch_url: fetch_url(config, url),
        push_url,
        ssh_command: config.get("core.sshcommand").map(Into::into),
        ssh_variant: config.get("ssh.variant").map(Into::into),
    }
}

fn fetch_url(config: &GitConfig, url: &str) -> String {
    rewritten(config, ".insteadof", url).unwrap_or_else(|| url.into())
}

fn push_url(config: &GitConfig, url: &str) -> String {
    rewritten(config, ".pushinsteadof", url).unwrap_or_else(|| fetch_url(config, url))
}

/// Applies the first of the longest prefixes that match, as git does.
fn rewritten(config: &GitConfig, ending: &str, url: &str) -> Option<String> {
    let matching =
        values(config, "url.", ending).filter_map(|(base, prefix)| Some((base, url.strip_prefix(prefix)?)));
    matching.min_by_key(|(_, rest)| rest.len()).map(|(base, rest)| format!("{base}{rest}"))
}

/// Returns the subsection and the value of each key that has this start and this ending.
fn values<'a>(
    config: &'a GitConfig,
    start: &'a str,
    ending: &'a str,
) -> impl Iterator<Item = (&'a str, &'a str)> {
    config.entries().iter().filter_map(move |(key, value)| {
        Some((key.strip_prefix(start)?.strip_suffix(ending)?, value.as_str()))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_are_rewritten_as_git_rewrites_them() {
        let config = GitConfig::parse(
            b"url.short:.insteadof\nhttps://example.com/\0url.long:.insteadof\nhttps://example.com/team/\0\
            url.push:.pushinsteadof\nhttps://example.com/\0remote.a.url\nhttps://example.com/team/a\0\
            remote.b.url\nhttps://example.com/b\0remote.b.pushurl\nhttps://example.com/fork\0",
        );
        let remotes = named_remotes(&config);
        let urls = Vec::from_iter(remotes.iter().map(|one| (&*one.fetch_url, one.push_url.as_deref())));
        assert_eq!(
            urls,
            [("long:a", Some("push:team/a")), ("short:b", None), ("short:fork", Some("short:fork"))]
        );
    }
}
