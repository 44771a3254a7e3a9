//! Taking out of an event, or of a request for approval, all that must not be stored.

use std::collections::HashSet;
use std::sync::LazyLock;

use regex::bytes::{Captures, Regex};

use super::Redactor;
use crate::api::audit::{Arguments, Event};
use crate::api::{Approval, Effect, Payload, Place};
use crate::policy::secret_text::REDACTED;

/// One project's view of the redactor.
pub struct Sanitizer<'a> {
    pub redactor: &'a Redactor,
    pub project: &'a str,
}

impl Sanitizer<'_> {
    pub fn event(&self, event: &mut Event) {
        match event {
            Event::Call { arguments, refusal, .. } => {
                self.arguments(arguments);
                self.texts(refusal);
            }
            Event::Applied { diff, .. } => {
                *diff = only_additions(diff);
                self.texts([diff]);
            }
            Event::Failed { error: text, .. }
            | Event::Lost { cause: text }
            | Event::Ended { cause: text, .. }
            | Event::Undelivered { cause: text, .. } => self.texts([text]),
            Event::Exited { reported, .. } => self.texts(&mut reported.processes),
            Event::Synced { paths, .. } | Event::Flagged { paths } => self.texts(paths),
            Event::Traffic { host, .. } => self.host(host),
            Event::ApprovalRequested { effects, reason, .. } => {
                effects.iter_mut().for_each(|effect| self.effect(effect));
                self.texts(reason);
            }
            Event::Started { .. }
            | Event::Kept { .. }
            | Event::ApprovalGranted { .. }
            | Event::ApprovalDenied { .. }
            | Event::ApprovalExpired { .. }
            | Event::Trusted { .. }
            | Event::Recovered { .. }
            | Event::Unanchored => {}
        }
    }

    /// For the copy that a later daemon reads. A sandbox's request cannot be answered then, so it keeps no more than
    /// the log does. Any other still has to show what it is for.
    pub fn approval(&self, Approval { sandbox_id, effects, reason, .. }: &mut Approval) {
        self.texts(reason);
        for effect in effects {
            match effect {
                _ if sandbox_id.is_some() => self.effect(effect),
                Effect::Call { details, .. } => self.texts(details),
                Effect::Apply { files, .. } => self.texts(files.iter_mut().flat_map(|(_, lines)| lines)),
                _ => {}
            }
        }
    }

    fn texts<'t>(&self, texts: impl IntoIterator<Item = &'t mut String>) {
        texts.into_iter().for_each(|text| self.redactor.redact(self.project, text));
    }

    fn arguments(
        &self,
        Arguments { command, cwd, path, url_path, source, method, host, .. }: &mut Arguments,
    ) {
        self.texts([command, cwd, path, url_path, source, method].into_iter().flatten());
        host.iter_mut().for_each(|host| self.host(host));
    }

    /// A domain or an address always stays, so that no variable can hide where a sandbox sent something.
    fn host(&self, host: &mut String) {
        let end = match host.rmatch_indices('.').nth(1) {
            _ if host.contains(':') || host.parse::<std::net::Ipv4Addr>().is_ok() => return,
            Some((end, _)) => end,
            None if host.contains('.') => return,
            None => host.len(),
        };
        let mut labels = host[..end].to_owned();
        self.texts([&mut labels]);
        host.replace_range(..end, &labels);
    }

    fn place(&self, place: &mut Place) {
        let Ok(mut url) = url::Url::parse(place) else { return };
        let mut path = url.path().to_owned();
        self.texts([&mut path]);
        url.set_path(&path);
        if let Ok(redacted) = url.as_str().parse() {
            *place = redacted;
        }
    }

    fn effect(&self, effect: &mut Effect) {
        match effect {
            Effect::Request { url, query, body, .. } => {
                self.place(url);
                *query = None;
                if let Some(Payload::Whole { beginning, .. }) = body {
                    *beginning = None;
                }
            }
            Effect::Push { url, refs, options } => {
                self.place(url);
                self.texts(refs.iter_mut().map(|update| &mut update.name).chain(options));
            }
            Effect::Upload { url, version, files, .. } => {
                self.place(url);
                self.texts(files.iter_mut().chain(version));
            }
            Effect::Apply { files, .. } => {
                files.truncate(100);
                for (file, lines) in files {
                    lines.clear();
                    self.texts(file.from.iter_mut().chain([&mut file.path]));
                }
            }
            Effect::Call { subject, details, .. } => {
                details.clear();
                self.texts(subject);
            }
            Effect::Host { .. }
            | Effect::Folder { .. }
            | Effect::Image { .. }
            | Effect::Connection { .. }
            | Effect::Mount { .. } => {}
        }
    }
}

/// A diff's headers and its added lines. The other lines are the user's, and any of them may be a secret that has
/// no known form. So may a quoted string that an added line has from one of those.
fn only_additions(diff: &str) -> String {
    static STRING: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"(?-u)"([^"\n]*)"|'([^'\n]*)'"#).expect("the built-in pattern is valid")
    });
    fn content<'a>(found: &Captures<'a>) -> &'a [u8] {
        found.get(1).or(found.get(2)).map_or(&[], |content| content.as_bytes())
    }
    let mut is_in_hunk = false;
    let (kept, dropped): (String, String) = diff.split_inclusive('\n').partition(|line| {
        is_in_hunk = line.starts_with("@@") || is_in_hunk && !line.starts_with("diff ");
        !is_in_hunk || line.starts_with(['@', '+'])
    });
    let users =
        HashSet::<_>::from_iter(STRING.captures_iter(dropped.as_bytes()).map(|found| content(&found)));
    let hide = |found: &Captures<'_>| match content(found) {
        string if string.len() >= 4 && users.contains(string) => format!("\"{REDACTED}\"").into(),
        _ => found[0].to_vec(),
    };
    String::from_utf8_lossy(&STRING.replace_all(kept.as_bytes(), hide)).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_diff_keeps_nothing_of_the_users_own_text() {
        let (head, next) =
            ("diff --git a/a b/a\n--- a/a\n+++ b/a\n@@ -1,2 +1,2 @@\n", "diff --git a/b b/b\n");
        let diff =
            format!("{head} context\n--- log_in('mine')\n+sign_in(\"mine\", 'added')\n\\ No newline\n{next}");
        assert_eq!(only_additions(&diff), format!("{head}+sign_in(\"[redacted]\", 'added')\n{next}"));
    }
}
