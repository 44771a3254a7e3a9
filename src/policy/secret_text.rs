//! Finding the secrets that a command, a piece of code or a message spells out, by what stands before them.
//!
//! A secret ends where a shell's word does, and a substitution is never part of one. So no command is taken for a
//! secret just because it follows a secret's name.

use std::cell::OnceCell;
use std::ops::Range;
use std::sync::LazyLock;

use regex::bytes::{Match, Regex, RegexBuilder};

use super::secrets::is_secret_variable;

/// What stands in the place of a secret.
pub const REDACTED: &str = "[redacted]";
/// A shorter value is a secret only if its name or its place says so.
pub const SHORTEST_UNNAMED: usize = 6;

/// Each has one group, which is a secret wherever it stands.
const TOKENS: [&str; 3] = [
    r"\b((?:fumehood_key_|gh[pousr]_|github_pat_|glpat-|npm_|pypi-|hf_|xox[abeprs]-|sk-|[sr]k_(?:live|test)_|AIza|ya29\.)[\w-]{16,})",
    r"\b((?:AKIA|ASIA)[A-Z0-9]{16})\b",
    r"\b(eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)",
];

/// Each has one group, which is a secret because of what surrounds it.
const FORMS: [&str; 9] = [
    r"://[\w.%+@-]*:([^\s'\x22`/$(][^\s'\x22`/(]*)@",
    r"(?i:https?)://([\w.%+~-]{12,})(?::|:x-oauth-basic)?@",
    r"\w:([^\s'\x22`(:]+)@(?:tcp|unix)\(",
    r"(?i:authorization['\x22]?\]? *[:=,] *f?['\x22]?(?:\w+ +)?|bearer +)([\w.+/=~:-]{6,})",
    r"(?i:cookie): *([\w.-]+=[^\s'\x22`;$]+(?:; *[\w.-]+=[^\s'\x22`;$]*)*)",
    r"[?&](?i:key|sig|signature|x-amz-signature)=([\w.%+/=~-]{6,})",
    r"\bhooks\.slack\.com/services/([\w/]+)",
    r"\bmachine \S+\s+login \S+\s+password ([^\s'\x22`$\\]+)",
    r"PRIVATE KEY(?: BLOCK)?-----((?:(?:\s|\\n)*(?:[A-Za-z0-9+/=]{16,}|[\w-]+: [\w,-]+))+(?:(?:\s|\\n)+[A-Za-z0-9+/=]+)?)",
];

/// Each ends where a secret begins, which may be quoted.
const INTRODUCTIONS: [&str; 4] = [
    r"(?i:\bidentified +(?:with +\w+ +)?by +)",
    r"(?i:\b(?:user|role|with|login|encrypted) +(?:\S+ +)?password +)",
    r"(?i:auth) *[=(] *\(? *['\x22][^'\x22\n]*['\x22], *",
    r"\bhtpasswd +-\w*b\w* +(?:[^\s;&|]+ +){2}",
];

/// Programs or their commands, and their options that take a secret. An option that ends in `=` takes one only with no
/// space between, and one that ends in `:` takes a user's name first. The last row ends what `sshpass` began.
const PROGRAMS: [(&[&str], &[&str]); 12] = [
    (&["mysql*", "mariadb*", "mycli", "7z*", "rar", "unrar"], &["-p="]),
    (&["sshpass", "mongo*", "login", "twine", "cqlsh", "cypher-shell"], &["-p"]),
    (&["redis-*", "valkey-*", "keydb-*"], &["-a", "AUTH", "auth"]),
    (&["ldap*"], &["-w"]),
    (&["sqlcmd", "bcp", "mosquitto_*", "zip", "unzip", "ipmitool"], &["-P"]),
    (&["curl", "lftp"], &["-u:", "-U:", "--user:", "--proxy-user:", "-b", "--oauth2-bearer"]),
    (&["http", "https", "xh"], &["-a:"]),
    (&["smbclient", "rpcclient"], &["-U:"]),
    (&["openssl"], &["-k", "-K"]),
    (&["ssh-keygen"], &["-N", "-P"]),
    (&["secret"], &["--body", "-b"]),
    (&["ssh", "scp", "sftp", "rsync"], &[]),
];
const OPTIONS_OF_ANY_PROGRAM: [&str; 3] = ["--user:", "--proxy-user:", "-u:"];

