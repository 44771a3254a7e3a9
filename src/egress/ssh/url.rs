//! Parses the forms of URL that git takes to mean SSH.

use percent_encoding::percent_decode_str;

const SCHEMES: [&str; 3] = ["ssh", "git+ssh", "ssh+git"];

#[derive(Debug, Clone, PartialEq)]
pub struct SshUrl {
    pub user: Option<String>,
    /// A host's name, an address without brackets, or an alias in the user's ssh settings.
    pub host: String,
    pub port: Option<u16>,
    /// The repository's path, as the server is given it.
    pub path: String,
}

impl SshUrl {
    /// Returns `None` for any other kind of URL, and for one with a password or a part that could pass for an option.
    pub fn parse(text: &str) -> Option<Self> {
        let (authority, path) = match text.split_once("://") {
            Some((scheme, rest)) if SCHEMES.contains(&scheme) => {
                let rest = percent_decode_str(rest).decode_utf8().ok()?;
                let (authority, path) = rest.split_at(rest.find('/')?);
                (authority.to_owned(), path.to_owned())
            }
            Some(_) => return None,
            None => split_scp_like(text).map(|(authority, path)| (authority.into(), path.into()))?,
        };
        let path = path.strip_prefix('/').filter(|rest| rest.starts_with('~')).unwrap_or(&path);
        let (user, host, port) = split_authority(&authority)?;
        let is_plain =
            |part: &str| !part.is_empty() && !part.starts_with('-') && !part.contains(char::is_control);
        (is_plain(host) && is_plain(path) && user.is_none_or(|user| is_plain(user) && !user.contains(':')))
            .then(|| Self { user: user.map(Into::into), host: host.into(), port, path: path.into() })
    }

    /// Returns the destination as ssh takes it.
    pub fn login(&self) -> String {
        self.user.as_ref().map_or_else(|| self.host.clone(), |user| format!("{user}@{}", self.host))
    }
}

/// Splits `host:path`. A slash before the colon makes a local path, and a second colon names a remote helper.
fn split_scp_like(text: &str) -> Option<(&str, &str)> {
    let first = text.find([':', '['])?;
    let colon = if text[first..].starts_with('[') { text.find("]:")? + 1 } else { first };
    Some((&text[..colon], &text[colon + 1..]))
        .filter(|(authority, path)| !authority.contains('/') && !path.starts_with(':'))
}

/// Splits `user@host:port`. Brackets may stand around an address, around the host and the port, or around all three.
fn split_authority(authority: &str) -> Option<(Option<&str>, &str, Option<u16>)> {
    fn unbracketed(text: &str) -> &str {
        text.strip_prefix('[').and_then(|inner| inner.strip_suffix(']')).unwrap_or(text)
    }
    let authority = unbracketed(authority);
    let (user, place) = authority.rsplit_once('@').map_or((None, authority), |(user, at)| (Some(user), at));
    let place = unbracketed(place);
    match place.rsplit_once(':') {
        Some((host, port)) if !host.contains(':') || host.ends_with(']') => {
            let port = if port.is_empty() { None } else { Some(port.parse().ok()?) };
            Some((user, unbracketed(host), port))
        }
        _ => Some((user, place, None)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_gives_the_login_the_port_and_the_path_that_git_would_use() {
        for (text, login, port, path) in [
            ("git@example.com:team/app.git", "git@example.com", None, "team/app.git"),
            ("work:/srv/a b", "work", None, "/srv/a b"),
            ("[git@example.com:2222]:app", "git@example.com", Some(2222), "app"),
            ("git@[2001:db8::1]:app", "git@2001:db8::1", None, "app"),
            ("ssh://git@example.com:2222/a%20b", "git@example.com", Some(2222), "/a b"),
            ("git+ssh://example.com/~ada/app", "example.com", None, "~ada/app"),
            ("ssh://[2001:db8::1]:2222/app", "2001:db8::1", Some(2222), "/app"),
        ] {
            let url = SshUrl::parse(text).unwrap();
            assert_eq!((&*url.login(), url.port, &*url.path), (login, port, path), "{text}");
        }
    }

    #[test]
    fn nothing_else_is_taken_for_ssh() {
        for text in [
            "https://example.com/app",
            "../app",
            "./a:b",
            "ext::sh -c true",
            "-oProxyCommand=true:app",
            "ssh://-oProxyCommand=true/app",
            "example.com:--help",
            "example.com:",
            "ssh://me:secret@example.com/app",
            "ssh://example.com/a%0Ab",
        ] {
            assert_eq!(SshUrl::parse(text), None, "{text}");
        }
    }
}
