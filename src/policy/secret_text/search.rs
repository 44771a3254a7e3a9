//! Searches a text for the patterns, assignments and options that mark a secret.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::ops::Range;
use std::sync::LazyLock;

use regex::bytes::{Regex, RegexBuilder};

use super::matches::SecretMatch;
use super::names::{
    Certainty, SHORTEST_UNNAMED, certainty, is_among, is_common_word, is_switch, is_uppercase, looks_secret,
};

/// Each of these patterns matches a secret wherever it stands.
const TOKENS: [&str; 3] = [
    r"\b(?:fumehood_key_|gh[pousr]_|github_pat_|glpat-|npm_|pypi-|hf_|hv[sbr]\.|xox[abeprs]-|sk-|[sr]k_(?:live|test)_|AIza|ya29\.)[\w-]{16,}",
    r"\b(?:AKIA|ASIA)[A-Z0-9]{16}\b",
    r"\beyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*",
];
const PRIVATE_KEY: &str = r"PRIVATE KEY(?: BLOCK)?-----((?:(?:\s|\\n)*(?:[A-Za-z0-9+/=]{16,}|[\w-]+: [\w,-]+))+(?:(?:\s|\\n)+[A-Za-z0-9+/=]+)?)";

/// Each of these patterns has one group, which is a secret because of what surrounds it.
const FORMS: [&str; 8] = [
    r"://[\w.%+@-]*:([^\s'\x22`/${](?:[^\s'\x22`/$]|\$[^\s'\x22`/(])*\$?)@",
    // A password with a slash, which a port and a path are not.
    r"://[\w.%+@-]*:(\d*[^\s'\x22`/${\d@](?:[^\s'\x22`@$]|\$\w)*)@",
    r"(?i:https?)://([\w.%+~-]{12,})(?::|:x-oauth-basic)?@",
    r"\w:([^\s'\x22`(:]+)@(?:tcp|unix)\(",
    r"(?i:authorization['\x22]?\]? *[:=,] *f?['\x22]?(?:bearer|basic|token) +)([\w.+/=~:-]{6,})",
    r"(?i:cookie): *([\w.-]+=[^\s'\x22`;$]+(?:; *[\w.-]+=[^\s'\x22`;$]*)*)",
    r"\bhooks\.slack\.com/services/([\w/]+)",
    r"\bmachine \S+\s+login \S+\s+password ([^\s'\x22`$\\]+)",
];
/// Each of these patterns has one group, which is a secret if it looks like one.
const POSSIBLE_FORMS: [&str; 2] = [
    r"(?i:authorization['\x22]?\]? *[:=,] *f?['\x22]?(?:\w+ +)?|bearer +)([\w.+/=~:-]{6,})",
    r"[?&](?i:key|sig|signature|x-amz-signature)=([\w.%+/=~-]{6,})",
];

/// Each of these patterns ends where a quoted secret begins.
const SECRET_PREFIXES: [&str; 3] = [
    r"(?i:\bidentified +(?:with +\w+ +)?by +)",
    r"(?i:\b(?:user|role|with|login|encrypted) +(?:\S+ +)?password +)",
    r"(?i:auth) *[=(] *\(? *['\x22][^'\x22\n]*['\x22], *",
];
/// Each of these patterns ends where a secret argument begins.
const COMMANDS: [&str; 3] = [
    r"\bhtpasswd +-\w*b\w* +(?:[^\s;&|]+ +){2}",
    r"\b(?:cargo|vault) +login +(?:--registry +[\w-]+ +|-[\w=:/.-]+ +)*",
    r"-pass(?:in|out)? +pass:",
];
/// These commands and options read a secret from standard input.
const STDIN_READERS: &str = r"(?:--password-stdin|--with-token|--passphrase-fd|\bsudo -S|\bchpasswd|\bpasswd|\b(?:cargo|vault) login)";
/// In a sentence about an option or a command, one of these words follows its name.
const PROSE: &str =
    "option flag argument parameter to is and or for in with when from as on was now the fails support";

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

pub(super) fn compile(pattern: &str) -> Regex {
    RegexBuilder::new(pattern).unicode(false).build().expect("the pattern is valid")
}

static TOKEN: LazyLock<Regex> = LazyLock::new(|| compile(&TOKENS.join("|")));

/// Returns whether the text has a token of a well-known format.
pub fn has_known_token(text: &[u8]) -> bool {
    TOKEN.is_match(text)
}

