//! The coarse tests for a secret's name and for a token. The search of text and the checks on files share them.

/// The name of a variable or a setting contains one of these words if its value is a secret.
pub const SECRET_WORDS: [&str; 10] =
    ["token", "secret", "pass", "pwd", "credential", "key", "auth", "private", "dsn", "salt"];

/// Returns whether the name of a variable or a setting suggests that its value is a secret.
pub fn is_secret_variable(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    SECRET_WORDS.iter().any(|word| name.contains(word))
}

/// Returns whether the text has a long word with digits in it, which may be a token.
pub fn has_random_word(text: &str) -> bool {
    const TOKEN_LENGTH: usize = 20;
    let is_random = |word: &str| word.len() >= TOKEN_LENGTH && word.contains(|c: char| c.is_ascii_digit());
    text.split(|c: char| !c.is_ascii_alphanumeric()).any(is_random)
}