#[derive(Debug, Clone, PartialEq)]
pub struct Found {
    pub range: Range<usize>,
    /// The variable or setting that it is the value of, or else `secret`.
    pub name: String,
}

fn compile(pattern: &str) -> Regex {
    RegexBuilder::new(pattern).unicode(false).build().expect("the pattern is valid")
}

pub fn has_token(text: &[u8]) -> bool {
    static TOKEN: LazyLock<Regex> = LazyLock::new(|| compile(&TOKENS.join("|")));
    TOKEN.is_match(text)
}

/// Whether a variable's value must be kept out of what is stored. Every value must, but a plain setting.
pub fn is_secret_value(name: &str, value: &str) -> bool {
    #[rustfmt::skip]
    const SETTINGS: [&str; 13] = [
        "TERM", "COLORTERM", "LANG", "LANGUAGE", "LC_ALL", "TZ", "SHELL", "EDITOR", "PAGER", "GIT_PAGER", "RUST_LOG",
        "NODE_OPTIONS", "DEBIAN_FRONTEND",
    ];
    let names_folders = ["PATH", "DIR", "HOME", "ROOT", "PWD"].iter().any(|end| name.ends_with(end))
        && value.starts_with(['/', '.', '~']);
    let is_harmless = value.len() < SHORTEST_UNNAMED || is_common_word(value) || SETTINGS.contains(&name);
    !(value.trim().is_empty() || is_switch(value) || names_folders)
        && (is_secret_variable(name) || !is_harmless)
}

fn is_switch(value: &str) -> bool {
    ["0", "1", "true", "false", "yes", "no", "on", "off", "none", "null", "nil", "undefined"]
        .iter()
        .any(|word| word.eq_ignore_ascii_case(value))
}

/// Hiding one of these everywhere would hide ordinary text, and protect nothing.
pub fn is_common_word(value: &str) -> bool {
    #[rustfmt::skip]
    const WORDS: [&str; 32] = [
        "production", "development", "staging", "test", "testing", "local", "release", "debug", "verbose", "warning",
        "default", "always", "enabled", "disabled", "localhost", "127.0.0.1", "0.0.0.0", "utf-8", "password", "pass",
        "secret", "token", "example", "admin", "root", "user", "postgres", "mysql", "redis", "string", "required", REDACTED,
    ];
    WORDS.iter().any(|word| word.eq_ignore_ascii_case(value))
}

/// Whether a name in running text, such as `DB_PASS` or `apiKey`, introduces a secret. `author`, `max_tokens` and
/// `TOKEN_FILE` do not.
fn names_secret(name: &str) -> bool {
    static WORD: LazyLock<Regex> = LazyLock::new(|| compile("[A-Z][a-z]+|[A-Z]+|[a-z]+"));
    #[rustfmt::skip]
    const ENDINGS: [&str; 17] = [
        "password", "passwd", "passphrase", "passcode", "secret", "token", "apikey", "secretkey", "accesskey", "storepass",
        "keypass", "sshpass", "dbpass", "requirepass", "masterauth", "credential", "credentials",
    ];
    #[rustfmt::skip]
    const DESCRIPTIONS: [&str; 22] = [
        "file", "path", "dir", "name", "id", "url", "stdin", "fd", "env", "type", "length", "size", "count", "limit",
        "ttl", "mode", "method", "user", "host", "helper", "command", "sock",
    ];
    const OTHER_KEYS: [&str; 8] =
        ["sort", "primary", "foreign", "cache", "public", "partition", "host", "recv"];
    let lower = |word: &[u8]| String::from_utf8_lossy(word).to_ascii_lowercase();
    let words = Vec::from_iter(WORD.find_iter(name.as_bytes()).map(|word| lower(word.as_bytes())));
    let has = |list: &[&str]| words.iter().any(|word| list.contains(&word.as_str()));
    let is_secret = |word: &String| match word.as_str() {
        "pass" | "pw" | "auth" | "pat" | "pin" | "salt" | "dsn" | "creds" => true,
        "pwd" => name != "PWD",
        "key" => (words.len() > 1 || name == "KEY") && !has(&OTHER_KEYS),
        word => ENDINGS.iter().any(|ending| word.ends_with(ending)),
    };
    words.iter().any(is_secret)
        && words.first().is_some_and(|first| !["no", "with", "ask", "skip"].contains(&first.as_str()))
        && words.last().is_some_and(|last| !DESCRIPTIONS.contains(&last.as_str()))
}

