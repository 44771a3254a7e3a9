//! Matches HTTP requests by method and URL path. Servers differ on what an odd path means, so a scope that allows must
//! match every interpretation of the path, and a scope that forbids need match only one.

use globset::{GlobBuilder, GlobMatcher};
use percent_encoding::percent_decode_str;
use schemars::JsonSchema;
use serde::Deserialize;

const READ_METHODS: [&str; 2] = ["GET", "HEAD"];

/// The parts of an HTTP request that the policy sees.
#[derive(Debug, Clone, Default)]
pub struct Request {
    /// The request's method, and any that a header asks the server to use in its place, all in upper case.
    pub methods: Vec<String>,
    /// The path and the query, as sent.
    pub target: String,
    /// Whether the request has a body, or would become a WebSocket.
    pub sends_data: bool,
    /// Whether the request is a POST that only reads, as a git fetch is.
    pub is_query: bool,
    /// Whether the request is git's, and the host's ssh would carry it to one of the project's own remotes.
    pub is_over_ssh: bool,
}

impl Request {
    pub fn path(&self) -> &str {
        self.target.split('?').next().unwrap_or_default()
    }

    pub fn is_download(&self) -> bool {
        !self.sends_data && self.methods.iter().all(|method| READ_METHODS.contains(&method.as_str()))
    }

    /// Returns whether the request may change something on the server.
    pub fn is_write(&self) -> bool {
        !(self.is_download() || self.is_query || !self.sends_data && self.methods == ["OPTIONS"])
    }

    /// Returns the decoded path, and that path as the most lenient server takes it. Returns `None` if the path may lead
    /// anywhere.
    pub fn path_interpretations(&self) -> Option<[String; 2]> {
        let decoded = percent_decode_str(self.path()).decode_utf8().ok()?;
        let parts = decoded.split(['/', '\\']).map(|part| part.split(';').next().unwrap_or_default().trim());
        let parts: Vec<_> = parts.filter(|part| !["", "."].contains(part)).collect();
        let is_encoded_twice = percent_decode_str(&decoded).decode_utf8_lossy() != decoded;
        let is_plain = !is_encoded_twice && !parts.contains(&"..") && !decoded.contains(char::is_control);
        is_plain.then(|| [decoded.to_string(), format!("/{}", parts.join("/"))])
    }
}

// One string, or a list of them.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "a string, or a list of strings")]
pub enum Words {
    One(String),
    Many(Vec<String>),
}

/// A set of requests, by method and path. A field that is `None` matches every request.
#[derive(Debug, Clone, Default)]
pub struct HttpScope {
    methods: Option<Vec<String>>,
    paths: Option<Vec<PathGlob>>,
}

#[derive(Debug, Clone)]
struct PathGlob {
    strict: GlobMatcher,
    any_case: GlobMatcher,
}

impl HttpScope {
    pub fn new(methods: Option<Words>, paths: Option<Words>) -> Result<Self, String> {
        Ok(Self { methods: parse_each(methods, parse_method)?, paths: parse_each(paths, parse_path)? })
    }

    /// Returns the scope of all downloads whose path begins with `prefix`.
    pub fn downloads(prefix: &str) -> Self {
        let paths = parse_path(&format!("{}*", globset::escape(prefix))).into_iter().collect();
        Self { methods: Some(READ_METHODS.map(Into::into).into()), paths: (prefix != "/").then_some(paths) }
    }

    pub fn names_methods(&self) -> bool {
        self.methods.is_some()
    }

    pub fn is_everything(&self) -> bool {
        self.methods.is_none() && self.paths.is_none()
    }

    /// Returns whether the request is in the scope however a server interprets it.
    pub fn surely_matches(&self, request: &Request) -> bool {
        let fits = |globs: &Vec<PathGlob>| {
            let fits = |path: &str| globs.iter().any(|glob| glob.strict.is_match(path));
            request.path_interpretations().is_some_and(|[decoded, lenient]| {
                fits(&decoded) && (fits(&lenient) || fits(&(lenient + "/")))
            })
        };
        // Whoever allows only reading does not mean a GET with a body, or a WebSocket.
        let has_method = |known: &Vec<String>| {
            request.methods.iter().all(|method| known.contains(method))
                && (!request.sends_data
                    || known.iter().any(|method| !READ_METHODS.contains(&method.as_str())))
        };
        self.methods.as_ref().is_none_or(has_method) && self.paths.as_ref().is_none_or(fits)
    }

