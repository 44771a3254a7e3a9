//! Holds the SSH remotes that one sandbox may use, and writes the settings that lead its git to the proxy for them.

use std::fmt::Write;

use percent_encoding::{AsciiSet, percent_decode_str, utf8_percent_encode};

use super::program::{self, SshProgram};
use super::service::Service;
use super::url::SshUrl;
use crate::api::{self, Error, Result};
use crate::gate::RequestContext;
use crate::workspace::remotes::{Remote, Remotes};

/// The proxy answers for this name itself. No name server has it.
pub const PROXY_HOST: &str = "ssh.fumehood.invalid";
/// The characters that are percent-encoded in a URL's path.
pub const ENCODED_IN_PATH: &AsciiSet = &program::ENCODED.remove(b'/').remove(b':').remove(b'@').remove(b'+');
const MAX_REMOTES: usize = 1000;

#[derive(Default)]
pub struct SshRemotes {
    remotes: Vec<SshRemote>,
    /// The settings for the sandbox's git. They are empty if there is no SSH remote.
    pub git_config: String,
    /// Says why some of the repository's SSH remotes cannot be used.
    pub warning: Option<String>,
}

struct SshRemote {
    /// The URL as the host's git would use it, without a slash at its end.
    name: String,
    takes_pushes: bool,
    program: SshProgram,
}

impl SshRemotes {
    /// A user of a shared server gets none, since the key is the operator's.
    pub fn new(Remotes { mut list, is_users_own }: Remotes, context: &RequestContext) -> Self {
        list.retain(|remote| {
            !remote.url_in_sandbox.is_empty() && !remote.url_in_sandbox.contains(char::is_control)
        });
        // Where the key is not to be used, an HTTPS URL that the host rewrites to SSH may still work as it is.
        let is_over_ssh = |remote: &Remote| {
            ssh_urls(remote).next().is_some()
                && (context.policy.network.uses_credentials
                    || SshUrl::parse(&remote.url_in_sandbox).is_some())
        };
        let (mut over_ssh, others): (Vec<_>, Vec<_>) = list.into_iter().partition(is_over_ssh);
        if over_ssh.is_empty() || context.project.is_remote() {
            return Self::default();
        } else if !is_users_own {
            let warning = "git cannot use the user's SSH key here, because this repository is not the project's own. The user can add its folder to workspace.roots";
            return Self { warning: Some(warning.into()), ..Self::default() };
        }
        let warning = (over_ssh.len() > MAX_REMOTES)
            .then(|| format!("git can reach only the first {MAX_REMOTES} of the project's SSH remotes"));
        over_ssh.truncate(MAX_REMOTES);
        let mut remotes = Vec::new();
        for remote in &over_ssh {
            remotes.extend(ssh_urls(remote).map(|(text, url, takes_pushes)| SshRemote {
                name: text.trim_end_matches('/').into(),
                takes_pushes,
                program: SshProgram::new(url, remote, context),
            }));
        }
        Self { remotes, git_config: git_config(&over_ssh, &others), warning }
    }

    /// Finds the remote that the path of a request to [`PROXY_HOST`] names.
    pub fn find(&self, path: &str, service: Service) -> Result<&SshProgram> {
        let name = percent_decode_str(path.trim_matches('/')).decode_utf8_lossy();
        let shown = api::quoted(&api::abridged(&name, 200));
        let mut named = self.remotes.iter().filter(|remote| remote.name == name).peekable();
        if named.peek().is_none() {
            return Err(Error::denied(format!(
                "{shown} is not one of the project's SSH remotes. The user can add it to their repository with `git remote add`, for the next sandbox"
            )));
        }
        let found = named.find(|remote| remote.takes_pushes || service == Service::Fetch);
        found.map(|remote| &remote.program).ok_or_else(|| {
            Error::denied(format!(
                "the user's repository only fetches from {shown}. Push to a remote that it pushes to"
            ))
        })
    }
}

/// Returns those of a remote's URLs that are for SSH, each with whether pushes go there.
fn ssh_urls(remote: &Remote) -> impl Iterator<Item = (&str, SshUrl, bool)> {
    let urls = [(Some(&remote.fetch_url), false), (remote.push_url.as_ref(), true)];
    urls.into_iter().filter_map(|(text, is_push)| Some((text?.as_str(), SshUrl::parse(text?)?, is_push)))
}

/// Git rewrites every URL that begins with a given one, by the longest match. So another remote whose URL begins with
/// that of an SSH remote is rewritten to itself.
fn git_config(over_ssh: &[Remote], others: &[Remote]) -> String {
    let is_shadowed =
        |other: &&Remote| over_ssh.iter().any(|one| other.url_in_sandbox.starts_with(&one.url_in_sandbox));
    let quoted = |text: &str| format!("\"{}\"", text.replace('\\', r"\\").replace('"', "\\\""));
    let mut text = String::new();
    for Remote { url_in_sandbox, fetch_url, push_url, .. } in
        over_ssh.iter().chain(others.iter().filter(is_shadowed))
    {
        for (key, url) in
            [("insteadOf", fetch_url), ("pushInsteadOf", push_url.as_ref().unwrap_or(fetch_url))]
        {
            let base = match SshUrl::parse(url) {
                Some(_) => format!("http://{PROXY_HOST}/{}", utf8_percent_encode(url, ENCODED_IN_PATH)),
                // What the host rewrites it to may hold a token.
                None => url_in_sandbox.clone(),
            };
            let _ = writeln!(text, "[url {}]\n\t{key} = {}", quoted(&base), quoted(url_in_sandbox));
        }
    }
    text
}