/// The secrets in the text. They are in no order, and may overlap.
pub fn find(text: &[u8]) -> Vec<Found> {
    let mut search = Search { text, open_quotes: OnceCell::new(), found: Vec::new() };
    search.forms();
    search.assignments();
    search.options();
    search.piped_passwords();
    search.found
}

/// Puts them in order, and joins those that overlap.
pub fn merged(mut found: Vec<Found>) -> Vec<Found> {
    found.sort_by_key(|one| (one.range.start, std::cmp::Reverse(one.range.end)));
    found.dedup_by(|next, kept| {
        let overlaps = next.range.start < kept.range.end;
        if overlaps {
            kept.range.end = kept.range.end.max(next.range.end);
        }
        overlaps
    });
    found
}

/// The text with something else in the place of each secret.
pub fn replace(text: &[u8], found: Vec<Found>, mut with: impl FnMut(&Found) -> String) -> Vec<u8> {
    let (mut result, mut done) = (Vec::with_capacity(text.len()), 0);
    for one in merged(found) {
        result.extend(&text[done..one.range.start]);
        result.extend(with(&one).bytes());
        done = one.range.end;
    }
    result.extend(&text[done..]);
    result
}

pub fn hide(text: &str, found: Vec<Found>) -> String {
    String::from_utf8_lossy(&replace(text.as_bytes(), found, |_| REDACTED.into())).into()
}

/// For a process that knows no variable's value. The daemon has a `Redactor`, which hides those too.
pub fn redacted(text: &str) -> String {
    hide(text, find(text.as_bytes()))
}

/// A parser's message, without the value that serde quotes in one and without any other secret.
pub fn without_values(message: &str) -> String {
    static VALUE: LazyLock<Regex> =
        LazyLock::new(|| compile(r"(?s)(invalid (?:type|value): [a-z ]+?) [\x22`].*[\x22`](, expected)"));
    redacted(&String::from_utf8_lossy(&VALUE.replace(message.as_bytes(), b"$1$2")))
}

struct Search<'a> {
    text: &'a [u8],
    /// For each byte, whether an odd number of `'` and of `"` stand before it on its line.
    open_quotes: OnceCell<Vec<[bool; 2]>>,
    found: Vec<Found>,
}

