//! The environment variables that a sandbox has before its image and its template add theirs.

use std::collections::BTreeMap;

/// The variables that every sandbox starts with, so that nothing waits for a terminal.
const NONINTERACTIVE_ENV: [(&str, &str); 8] = [
    ("LANG", "C.UTF-8"),
    ("TERM", "dumb"),
    ("PAGER", "cat"),
    ("GIT_PAGER", "cat"),
    ("GIT_EDITOR", "true"),
    ("GIT_TERMINAL_PROMPT", "0"),
    ("DEBIAN_FRONTEND", "noninteractive"),
    // A sandbox is as disposable as a virtual environment.
    ("PIP_BREAK_SYSTEM_PACKAGES", "1"),
];
pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub fn noninteractive_env() -> BTreeMap<String, String> {
    NONINTERACTIVE_ENV.into_iter().map(|(name, value)| (name.into(), value.into())).collect()
}
