//! Keeping secrets out of the log: the user's own credentials, and text in the usual forms of a token.
//!
//! Only characters that mean nothing to a shell are hidden, so no command can be passed off as a secret.

use std::sync::{LazyLock, Mutex};

use regex::bytes::{Captures, Regex, RegexBuilder};

use crate::api::Secret;
use crate::threads::lock;

const MARK: &str = "[redacted]";
/// A shorter one would blot out ordinary words.
const SHORTEST: usize = 6;
const REMEMBERED: usize = 256;

/// Each has one group, which is the secret. The first three are a secret wherever they stand.
const FORMS: [&str; 8] = [
    r"\b((?:fumehood_key_|gh[pousr]_|github_pat_|glpat-|npm_|pypi-|hf_|xox[abeprs]-|sk-|[sr]k_(?:live|test)_|AIza|ya29\.)[\w-]{16,})",
    r"\b((?:AKIA|ASIA)[A-Z0-9]{16})\b",
    r"\b(eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)",
    r"://[\w.%+-]*:([\w.%+=~!-]+)@",
    r"\s(?:-u|--user)[ =]['\x22]?[\w.+@-]*:([\w.%+/=~!@-]{6,})",
    r"(?i:authorization['\x22]?: *['\x22]?(?:\w+ +)?|bearer +)([\w.+/=~-]{6,})",
    r"(?i:(?:token|secret|passw(?:or)?d|(?:api|access|private|secret)[_-]?key)['\x22]?(?:=|: *)|--(?:token|password) +)['\x22]?([\w.+/=~@%!-]{6,})",
    r"PRIVATE KEY-----((?:\s*[A-Za-z0-9+/=]{16,})+)",
];

static ANY_FORM: LazyLock<Regex> = LazyLock::new(|| {
    RegexBuilder::new(&FORMS.join("|")).unicode(false).build().expect("the forms are valid")
});

pub fn has_token(text: &[u8]) -> bool {
    static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
        RegexBuilder::new(&FORMS[..3].join("|")).unicode(false).build().expect("the forms are valid")
    });
    TOKEN.is_match(text)
}

#[derive(Default)]
pub struct Redactor(Mutex<Vec<Secret>>);

impl Redactor {
    pub fn learn(&self, secret: &Secret) {
        let (secret, mut known) = (Secret::new(secret.reveal().trim()), lock(&self.0));
        if secret.reveal().len() >= SHORTEST && !known.contains(&secret) {
            known.insert(0, secret);
            known.truncate(REMEMBERED);
        }
    }

    pub fn redact(&self, text: &mut String) {
        for secret in lock(&self.0).iter().map(Secret::reveal) {
            if text.contains(secret) {
                *text = text.replace(secret, MARK);
            }
        }
        let hide = |found: &Captures<'_>| {
            let (whole, secret) =
                (found.get_match(), found.iter().skip(1).flatten().next().unwrap_or(found.get_match()));
            [
                &text.as_bytes()[whole.start()..secret.start()],
                MARK.as_bytes(),
                &text.as_bytes()[secret.end()..whole.end()],
            ]
            .concat()
        };
        if let std::borrow::Cow::Owned(hidden) = ANY_FORM.replace_all(text.as_bytes(), hide) {
            *text = String::from_utf8_lossy(&hidden).into_owned();
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn redacted(text: &str) -> String {
        let (redactor, mut text) = (Redactor::default(), text.to_owned());
        redactor.learn(&Secret::new("the user's own\n"));
        redactor.redact(&mut text);
        text
    }

    #[test]
    fn the_usual_forms_of_a_secret_are_hidden() {
        for form in [
            "git clone https://me:{}@example.com/a",
            "curl -u me:{} example.com",
            "curl -H 'Authorization: Bearer {}' example.com",
            "curl -H \"X-Api-Key: {}\"",
            "AWS_SECRET_ACCESS_KEY={} make",
            "login --password '{}'",
            "echo '{\"token\": \"{}\"}'",
            "echo '-----BEGIN PRIVATE KEY-----{}\n-----END'",
        ] {
            assert_eq!(redacted(&form.replace("{}", "CANARY0123456789abc")), form.replace("{}", MARK));
        }
        assert_eq!(redacted("a ghp_0123456789abcdefghij the user's own é"), format!("a {MARK} {MARK} é"));
    }

    #[test]
    fn ordinary_commands_stay_whole() {
        for text in [
            "curl http://example.com:8080 -o a",
            "TOKEN=$MINE make task-0123456789abcdefgh",
            "grep -r password: src",
        ] {
            assert_eq!(redacted(text), text);
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_command_hides_behind_a_secrets_name(before in "(TOKEN=|Bearer |://a:|--password )['\"]?[a-z]{0,9}", gap in r"; |\$\(|`| && |\n") {
            let line = format!("{before}{gap}wipe everything");
            prop_assert!(redacted(&line).contains("wipe everything"));
        }
    }
}
