//! Takes the secrets out of the host's apt sources and settings.

/// The settings that decide which packages apt takes. Any other may hold a login, or run a program of the host's.
#[rustfmt::skip]
const PLAIN_SETTINGS: [&str; 5] = [
    "APT::Default-Release", "APT::Install-Recommends", "APT::Install-Suggests", "Acquire::Check-Date",
    "Acquire::Check-Valid-Until",
];
/// A run of this many letters and digits in a URL's path may be a token.
const SHORTEST_TOKEN: usize = 12;

pub fn plain_settings(text: &str) -> String {
    let setting = |line: &str| {
        let (name, value) = line.split_once(';')?.0.trim().split_once(' ')?;
        let is_whole = value.matches('"').count() % 2 == 0;
        (PLAIN_SETTINGS.contains(&name) && is_whole).then(|| format!("{name} {value};\n"))
    };
    text.lines().filter_map(setting).collect()
}

/// Removes comments, the logins in URLs, and each source whose URL may hold a token. A source is a line, or a
/// paragraph in a file that has `URIs:`.
pub fn without_secrets(text: &str) -> String {
    let lines = text.lines().filter(|line| !line.trim_start().starts_with('#'));
    let lines = lines.map(|line| line.split(" #").next().unwrap_or(line).trim_end());
    let text = String::from_iter(lines.flat_map(|line| [line, "\n"]));
    let separator = if text.to_ascii_lowercase().contains("uris:") { "\n\n" } else { "\n" };
    let clean = |source: &str| {
        source.split_inclusive(char::is_whitespace).map(without_login).collect::<Option<String>>()
    };
    text.split_inclusive(separator).filter_map(clean).collect()
}

/// Returns `None` for a URL that may hold a token.
fn without_login(word: &str) -> Option<String> {
    let Some((scheme, rest)) = word.split_once("://") else { return Some(word.into()) };
    let rest = rest.rsplit_once('@').map_or(rest, |(_, rest)| rest);
    let path = rest.split_once('/').unwrap_or_default().1;
    let is_token =
        |run: &str| run.len() >= SHORTEST_TOKEN && !run.bytes().all(|byte| byte.is_ascii_lowercase());
    let has_token =
        rest.contains(['?', '#']) || path.split(|one: char| !one.is_ascii_alphanumeric()).any(is_token);
    (!has_token).then(|| format!("{scheme}://{rest}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sources_lose_their_logins_tokens_and_comments() {
        let lines = "# SECRET\ndeb [arch=amd64] https://me:SEC/RET@a.test/debian old main # SECRET
deb https://b.test/SECRET0123456789/deb old main\ndeb https://c.test/deb?key=SECRET old main\n";
        assert_eq!(without_secrets(lines), "deb [arch=amd64] https://a.test/debian old main\n");
        let paragraphs = "Types: deb\nURIs: https://b.test/SECRET0123456789\nSuites: old\n
Types: deb\n# SECRET\nURIs: http://SECRET@a.test/debian-security\nSuites: old\n";
        assert_eq!(
            without_secrets(paragraphs),
            "Types: deb\nURIs: http://a.test/debian-security\nSuites: old\n"
        );
    }

    #[test]
    fn only_the_settings_that_choose_packages_are_kept() {
        let text =
            "Acquire::http::Proxy \"http://me:SECRET@a.test\";\nAPT::Install-Recommends \"0\"; // SECRET\n";
        assert_eq!(plain_settings(text), "APT::Install-Recommends \"0\";\n");
    }
}