/// Finds the well-known tokens and the private keys in the text. This search is quick, and fit for files and bulk
/// input.
pub fn find_tokens(text: &[u8]) -> Vec<SecretMatch> {
    static KEY: LazyLock<Regex> = LazyLock::new(|| compile(PRIVATE_KEY));
    // `npm_config_ignore_scripts` only begins as a token does.
    let is_random =
        |token: &[u8]| token.iter().any(|byte| byte.is_ascii_digit() || byte.is_ascii_uppercase());
    let tokens = TOKEN.find_iter(text).filter(|token| is_random(token.as_bytes()));
    let keys = memchr::memmem::find(text, b"PRIVATE KEY").into_iter().flat_map(|_| KEY.captures_iter(text));
    let all = tokens.chain(keys.filter_map(|groups| groups.get(1)));
    all.map(|secret| SecretMatch { range: secret.range(), name: "secret".into() }).collect()
}

/// Finds the secrets in the text. The matches are in no order, and may overlap.
pub fn find(text: &[u8]) -> Vec<SecretMatch> {
    let mut search = Search {
        text,
        lowercase: text.to_ascii_lowercase(),
        open_quotes: OnceCell::new(),
        found: find_tokens(text),
    };
    search.forms();
    search.prefixed_secrets();
    search.assignments();
    search.options();
    search.piped_passwords();
    search.password_file();
    search.found
}

struct Search<'a> {
    text: &'a [u8],
    lowercase: Vec<u8>,
    /// For each byte, whether an odd number of `'` and of `"` stand before it on its line.
    open_quotes: OnceCell<Vec<[bool; 2]>>,
    found: Vec<SecretMatch>,
}

impl<'a> Search<'a> {
    fn add(&mut self, range: Range<usize>, name: &str) {
        if !range.is_empty() && !is_switch(&String::from_utf8_lossy(&self.text[range.clone()])) {
            self.found.push(SecretMatch { range, name: name.trim_start_matches('-').into() });
        }
    }