impl Search<'_> {
    fn add(&mut self, range: Range<usize>, name: &str) {
        if !range.is_empty() && !is_switch(&String::from_utf8_lossy(&self.text[range.clone()])) {
            self.found.push(Found { range, name: name.trim_start_matches('-').into() });
        }
    }

    fn forms(&mut self) {
        static FORM: LazyLock<Regex> = LazyLock::new(|| compile(&[&TOKENS[..], &FORMS].concat().join("|")));
        static INTRODUCTION: LazyLock<Regex> = LazyLock::new(|| compile(&INTRODUCTIONS.join("|")));
        for groups in FORM.captures_iter(self.text) {
            // `npm_config_ignore_scripts` only begins as a token does.
            let is_name = |token: Match<'_>| {
                !token.as_bytes().iter().any(|byte| byte.is_ascii_digit() || byte.is_ascii_uppercase())
            };
            if !groups.get(1).is_some_and(is_name) {
                groups.iter().skip(1).flatten().for_each(|secret| self.add(secret.range(), "secret"));
            }
        }
        let mut from = 0;
        while let Some(introduction) = INTRODUCTION.find_at(self.text, from) {
            let value = self.value_at(introduction.end());
            from = value.end;
            if value.start > introduction.end() || introduction.as_bytes().starts_with(b"htpasswd") {
                self.add(value, "secret");
            }
        }
    }

    /// `NAME=value`, `name: value`, `"name": "value"`, `env["NAME"] = "value"` and `set("NAME", "value")`.
    fn assignments(&mut self) {
        static ASSIGNMENT: LazyLock<Regex> = LazyLock::new(|| {
            let name = r"[\w.-]*(?i:pass|pw|secret|token|key|auth|cred|pat|pin|salt|dsn)[\w.-]*";
            compile(&format!(r"({name})(?:(=)|(?:\\?['\x22]\]?)?[ \t]*(?:=>|[:?]?=|:)[ \t]*|(['\x22], *))"))
        });
        let mut from = 0;
        while let Some(groups) = ASSIGNMENT.captures_at(self.text, from) {
            let (name, whole) = (String::from_utf8_lossy(&groups[1]), groups.get_match());
            from = whole.end();
            if !names_secret(&name) || matches!(self.text.get(from), Some(b'=' | b':')) {
                continue;
            }
            let value = self.value_at(from);
            let is_quoted = value.start > from;
            let is_expression = self.is_expression(&value);
            let is_secret = match (groups.get(2), groups.get(3)) {
                (Some(_), _) => is_quoted || !is_expression,
                (_, Some(_)) => is_quoted && self.text[..whole.start().saturating_sub(1)].ends_with(b"("),
                _ => is_quoted || !is_expression && value.len() >= SHORTEST_UNNAMED,
            };
            from = value.end;
            if is_secret {
                self.add(self.whole_if_argument(whole.start(), value), &name);
            }
        }
    }

    /// Whether a bare word is code: a call, an index, a field, or a variable that is passed on under its own name.
    fn is_expression(&self, value: &Range<usize>) -> bool {
        static FIELD: LazyLock<Regex> =
            LazyLock::new(|| compile(r"^(?:self|this|args|config|settings|process|os)\.[\w.]+$"));
        let (word, next) = (&self.text[value.clone()], self.text.get(value.end));
        let is_index = word.ends_with(b"[") || word.windows(2).any(|pair| matches!(pair, b"['" | b"[\""));
        let is_passed_on = matches!(next, Some(b')' | b',')) && names_secret(&String::from_utf8_lossy(word));
        next == Some(&b'(') || is_index || is_passed_on || FIELD.is_match(word)
    }

    /// In `-e "NAME=two words"` the value runs to the quote, and in `sh -c "NAME=word command"` it does not.
    fn whole_if_argument(&self, name_at: usize, value: Range<usize>) -> Range<usize> {
        let Some((b'\'' | b'"', before)) = self.text[..name_at].split_last() else { return value };
        let is_argument =
            [" -e ", "env ", "export ", "--build-arg "].iter().any(|word| before.ends_with(word.as_bytes()));
        let quoted = self.quoted_at(name_at - 1).filter(|_| is_argument && !value.is_empty());
        value.start..quoted.map_or(0, |(inside, _)| inside.end).max(value.end)
    }

    /// `--password value`, `config set NAME value`, and the options in [`PROGRAMS`].
    fn options(&mut self) {
        static WORD: LazyLock<Regex> = LazyLock::new(|| compile(r"\\\n|[;&|\n]|[^\s;&|'\x22`,()\[\]\\]+"));
        static GAP: LazyLock<Regex> =
            LazyLock::new(|| compile(r"^(?:['\x22],\s*|['\x22]?(?:[ \t]|\\\n)+|=)"));
        // The options of each program that the command has named so far, and the quotes that were open at the first.
        let (mut from, mut previous, mut options, mut quotes) = (0, "", Vec::new(), [false; 2]);
        while let Some(found) = WORD.find_at(self.text, from) {
            let word = str::from_utf8(found.as_bytes()).unwrap_or_default();
            let before = std::mem::replace(&mut previous, word);
            from = found.end();
            let option =
                options.iter().chain(&OPTIONS_OF_ANY_PROGRAM).copied().find(|option| is_option(word, option));
            let is_named = (word.starts_with('-') || before == "set") && !word.contains('=');
            let is_named = is_named && names_secret(word.rsplit(':').next().unwrap_or(word));
            let (start, name) = match option {
                _ if is_named => (found.end(), word),
                Some(option) => (found.start() + option.trim_end_matches(['=', ':']).len(), "secret"),
                None => {
                    let is_end =
                        || [";", "&", "|"].contains(&word) && self.quotes_at(found.start()) == quotes;
                    match options_of(word, before) {
                        Some([]) => options.clear(),
                        Some(more) if options.is_empty() => {
                            (options, quotes) = (more.into(), self.quotes_at(from - 1))
                        }
                        Some(more) if !options.contains(&more[0]) => options.extend(more),
                        None if !options.is_empty() && (word == "\n" || is_end()) => options.clear(),
                        _ => {}
                    }
                    continue;
                }
            };
            let kind = option.filter(|_| !is_named).and_then(|option| option.chars().last());
            let gap = GAP.find(&self.text[start..]).filter(|_| kind != Some('=') || self.opens_quote(start));
            let gap = gap.filter(|_| !self.opens_quote(start)).map_or(0, |gap| gap.end());
            let mut value = self.value_at(start + gap);
            let bytes = &self.text[value.clone()];
            if gap > 0 && value.start == start + gap && bytes.starts_with(b"-") {
                continue;
            }
            from = from.max(value.end);
            // A pair of ports or of ids, as `docker run` takes them.
            let is_pair = bytes.contains(&b':') && bytes.iter().all(|byte| b"0123456789:".contains(byte));
            if kind == Some(':') {
                let colon = bytes.iter().position(|byte| b":%,".contains(byte));
                let is_login = |colon: &usize| {
                    let is_known = option.is_some_and(|option| options.contains(&option));
                    (is_known || bytes[*colon] == b':' && bytes.len() - colon > SHORTEST_UNNAMED)
                        && !matches!(bytes.get(colon + 1), Some(b'/' | b'$'))
                };
                value.start = colon.filter(is_login).map_or(value.end, |colon| value.start + colon + 1);
            }
            if !is_pair {
                self.add(value, name);
            }
        }
    }

    /// `echo value | docker login --password-stdin`, and its like.
    fn piped_passwords(&mut self) {
        static PIPED: LazyLock<Regex> = LazyLock::new(|| {
            let reader =
                r"[^|;&\n]*(?:--password-stdin|--with-token|--passphrase-fd|\bsudo -S|\bchpasswd|\bpasswd)";
            compile(&format!(
                r"\b(?:echo|printf) +(?:-\w+ +|['\x22]?%s(?:\\n)?['\x22]? +)*([^|\n]{{1,2}})[^|\n]*\|{reader}"
            ))
        });
        for groups in PIPED.captures_iter(self.text) {
            let start = groups.get(1).map_or(0, |first| first.start());
            self.add(self.value_at(start), "secret");
        }
    }

    /// Whether the byte is a quote that begins a string, and not one that ends a string.
    fn opens_quote(&self, at: usize) -> bool {
        let Some(quote @ (b'\'' | b'"')) = self.text.get(at) else { return false };
        !self.quotes_at(at)[usize::from(*quote == b'"')]
    }

    fn quotes_at(&self, at: usize) -> [bool; 2] {
        let open = self.open_quotes.get_or_init(|| {
            let (mut open, mut is_escaped) = ([false; 2], false);
            let step = |byte: &u8| {
                let before = open;
                match byte {
                    b'\n' => open = [false; 2],
                    b'\'' if !is_escaped => open[0] ^= true,
                    b'"' if !is_escaped => open[1] ^= true,
                    _ => {}
                }
                is_escaped = *byte == b'\\' && !is_escaped;
                before
            };
            self.text.iter().map(step).collect()
        });
        open[at]
    }

    /// The inside of the string that begins here, and where the string ends. It stops short at a substitution.
    fn quoted_at(&self, at: usize) -> Option<(Range<usize>, usize)> {
        let is_escaped = self.text[at..].starts_with(b"\\\"");
        let quote = &self.text[at..self.text.len().min(at + 1 + usize::from(is_escaped))];
        if !is_escaped && !self.opens_quote(at) {
            return None;
        }
        let (start, mut end) = (at + quote.len(), at + quote.len());
        loop {
            match self.text.get(end..)? {
                rest if rest.starts_with(quote) => return Some((start..end, end + quote.len())),
                [] | [b'\n', ..] => return None,
                _ if quote == b"'" => end += 1,
                [b'$', b'(', ..] | [b'`', ..] => return Some((start..end, end)),
                [b'\\', ..] => end += 2,
                _ => end += 1,
            }
        }
    }

    /// The word that begins here, without its outer quotes. It is empty if the word only names a variable.
    fn value_at(&self, at: usize) -> Range<usize> {
        static VARIABLE: LazyLock<Regex> =
            LazyLock::new(|| compile(r"^(?:\$(?:[A-Za-z_]\w*|\{\w+\}|\d)?)+$"));
        let has_prefix = matches!(self.text[at..], [b'$' | b'b' | b'r', b'\'', ..] | [b'b' | b'r', b'"', ..]);
        let first = at + usize::from(has_prefix && self.opens_quote(at + 1));
        let (mut value, mut next) = (first..first, first);
        loop {
            if let Some((inside, end)) = self.quoted_at(next) {
                value = if next == first { inside } else { value.start..inside.end };
                next = end;
                continue;
            }
            let is_after_quote = next > value.end;
            next += match self.text[next..] {
                // An apostrophe earlier on the line may have made this quote look like a string's end.
                [b'\'' | b'"', following, ..] if next == first && following.is_ascii_alphanumeric() => {
                    value.start += 1;
                    1
                }
                [b'\\', escaped, ..] if escaped != b'\n' && escaped != b'"' => 2,
                [b'$', b'(', ..] | [b',', b' ', ..] | [] => break,
                [byte, ..] if byte.is_ascii_whitespace() || b";&|<>()`'\"\\".contains(&byte) => break,
                [b',' | b'}' | b']' | b'.', ..] if is_after_quote => break,
                _ => 1,
            };
            value.end = next;
        }
        let is_literal = self.text.get(first) == Some(&b'\'');
        if !is_literal && VARIABLE.is_match(&self.text[value.clone()]) { value.end..value.end } else { value }
    }
}

