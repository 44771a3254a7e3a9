//! Taking out of an event, or of a request for approval, all that must not be stored.

use super::Redactor;
use crate::api::audit::{Arguments, Event};
use crate::api::{Approval, Effect, Payload, Place};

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
                *diff = without_lines(diff);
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

/// A diff's headers, and the range of each hunk. Any line of a file may be a secret that has no known form.
fn without_lines(diff: &str) -> String {
    let mut is_in_hunk = false;
    let is_header = |line: &&str| {
        is_in_hunk = line.starts_with("@@") || is_in_hunk && !line.starts_with("diff ");
        !is_in_hunk || line.starts_with("@@")
    };
    diff.split_inclusive('\n').filter(is_header).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_diff_keeps_no_line_of_a_file() {
        let (head, next) =
            ("diff --git a/a b/a\n--- a/a\n+++ b/a\n@@ -1,2 +1,2 @@\n", "diff --git a/b b/b\n");
        let diff =
            format!("{head} context\n--- removed\n+@@ added\rdiff \n\\ No newline at end of file\n{next}");
        assert_eq!(without_lines(&diff), format!("{head}{next}"));
    }
}