    fn string(&self, range: &Range<usize>) -> Cow<'a, str> {
        String::from_utf8_lossy(&self.text[range.clone()])
    }

    /// Returns whether the text has one of the words. A pattern is compiled and run only for a text that has one of its
    /// words, which most commands do not.
    fn mentions(&self, words: &str) -> bool {
        words.split(' ').any(|word| memchr::memmem::find(&self.lowercase, word.as_bytes()).is_some())
    }

    fn forms(&mut self) {
        static FORM: LazyLock<Regex> =
            LazyLock::new(|| compile(&[&FORMS[..], &POSSIBLE_FORMS].concat().join("|")));
        if !self.mentions("@ authorization bearer cookie slack machine key= sig") {
            return;
        }
        for groups in FORM.captures_iter(self.text) {
            for (index, secret) in groups.iter().skip(1).enumerate() {
                let Some(range) = secret.map(|secret| secret.range()) else { continue };
                let is_image_tag = self.text[range.end..].starts_with(b"@sha256:");
                if !is_image_tag
                    && (index < FORMS.len() || looks_secret(self.string(&range).trim_end_matches(':')))
                {
                    self.add(range, "secret");
                }
            }
        }
    }

    fn prefixed_secrets(&mut self) {
        static PREFIX: LazyLock<Regex> = LazyLock::new(|| {
            compile(&format!(
                r"({}|{STDIN_READERS}[^|;&\n<]*<<< *)|{}",
                COMMANDS.join("|"),
                SECRET_PREFIXES.join("|")
            ))
        });
        let is_needed = self.mentions("identified pass auth login <<<");
        let mut from = 0;
        while is_needed && let Some(groups) = PREFIX.captures_at(self.text, from) {
            let start = groups.get_match().end();
            let value = self.value_at(start);
            let word = self.string(&value);
            let is_setting = word.starts_with('-')
                || word.split_once('=').is_some_and(|(name, _)| {
                    name.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_')
                }) && groups[0].starts_with(b"vault");
            from = value.end;
            if value.start > start || groups.get(1).is_some() && !is_setting && !is_among(&word, PROSE) {
                self.add(value, "secret");
            }
        }
    }

    /// Finds secrets in `NAME=value`, `name: value`, `name: Type = "value"`, `"name": "value"`, `env["NAME"] =
    /// "value"`, `set("NAME", "value")` and `<name>value</name>`.
    fn assignments(&mut self) {
        static ASSIGNMENT: LazyLock<Regex> = LazyLock::new(|| {
            let name = r"[\w.-]*(?i:pass|pw|secret|token|key|auth|cred|pat|pin|salt|dsn)[\w.-]*";
            compile(&format!(
                r"({name})(=>?|(?:\\?['\x22]\]?| string|\?)?[ \t]*(?:=>|[:?]?=|:)[ \t]*|['\x22], *|>)"
            ))
        });
        let is_needed = self.mentions("pass pw secret token key auth cred pat pin salt dsn");
        let mut from = 0;
        while is_needed && let Some(groups) = ASSIGNMENT.captures_at(self.text, from) {
            let name = String::from_utf8_lossy(&groups[1]);
            let sign = &groups[2];
            let whole = groups.get_match();
            let before = &self.text[..whole.start()];
            from = whole.end();
            let is_operator = matches!(self.text.get(from), Some(b'=' | b':'));
            // A part of a name such as `test:auth:unit`.
            let is_part = sign == b":" && before.ends_with(b":");
            let Some(certainty) = certainty(&name).filter(|_| !is_operator && !is_part) else { continue };
            if sign.trim_ascii() == b":" {
                from = self.after_type(from);
            }
            let value = if sign == b">" { self.element_at(from, &name) } else { self.value_at(from) };
            let is_quoted = value.start > from || sign == b">";
            let is_call = matches!(before, [.., last, b'(', _] if last.is_ascii_alphanumeric());
            let is_secret = match sign {
                [_, b',', ..] if !is_quoted || !is_call => false,
                b"=" if certainty >= Certainty::Likely && self.is_shell_assignment(before, &name, &value) => {
                    true
                }
                _ if is_quoted => is_secret_literal(&name, certainty, &self.string(&value)),
                _ if certainty == Certainty::Certain && self.is_setting_line(before, &name, &value) => true,
                _ => {
                    !self.is_expression(&value)
                        && looks_secret(self.string(&value).trim_end_matches([',', ':', '}', ']', '?', '!']))
                }
            };
            from = value.end;
            if is_secret {
                self.add(self.whole_if_argument(whole.start(), value), &name);
            }
        }
    }

    /// Returns whether a name and one bare word are all of a line, as in YAML or an INI file, and the word is no type.
    fn is_setting_line(&self, before: &[u8], name: &str, value: &Range<usize>) -> bool {
        const TYPES: &str = "str string bytes int bool boolean number text any object unknown optional";
        let indent = before.iter().rev().take_while(|byte| b" \t-".contains(byte)).count();
        let before = &before[..before.len() - indent];
        let rest = &self.text[value.end..];
        let rest = &rest[rest.iter().take_while(|byte| b" \t".contains(byte)).count()..];
        let word = self.string(value);
        // In the argument of `printf`, `\n` ends a line, and its `n` has been taken for a part of the name.
        let escaped_end = word.split_once("\\n");
        let is_line = matches!(before, [] | [.., b'\n' | b'\'' | b'"' | b'\\'] | [.., b'\\', b'n'])
            && (escaped_end.is_some() || matches!(rest, [] | [b'\r' | b'\n' | b'#' | b'\'' | b'"', ..]));
        let word = escaped_end.map_or(&*word, |(word, _)| word);
        let is_type = is_among(word, TYPES)
            || ["Str", "String", "Token", "Key", "Type", "Password", "Secret"]
                .iter()
                .any(|end| word.ends_with(end));
        // In code, `=` gives a token a variable's value far more often than a file spells one out as a plain word.
        let is_assigned = self.text[before.len()..value.start].contains(&b'=');
        let is_variable =
            is_assigned && (word.contains(['_', '.']) || !name.to_ascii_lowercase().contains("pass"));
        is_line
            && !(is_type
                || is_variable
                || is_common_word(word)
                || word.ends_with(',')
                || self.is_expression(value))
    }

    /// Steps over `Type = `, if a string follows that.
    fn after_type(&self, at: usize) -> usize {
        static TYPE: LazyLock<Regex> = LazyLock::new(|| compile(r"^[&A-Za-z][\w.\[\]<>|&' ?]{0,40}= *"));
        let end = TYPE.find(&self.text[at..]).map(|annotation| at + annotation.end());
        end.filter(|&end| self.value_at(end).start > end).unwrap_or(at)
    }

    /// Returns the text of the XML element whose start tag ends at `at`. The range is empty if the text could hold a
    /// command.
    fn element_at(&self, at: usize, name: &str) -> Range<usize> {
        static TEXT: LazyLock<Regex> =
            LazyLock::new(|| compile(r"^((?:[^\s<>;&|`(]|&amp;)+|[^\n<>;&|`(]+)</([\w.-]+)>"));
        let groups = TEXT.captures(&self.text[at..]).filter(|groups| &groups[2] == name.as_bytes());
        at..at + groups.map_or(0, |groups| groups[1].len())
    }

    /// Returns whether `name=value` is a variable, an option or a setting, and not a keyword argument or a statement
    /// in code.
    fn is_shell_assignment(&self, before: &[u8], name: &str, value: &Range<usize>) -> bool {
        let rest = &self.text[value.end..];
        let next = rest.strip_prefix(b"'").or(rest.strip_prefix(b"\"")).unwrap_or(rest).first();
        let is_in_list = matches!(before.trim_ascii_end().last(), Some(b'(' | b','));
        let ends_item = matches!(next, Some(b')' | b',')) || self.text[value.clone()].ends_with(b",");
        if name.starts_with('-') || is_uppercase(name) {
            !(is_in_list && ends_item) && next != Some(&b'(')
        } else {
            let is_field = name.starts_with("self.") || name.starts_with("this.");
            let is_quoted = self.text[before.len() + name.len() + 1..value.start]
                .iter()
                .any(|byte| b"'\"".contains(byte));
            !is_in_list && !is_field && (is_quoted || !self.is_expression(value))
        }
    }

    /// Returns whether a bare word is code: a call, an index, a generic type, a collection, a template or a field.
    fn is_expression(&self, value: &Range<usize>) -> bool {
        let word = self.string(value);
        let is_index = word.split_once('[').is_some_and(|(name, _)| !looks_secret(name));
        let is_field = word
            .split_once('.')
            .is_some_and(|(owner, _)| is_among(owner, "self this args config settings process os"));
        matches!(self.text.get(value.end), Some(b'(' | b'<'))
            || word.starts_with(['{', '%', '$', '\\'])
            || ["f\"", "f'", "rf\"", "rf'"].iter().any(|start| word.starts_with(start))
            || word.contains("?.")
            || is_index
            || is_field
    }

    /// Extends a value to the end of its quoted argument. In `-e "NAME=two words"` the value runs to the quote, and in
    /// `sh -c "NAME=word command"` it does not.
    fn whole_if_argument(&self, name_at: usize, value: Range<usize>) -> Range<usize> {
        let Some((b'\'' | b'"', before)) = self.text[..name_at].split_last() else { return value };
        let is_argument =
            [" -e ", "env ", "export ", "--build-arg "].iter().any(|word| before.ends_with(word.as_bytes()));
        let quoted = self.quoted_at(name_at - 1).filter(|_| is_argument && !value.is_empty());
        value.start..quoted.map_or(0, |(inside, _)| inside.end).max(value.end)
    }

    /// Finds secrets in `--password value`, `config set NAME value`, and the options in [`PROGRAMS`].
    fn options(&mut self) {
        static WORD: LazyLock<Regex> = LazyLock::new(|| compile(r"\\\n|[;&|\n]|[^\s;&|'\x22`,()\[\]\\]+"));
        static GAP: LazyLock<Regex> =
            LazyLock::new(|| compile(r"^(?:['\x22],\s*|['\x22]?(?:[ \t]|\\\n)+|=)"));
        let mut from = 0;
        let mut previous = "";
        // The options of each program that the command has named so far, and the quotes that were open at the first.
        let mut options = Vec::new();
        let mut quotes = [false; 2];
        while let Some(found) = WORD.find_at(self.text, from) {
            let word = str::from_utf8(found.as_bytes()).unwrap_or_default();
            let before = std::mem::replace(&mut previous, word);
            from = found.end();
            let option =
                options.iter().chain(&OPTIONS_OF_ANY_PROGRAM).copied().find(|option| is_option(word, option));
            let is_named = (word.starts_with('-') || before == "set") && !word.contains('=');
            let named = is_named.then(|| certainty(word.rsplit(':').next().unwrap_or(word))).flatten();
            let is_named = named.is_some();
            let (start, name) = match option {
                _ if is_named => (found.end(), word),
                Some(option) => (found.start() + option.trim_end_matches(['=', ':']).len(), "secret"),
                None => {
                    let is_end =
                        || [";", "&", "|"].contains(&word) && self.quotes_at(found.start()) == quotes;
                    match options_of(word, before) {
                        Some([]) => options.clear(),
                        Some(more) if options.is_empty() => {
                            options = more.into();
                            quotes = self.quotes_at(from - 1);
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
            let is_setting = [&b"config set "[..], b"configure set "]
                .iter()
                .any(|set| self.text[..found.start()].ends_with(set));
            let takes_any = named >= Some(Certainty::Likely) && (word.starts_with('-') || is_setting);
            let given = self.string(&value);
            if is_named && (is_among(&given, PROSE) || !takes_any && !looks_secret(&given)) {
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

    /// Finds secrets in `echo value | docker login --password-stdin` and similar pipelines.
    fn piped_passwords(&mut self) {
        static PIPED: LazyLock<Regex> = LazyLock::new(|| {
            compile(&format!(
                r"\b(?:echo|printf) +(?:-\w+ +|['\x22]?%s(?:\\n)?['\x22]? +)*([^|\n]{{1,2}})[^|\n]*\|[^|;&\n]*{STDIN_READERS}"
            ))
        });
        if !self.mentions("|") || !self.mentions("pass token sudo login") {
            return;
        }
        for groups in PIPED.captures_iter(self.text) {
            let start = groups.get(1).map_or(0, |first| first.start());
            self.add(self.value_at(start), "secret");
        }
    }

    /// Finds the password of `host:port:database:user:password`, in a command that names the file for such lines.
    fn password_file(&mut self) {
        static LINE: LazyLock<Regex> =
            LazyLock::new(|| compile(r"[\w*}]:(?:\d+|\*|\$[\w{}]+):[\w*${}-]+:[\w*${}.@-]+:"));
        if self.mentions("pgpass") {
            for fields in LINE.find_iter(self.text) {
                let mut value = self.value_at(fields.end());
                // The string that holds the line holds all of the password.
                if let Some(quote) = self.quotes_at(fields.start()).iter().position(|&is_open| is_open) {
                    let ends = |byte: &&u8| [b"'\""[quote], b'\n', b'$', b'`'].contains(byte);
                    let length = self.text[fields.end()..].iter().take_while(|byte| !ends(byte)).count();
                    value.end = value.end.max(fields.end() + length);
                }
                self.add(value, "secret");
            }
        }
    }

    /// Returns whether the byte is a quote that begins a string, and not one that ends a string.
    fn opens_quote(&self, at: usize) -> bool {
        let Some(quote @ (b'\'' | b'"')) = self.text.get(at) else { return false };
        !self.quotes_at(at)[usize::from(*quote == b'"')]
    }

    fn quotes_at(&self, at: usize) -> [bool; 2] {
        let open = self.open_quotes.get_or_init(|| {
            let mut open = [false; 2];
            let mut is_escaped = false;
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

    /// Returns the inside of the string that begins at `at`, and where the string ends. Both stop short at a
    /// substitution.
    fn quoted_at(&self, at: usize) -> Option<(Range<usize>, usize)> {
        let is_escaped = self.text[at..].starts_with(b"\\\"");
        let quote = &self.text[at..self.text.len().min(at + 1 + usize::from(is_escaped))];
        if !is_escaped && !self.opens_quote(at) {
            return None;
        }
        let start = at + quote.len();
        let mut end = start;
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

    /// Returns the word that begins at `at`, without its outer quotes. The range is empty if the word only names a
    /// variable.
    fn value_at(&self, at: usize) -> Range<usize> {
        static VARIABLE: LazyLock<Regex> =
            LazyLock::new(|| compile(r"^(?:\$(?:[A-Za-z_]\w*|\{\w+\}|\d)?)+$"));
        let has_prefix = matches!(self.text[at..], [b'$' | b'b' | b'r', b'\'', ..] | [b'b' | b'r', b'"', ..]);
        let first = at + usize::from(has_prefix && self.opens_quote(at + 1));
        let mut value = first..first;
        let mut next = first;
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

/// Returns whether a string in code is a secret. A marker such as `<pad>`, a template, a pattern, a color and a lexer's
/// short token are not.
fn is_secret_literal(name: &str, certainty: Certainty, literal: &str) -> bool {
    let is_marker = [("<", ">"), ("[", "]"), ("{", "}"), ("${", "}"), ("%", "s")]
        .iter()
        .any(|(start, end)| literal.starts_with(start) && literal.ends_with(end));
    let is_lexeme = name.to_ascii_lowercase().ends_with("token") && literal.len() < SHORTEST_UNNAMED;
    let is_text = literal.contains(char::is_alphanumeric) && !is_marker && !is_lexeme;
    let is_color = literal
        .strip_prefix('#')
        .is_some_and(|hex| hex.len() == 6 && hex.bytes().all(|byte| byte.is_ascii_hexdigit()));
    let is_pattern = ["(?", "[^", "]+", "]*", "]{", "\\w", "\\d"].iter().any(|part| literal.contains(part));
    is_text && !(is_color || is_pattern) && (certainty == Certainty::Certain || looks_secret(literal))
}

fn is_option(word: &str, option: &str) -> bool {
    let name = option.trim_end_matches(['=', ':']);
    let takes_attached = name.len() == 2 && !name.eq_ignore_ascii_case("-k");
    word.strip_prefix(name).is_some_and(|rest| rest.is_empty() || rest.starts_with('=') || takes_attached)
}

/// Returns the secret options of the program that the word names. `before` is the previous word.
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