    /// Returns whether the request is in the scope as some server may interpret it.
    pub fn possibly_matches(&self, request: &Request) -> bool {
        let fits = |globs: &Vec<PathGlob>| {
            let fits = |path: &String| globs.iter().any(|glob| glob.any_case.is_match(path));
            request
                .path_interpretations()
                .is_none_or(|[decoded, lenient]| [decoded, format!("{lenient}/"), lenient].iter().any(fits))
        };
        self.methods.as_ref().is_none_or(|known| request.methods.iter().any(|method| known.contains(method)))
            && self.paths.as_ref().is_none_or(fits)
    }
}

/// This text is part of the set-up cache's key.
impl std::fmt::Display for HttpScope {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let paths = self.paths.iter().flatten().map(|path| path.strict.glob().glob());
        formatter.debug_list().entries(self.methods.iter().flatten()).entries(paths).finish()
    }
}

fn parse_each<T>(
    words: Option<Words>,
    parse: fn(&str) -> Result<T, String>,
) -> Result<Option<Vec<T>>, String> {
    let parse_all = |words| match words {
        Words::One(word) => Ok(vec![parse(&word)?]),
        Words::Many(words) if words.is_empty() => {
            Err("an empty list of methods or paths can never match".into())
        }
        Words::Many(words) => words.iter().map(|word| parse(word)).collect(),
    };
    words.map(parse_all).transpose()
}

fn parse_method(word: &str) -> Result<String, String> {
    const KNOWN: &str = "GET HEAD POST PUT PATCH DELETE OPTIONS QUERY PROPFIND PROPPATCH MKCOL COPY MOVE LOCK UNLOCK REPORT PURGE SEARCH";
    let method = word.trim().to_ascii_uppercase();
    if KNOWN.split(' ').any(|known| known == method) {
        Ok(method)
    } else {
        Err(format!("{word:?} is not an HTTP method, such as GET or POST"))
    }
}

fn parse_path(pattern: &str) -> Result<PathGlob, String> {
    if !pattern.starts_with(['/', '*']) || pattern.contains(['?', '#']) {
        return Err(format!("{pattern:?} can never match: a URL's path begins with `/`, and has no query"));
    }
    let pattern = percent_decode_str(pattern).decode_utf8_lossy();
    let compile = |any_case| {
        let glob = GlobBuilder::new(&pattern).case_insensitive(any_case).build();
        glob.map(|glob| glob.compile_matcher()).map_err(|error| error.to_string())
    };
    Ok(PathGlob { strict: compile(false)?, any_case: compile(true)? })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn answers(pattern: &str, target: &str) -> (bool, bool) {
        let scope = HttpScope::new(None, Some(Words::One(pattern.into()))).unwrap();
        let request = Request { methods: vec!["GET".into()], target: target.into(), ..Default::default() };
        (scope.surely_matches(&request), scope.possibly_matches(&request))
    }

    #[test]
    fn an_odd_path_is_never_allowed_and_always_forbidden() {
        for plain in ["/a/", "/a/b/c?x=/../", "/%61/b", "/a/@scope%2fname", "/a/100%25"] {
            assert_eq!(answers("/a/*", plain), (true, true), "{plain}");
        }
        for odd in [
            "/a/../b",
            "/b/../a/x",
            "/a/%2e%2e/b",
            "/a/..%2fb",
            "/a/..;/b",
            "/a/..\\b",
            "/a/%252e%252e/b",
            "//a/b",
            "/./a/b",
            "/A/b",
            "/a;x/b",
            "/a",
            "/a/%00",
            "/a/%c0%ae",
        ] {
            assert_eq!(answers("/a/*", odd), (false, true), "{odd}");
        }
        for other in ["/ab", "/b/a/c", "/b?/a/"] {
            assert_eq!(answers("/a/*", other), (false, false), "{other}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_path_is_judged_no_more_kindly_than_where_it_leads(target in r"(/(a|b|%61|\.|\.\.|%2e%2E|)){1,5}") {
            let leads_to = url::Url::parse(&format!("http://example.com{target}")).unwrap();
            let is_inside = leads_to.path().replace("%61", "a").starts_with("/a/");
            let (surely, possibly) = answers("/a/*", &target);
            prop_assert!(surely <= is_inside && is_inside <= possibly);
        }
    }
}
