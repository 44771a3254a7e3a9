//! A repository's settings, cut down to those that shape `git status` and `git commit`.
//!
//! The keys are an allowlist, because credentials hide in too many keys to list: helpers, extra headers, `insteadOf`,
//! proxies and aliases.

use std::collections::BTreeSet;
use std::fmt::Write;

use crate::policy::secrets::without_login;

/// The keys that go into a sandbox. `*` stands for a subsection.
#[rustfmt::skip]
const KEPT: [&str; 30] = [
    "core.repositoryformatversion", "core.filemode", "core.autocrlf", "core.eol", "core.safecrlf",
    "core.symlinks", "core.quotepath", "core.sparsecheckout", "core.sparsecheckoutcone", "index.sparse",
    "extensions.objectformat", "extensions.partialclone", "status.showuntrackedfiles",
    "user.name", "user.email",
    "remote.*.url", "remote.*.pushurl", "remote.*.fetch", "remote.*.promisor", "remote.*.partialclonefilter",
    "branch.*.remote", "branch.*.merge", "submodule.*.url", "submodule.*.active", "submodule.*.ignore",
    "submodule.active", "filter.lfs.clean", "filter.lfs.smudge", "filter.lfs.process", "filter.lfs.required",
];

/// The beginnings of those keys that are about the whole repository, and would be wrong for one folder of it.
#[rustfmt::skip]
const OF_WHOLE_REPOSITORY: [&str; 6] = [
    "remote.", "branch.", "submodule.", "core.sparsecheckout", "index.sparse", "extensions.partialclone",
];

/// Besides any word with `crypt` in it, these mark a filter that keeps a file's text out of commits.
#[rustfmt::skip]
const ENCRYPTING: [&str; 15] = [
    "sops", "age", "rage", "agenix", "gpg", "gpg2", "pgp", "openssl", "vault", "secret", "secrets", "strongbox",
    "redact", "ejson", "seal",
];

/// Keys and values, from every scope, in the order that git applies them.
pub struct GitConfig(Vec<(String, String)>);

impl GitConfig {
    /// Reads the output of `git config --list -z`.
    pub fn parse(listing: &[u8]) -> Self {
        let listing = String::from_utf8_lossy(listing);
        let entries =
            listing.split_terminator('\0').map(|entry| entry.split_once('\n').unwrap_or((entry, "true")));
        Self(entries.map(|(key, value)| (key.into(), value.into())).collect())
    }

    pub fn entries(&self) -> &[(String, String)] {
        &self.0
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.iter().rfind(|(found, _)| found == key).map(|(_, value)| value.as_str())
    }

    pub fn ignores_case(&self) -> bool {
        self.is_true("core.ignorecase")
    }

    pub fn is_true(&self, key: &str) -> bool {
        self.get(key).is_some() && !self.is_false(key)
    }

    pub fn is_false(&self, key: &str) -> bool {
        self.get(key).is_some_and(|value| {
            ["false", "no", "off", "0", ""].iter().any(|word| value.eq_ignore_ascii_case(word))
        })
    }

    pub fn is_partial_clone(&self) -> bool {
        self.get("extensions.partialclone").is_some()
            || self.of_remotes(".promisor").any(|value| value != "false")
    }

    /// Returns whether the repository is a partial clone that is not known to leave out only blobs.
    pub fn may_lack_trees(&self) -> bool {
        let filters = Vec::from_iter(self.of_remotes(".partialclonefilter"));
        self.is_partial_clone()
            && (filters.is_empty() || filters.iter().any(|filter| !filter.starts_with("blob:")))
    }

    fn of_remotes<'a>(&'a self, ending: &'a str) -> impl Iterator<Item = &'a str> {
        let entries =
            self.0.iter().filter(move |(key, _)| key.starts_with("remote.") && key.ends_with(ending));
        entries.map(|(_, value)| value.as_str())
    }

    /// Returns the settings without which git cannot read the repository's objects.
    pub fn object_format(&self) -> String {
        self.sanitized_where(|key| ["core.repositoryformatversion", "extensions.objectformat"].contains(&key))
    }

    pub fn sanitized_for_subfolder(&self) -> String {
        self.sanitized_where(|key| !OF_WHOLE_REPOSITORY.iter().any(|start| key.starts_with(start)))
    }

    pub fn sanitized(&self) -> String {
        self.sanitized_where(|_| true)
    }

    /// Returns the settings that keep a plain `git fetch` and `git push` as they are when a remote is added. Git takes
    /// a repository's only remote for the default, and `origin` if there are several.
    pub fn default_remote(&self) -> String {
        let names = self.0.iter().filter_map(|(key, _)| key.strip_prefix("remote.")?.strip_suffix(".url"));
        match Vec::from_iter(BTreeSet::from_iter(names))[..] {
            [name] if name != "origin" && !name.contains("://") => {
                format!("[fetch]\n\tall = true\n[remote]\n\tpushDefault = {}\n", quoted(name))
            }
            _ => String::new(),
        }
    }

