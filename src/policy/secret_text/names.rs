//! Judges from a name, or from a value's spelling, whether the value is a secret.

use super::matches::REDACTED;

/// A shorter value is a secret only if its name or its place says so.
pub const SHORTEST_UNNAMED: usize = 6;

/// How surely a name introduces a secret.
#[derive(Debug, Clone, Copy, PartialEq, PartialOrd)]
pub enum Certainty {
    /// `auth` or `token_budget`: only a value that looks like a secret is one.
    Possible,
    /// `STRIPE_KEY` or `--pin`: in a shell any value is a secret, but code has other uses for the name.
    Likely,
    /// `DB_PASS` or `apiKey`: any quoted literal is a secret too.
    Certain,
}

/// Splits `DB_PASS`, `apiKey` or `HTTPServer` into its words, and drops all but the letters.
fn words(name: &str) -> Vec<&str> {
    let mut words = Vec::new();
    for run in name.split(|c: char| !c.is_ascii_alphabetic()).filter(|run| !run.is_empty()) {
        let bytes = run.as_bytes();
        let mut start = 0;
        for at in 1..bytes.len() {
            let is_beside_lowercase =
                bytes[at - 1].is_ascii_lowercase() || bytes.get(at + 1).is_some_and(u8::is_ascii_lowercase);
            if bytes[at].is_ascii_uppercase() && is_beside_lowercase {
                words.push(&run[start..at]);
                start = at;
            }
        }
        words.push(&run[start..]);
    }
    words
}

/// Returns whether the word is in a list that has spaces between its words. Case does not count.
pub(super) fn is_among(word: &str, list: &str) -> bool {
    list.split(' ').any(|entry| entry.eq_ignore_ascii_case(word))
}

pub(super) fn is_uppercase(name: &str) -> bool {
    !name.contains(|c: char| c.is_ascii_lowercase())
}

/// Returns how surely the name introduces a secret, or `None` for a name such as `author`, `max_tokens`, `BYPASS` or
/// `TOKEN_FILE`.
pub fn certainty(name: &str) -> Option<Certainty> {
    const ENDINGS: &str = "password passwd passphrase passcode secret token apikey secretkey accesskey masterauth \
        credential credentials pass pw pwd";
    const LOOKALIKES: &str = "bypass compass surpass overpass underpass trespass encompass multipass lowpass highpass \
        bandpass subpass renderpass askpass getpass nopass xpass oldpwd getpw";
    const DESCRIPTIONS: &str = "file path dir name id url stdin fd env type length size count limit ttl mode method \
        user host helper command sock";
    const VARIANTS: &str = "prod production dev test staging old new base value hex b confirm confirmation";
    const SECRET_KEYS: &str = "api secret access private signing encryption master license auth";
    const OTHER_KEYS: &str = "sort primary foreign cache public partition host recv";
    let mut words = words(name);
    while words.len() > 1 && words.pop_if(|last| is_among(last, VARIANTS)).is_some() {}
    let has = |list: &str| words.iter().any(|word| is_among(word, list));
    let of_word = |word: &&str| match word.to_ascii_lowercase().as_str() {
        word if is_among(word, LOOKALIKES) || name == "PWD" => None,
        "auth" if !is_uppercase(name) => Some(Certainty::Possible),
        "auth" | "pat" | "pin" | "salt" | "dsn" | "creds" => Some(Certainty::Likely),
        "key" if has(OTHER_KEYS) || words.len() == 1 && name != "KEY" => None,
        "key" => Some(if has(SECRET_KEYS) { Certainty::Certain } else { Certainty::Likely }),
        word => ENDINGS.split(' ').any(|ending| word.ends_with(ending)).then_some(Certainty::Certain),
    };
    match words.as_slice() {
        [first, ..] if is_among(first, "no with ask skip") => None,
        // Vault's secret id is a password. The `--secret-id` of other programs only names a secret.
        [.., "SECRET", "ID"] => Some(Certainty::Certain),
        [.., "secret", "id"] if !name.starts_with('-') => Some(Certainty::Possible),
        [.., last] if !is_among(last, DESCRIPTIONS) => of_word(last).or_else(|| {
            let is_password = is_uppercase(name) && has("password passwd secret");
            let certainty = if is_password { Certainty::Likely } else { Certainty::Possible };
            words.iter().find_map(of_word).map(|_| certainty)
        }),
        _ => None,
    }
}

/// Returns whether the value is one word that is no plain word, identifier, path or version.
pub fn looks_secret(value: &str) -> bool {
    const NUMBERED: &str =
        "sha md utf base int uint float bytes oauth http ipv ed rsa aes pbkdf argon python token key arg";
    let is_plain = |part: &str| {
        let letters = part.trim_end_matches(|c: char| c.is_ascii_digit());
        let is_pronounceable = || letters.len() + 2 >= 3 * words(letters).len();
        match part.len() - letters.len() {
            _ if part.len() <= 3 => part.chars().all(char::is_alphanumeric),
            0 => letters.chars().all(char::is_alphabetic) && letters.len() < 32 && is_pronounceable(),
            _ if letters.is_empty() => part.len() < SHORTEST_UNNAMED,
            _ => {
                letters.len() == 1 && part.len() == 4
                    || words(letters).last().is_some_and(|last| is_among(last, NUMBERED))
            }
        }
    };
    let parts = || {
        value
            .trim_start_matches(['~', '*', '&', '!', '@'])
            .split(['_', '.', '-', '/'])
            .flat_map(|part| part.split("::"))
    };
    // No convention for names joins a word in capitals to a word in lower case with a hyphen.
    let is_mixed = value.contains('-')
        && !value.contains(['/', '.'])
        && !is_uppercase(value)
        && parts().any(|part| part.len() > 4 && is_uppercase(part));
    value.len() >= SHORTEST_UNNAMED
        && !value.contains(char::is_whitespace)
        && value.contains(char::is_alphanumeric)
        && (is_mixed || !parts().all(is_plain))
}

pub(super) fn is_switch(value: &str) -> bool {
    is_among(value, "0 1 true false yes no on off none null nil undefined")
}

/// Returns whether the value is so common that hiding it everywhere would hide ordinary text, and protect nothing.
pub fn is_common_word(value: &str) -> bool {
    const WORDS: &str = "production development staging test testing local release debug verbose warning default always \
        enabled disabled localhost 127.0.0.1 0.0.0.0 utf-8 password pass secret token example admin root user postgres \
        mysql redis string required workspace /workspace";
    is_among(value, WORDS) || value == REDACTED
}