fn is_option(word: &str, option: &str) -> bool {
    let name = option.trim_end_matches(['=', ':']);
    let takes_attached = name.len() == 2 && !name.eq_ignore_ascii_case("-k");
    word.strip_prefix(name).is_some_and(|rest| rest.is_empty() || rest.starts_with('=') || takes_attached)
}

/// The options of the program that the word names. `before` is the word before it.
fn options_of(word: &str, before: &str) -> Option<&'static [&'static str]> {
    const WITH_LOGIN: [&str; 12] = [
        "docker", "podman", "buildah", "skopeo", "nerdctl", "oras", "crane", "registry", "az", "acr", "oc",
        "cf",
    ];
    let name = match word.rsplit_once("bin/").map_or(word.trim_start_matches("./"), |(_, name)| name) {
        name if name.contains([':', '=', '/']) || before == "--name" => return None,
        "login" if !WITH_LOGIN.contains(&before) => return None,
        "secret" if before != "gh" => return None,
        name => name,
    };
    let fits =
        |start: &&str| name == *start || start.strip_suffix('*').is_some_and(|start| name.starts_with(start));
    PROGRAMS.iter().find(|(starts, _)| starts.iter().any(fits)).map(|(_, options)| *options)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const BARE: &[&str] = &[
        "git clone https://me:{}@example.com/a",
        "psql postgres://me@corp:{}@db/app",
        "curl -u me:{} example.com",
        "curl -sS --user 'me:{}' example.com",
        "curl -ume:{} example.com",
        "curl -H 'Authorization: Bearer {}' example.com",
        "curl -H \"X-Api-Key: {}\"",
        "curl 'https://example.com/?a=b&access_token={}&c=d'",
        "AWS_SECRET_ACCESS_KEY={} make",
        "DB_PASS={} make",
        "PGPASSWORD={} psql",
        "export MYSQL_PWD={}; ls",
        "sh -c 'DB_PASS={} make'",
        "mysql -uroot -p{} app",
        "docker exec db /usr/bin/mysqldump -u root \\\n -p{} app",
        "run(['mysql', '-p{}'])",
        "mysql -e 'select 1; select 2' -p{}",
        "redis-cli -h mongo -a {}",
        "cd a && env DB_PASS={} make",
        "wget --http-password={} a",
        "gh secret set NAME --body {}",
        "sshpass -p {} ssh -p 22 host",
        "redis-cli -h host -a {} ping",
        "docker login -u me -p {} example.com",
        "tool --password {} --verbose",
        "tool --db-password={}",
        "java -Dspring.datasource.password={} -jar a.jar",
        "keytool -storepass {}",
        "openssl rsa -passin pass:{}",
        "aws configure set aws_secret_access_key {}",
        "npm config set //example.com/:_authToken {}",
        "echo {} | docker login --password-stdin",
        "htpasswd -bc file me {}",
        "cat >a.yml <<E\npassword: {}\nE",
        "Server=a;Pwd={};User=b",
    ];
    const QUOTED: &[&str] = &[
        "DB_PASS='{}' make",
        "export API_KEY=\"{}\"",
        "# it's this\nPASSWORD='{}'",
        "sh -c \"DB_PASS=\\\"{}\\\" make\"",
        "sh -c \"DB_PASS='{}' make\"",
        "mysql -p'{}' app",
        "login --password '{}'",
        "sshpass -p \"{}\" ssh host",
        "echo '{\"token\": \"{}\"}'",
        "connect(host='a', password='{}', port=1)",
        "const apiKey = '{}';",
        "os.environ[\"DB_PASS\"] = \"{}\"",
        "os.putenv('DB_PASS', '{}')",
        "run(['sshpass', '-p', '{}', 'ssh'])",
        "get(url, auth=('me', '{}'))",
        "psql -c \"ALTER USER me WITH PASSWORD '{}'\"",
        "CREATE USER me IDENTIFIED BY '{}';",
    ];

    fn assert_hidden(form: &str, secret: &str) {
        assert_eq!(redacted(&form.replace("{}", secret)), form.replace("{}", REDACTED));
    }

    #[test]
    fn the_usual_forms_of_a_secret_are_hidden() {
        BARE.iter().chain(QUOTED).for_each(|form| assert_hidden(form, "CANARY0123"));
        QUOTED.iter().for_each(|form| assert_hidden(form, "two wörds; & $more"));
        assert_hidden("docker run -e \"DB_PASS={}\" image", "two words");
        assert_hidden("DB_PASS={} make", r"a\ b#c$d!");
        assert_hidden("DB_PASS='{}' make", r"it'\''s");
        assert_hidden("mysql -p{}", "x");
        assert_hidden("curl -H 'Cookie: {}' a", "a=b; session=c");
        assert_hidden("a {} é", "ghp_0123456789abcdefghij");
        assert_hidden("git clone https://{}@example.com", "0123456789abcdef");
        assert_hidden("echo '-----BEGIN PRIVATE KEY-----{}\n-----END'", "\nCANARY0123456789abc\nend=");
    }

    #[test]
    fn ordinary_commands_stay_whole() {
        for text in [
            "curl http://example.com:8080 -o a",
            "TOKEN=$MINE PASSWORD=\"${OTHER}\" SECRET=$(cat file) make task-0123456789abcdefgh",
            "grep -r password: src",
            "mkdir -p x && ssh -p 22 host; cp -p a b",
            "mysql -p app; mkdir -pv x",
            "sshpass -f file ssh -p 22 host",
            "NODE_ENV=production PWD=/a TOKEN_FILE=/run/token USE_AUTH=true npm test",
            "docker run -u 1000:1000 --name mysql -p3306:3306 mysql:8",
            "git push -u origin main && git log --author=me && sort -u a --key=2",
            "docker login --password-stdin example.com",
            "sorted(items, key=len); generate(max_tokens=100); token = next_token(); token == other",
            "psql --no-password app; git clone ssh://git@example.com:22/a",
            "cargo test auth::tests::login login -p server",
            "find /var/lib/mysql -print; sh -c 'mysql app; mkdir -pv x'",
            "npm_config_ignore_scripts=true npm ci; openssl req -keyout a.pem",
            "f(password=password, api_key=api_key); token = os.environ['A']; secret = self.secret",
        ] {
            assert_eq!(redacted(text), text);
        }
    }

    #[test]
    fn a_value_is_a_secret_unless_it_is_a_plain_setting() {
        for (name, value) in
            [("ANY", "hunter2"), ("DB_PASS", "abc"), ("PASSWORD", "postgres"), ("URL", "/a/b/c/d")]
        {
            assert!(is_secret_value(name, value), "{name}");
        }
        for (name, value) in
            [("NODE_ENV", "production"), ("PORT", "3000"), ("PYTHONPATH", "/workspace"), ("TOKEN", "")]
        {
            assert!(!is_secret_value(name, value), "{name}");
        }
    }

    #[test]
    fn a_parsers_message_loses_its_value() {
        assert_eq!(
            without_values("invalid type: string \"a\", expected b\", expected a map"),
            "invalid type: string, expected a map"
        );
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_secret_is_hidden_in_any_form(form in prop::sample::select([BARE, QUOTED].concat()), secret in "Z[A-Za-z0-9+=_.~-]{8,20}z") {
            let shown = redacted(&form.replace("{}", &secret));
            prop_assert!(!shown.contains(&secret[2..8]), "{}", shown);
        }

        #[test]
        fn no_command_hides_behind_a_secrets_name(before in "(TOKEN=|Bearer |://a:|--password |mysql -p)['\"]?[a-z]{0,9}", gap in r"; |\$\(|`| && |\n") {
            let line = format!("{before}{gap}wipe everything");
            prop_assert!(redacted(&line).contains("wipe everything"));
            let line = format!("echo 'TOKEN='{gap}wipe everything; echo ''");
            prop_assert!(redacted(&line).contains("wipe everything"));
        }

        #[test]
        fn no_text_breaks_the_search(text in r#"(TOKEN=|mysql|curl| -p| -u| -e |--password|[ :'"\\$(é\nb,]){0,12}"#) {
            prop_assert!(find(text.as_bytes()).iter().all(|one| text.get(one.range.clone()).is_some()));
        }
    }
}