    /// Returns settings that replace each encrypting filter with a filter that fails. With no filter, git would commit
    /// such files in the clear. A locked clone has no settings for its filter, so the names that its attributes use
    /// count too.
    pub fn failing_filters<'a>(&'a self, in_attributes: impl IntoIterator<Item = &'a str>) -> String {
        const REFUSAL: &str = "echo %f must be encrypted, so only the user can commit it. Add the other files by name. If git tracks this one, first run: git update-index --skip-worktree %f >&2; false";
        let names =
            self.0.iter().filter_map(|(key, _)| Some(key.strip_prefix("filter.")?.rsplit_once('.')?.0));
        let names = names.chain(in_attributes);
        let mut text = String::new();
        for name in BTreeSet::from_iter(names).into_iter().filter(|name| encrypts(name, Some(self))) {
            let name = quoted(name);
            let clean = quoted(REFUSAL);
            let _ = writeln!(text, "[filter {name}]\n\tclean = {clean}\n\tsmudge = cat\n\trequired = true");
        }
        text
    }

    fn sanitized_where(&self, is_wanted: impl Fn(&str) -> bool) -> String {
        let mut text = "[core]\n\tbare = false\n".to_owned();
        for (key, value) in self.0.iter().filter(|(key, _)| is_wanted(key)) {
            let Some((section, rest)) = key.split_once('.') else { continue };
            let (header, pattern, name) = match rest.rsplit_once('.') {
                Some((subsection, name)) => {
                    (format!("{section} {}", quoted(subsection)), format!("{section}.*.{name}"), name)
                }
                None => (section.to_owned(), key.clone(), rest),
            };
            // A remote may be named by its URL, in a key or in a value.
            if (KEPT.contains(&pattern.as_str()) || KEPT.contains(&key.as_str())) && !key.contains("://") {
                let _ = writeln!(text, "[{header}]\n\t{name} = {}", quoted(&without_login(value)));
            }
        }
        text
    }
}

/// Returns whether a filter encrypts, judged by the filter's name and by the commands that the settings give it.
pub fn encrypts(filter: &str, config: Option<&GitConfig>) -> bool {
    let commands = ["clean", "smudge", "process"].map(|key| config?.get(&format!("filter.{filter}.{key}")));
    let arguments = commands.into_iter().flatten().flat_map(str::split_whitespace);
    // The folders on the way to a program say nothing of it.
    let names = arguments.filter_map(|argument| argument.rsplit('/').next()).chain([filter]);
    let mut words = names.flat_map(|name| name.split(|c: char| !c.is_ascii_alphanumeric()));
    words.any(|word| {
        let word = word.to_ascii_lowercase();
        word.contains("crypt") || ENCRYPTING.contains(&word.as_str())
    })
}

fn quoted(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn sanitized(entries: &[(&str, &str)]) -> String {
        let listing: String = entries.iter().map(|(key, value)| format!("{key}\n{value}\0")).collect();
        GitConfig::parse(listing.as_bytes()).sanitized()
    }

    #[test]
    fn harmless_settings_stay_as_they_are() {
        let text = sanitized(&[("remote.a.b.url", "ssh://git@example.com/r"), ("user.name", "A \"B\"\n[x]")]);
        assert!(text.contains("[remote \"a.b\"]\n\turl = \"ssh://git@example.com/r\""), "{text}");
        assert!(text.contains(r#"name = "A \"B\"\n[x]""#), "{text}");
    }

    #[test]
    fn a_filter_encrypts_by_its_name_or_by_its_command() {
        let config = GitConfig::parse(
            b"filter.a.clean\n/bin/sops -e /dev/stdin\0filter.strip.clean\n/crypto/bin/python -m nbstripout\0",
        );
        let filters = ["git-crypt-team", "crypt", "git-agecrypt", "a", "strip", "lfs", "image"];
        assert_eq!(
            filters.map(|name| encrypts(name, Some(&config))),
            [true, true, true, true, false, false, false]
        );
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_token_survives_wherever_it_stood(token in "TOKEN[a-zA-Z0-9_/@:%]{0,12}", user in "|[a-z]{1,4}:") {
            let url = format!("https://{user}{token}@example.com/r.git");
            let text = sanitized(&[
                ("remote.origin.url", &url),
                ("remote.origin.pushurl", "https://example.com/r?key=TOKEN"),
                ("branch.main.remote", &url),
                ("submodule.s.url", &url),
                (&format!("remote.{url}.promisor"), "true"),
                (&format!("url.{url}.insteadof"), "https://example.com"),
                ("http.https://example.com/.extraheader", &token),
                ("credential.helper", &token),
                ("core.sshcommand", &token),
            ]);
            prop_assert!(!text.contains("TOKEN"), "{}", text);
            prop_assert!(text.contains("url = \"https://example.com/r.git\""), "{}", text);
        }
    }
}
