//! Decides which images a caller may name. A pull sends the name to its registry, so a name can carry data out.

use globset::{Glob, GlobMatcher};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::api::ImageRef;

/// This text stands in for `*` while a pattern is parsed as a reference, so that both are read by the same rules.
const WILDCARD: &str = "0wild0card0";

#[derive(Debug, Default, Clone)]
pub struct ImagePolicy {
    pub allow: Vec<ImagePattern>,
    /// The registry that serves the images whose names have no host.
    pub mirror: Option<Mirror>,
}

impl ImagePolicy {
    pub fn allows(&self, image: &ImageRef) -> bool {
        self.allow.iter().any(|pattern| pattern.matches(image))
    }
}

// An image reference in which `*` stands for any text within the host, the path or the tag. `*` alone matches any
// image.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String")]
pub struct ImagePattern(Option<Parts>);

#[derive(Debug, Clone)]
struct Parts {
    registry: GlobMatcher,
    repository: GlobMatcher,
    version: Version,
}

#[derive(Debug, Clone)]
enum Version {
    Any,
    Tag(GlobMatcher),
    Digest(String),
}

impl TryFrom<String> for ImagePattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if text == "*" {
            return Ok(Self(None));
        }
        let image: ImageRef = (text.replace("**", "*").replace('*', WILDCARD).parse()).map_err(|_| {
            format!("{text:?} is not a pattern for images, such as registry.example.com/team/*")
        })?;
        let registry = image.registry();
        if registry.strip_prefix(&format!("{WILDCARD}.")).unwrap_or(registry).contains(WILDCARD) {
            return Err(format!(
                "{text:?} would match hosts that anyone can register. A host may only begin with `*.`"
            ));
        }
        let glob = |part: &str| {
            Glob::new(&part.replace(WILDCARD, "*"))
                .map(|glob| glob.compile_matcher())
                .map_err(|error| error.to_string())
        };
        let has_tag = text.rsplit('/').next().is_some_and(|last| last.contains(':'));
        let version = match (image.digest(), image.tag()) {
            (Some(digest), _) => Version::Digest(digest.into()),
            (None, Some(tag)) if has_tag && tag != WILDCARD => Version::Tag(glob(tag)?),
            _ => Version::Any,
        };
        Ok(Self(Some(Parts { registry: glob(registry)?, repository: glob(image.repository())?, version })))
    }
}

impl ImagePattern {
    pub(super) fn matches(&self, image: &ImageRef) -> bool {
        let Some(Parts { registry, repository, version }) = &self.0 else { return true };
        let is_version = match version {
            Version::Any => true,
            // Beside a digest, a tag is only a comment.
            Version::Tag(tag) => {
                image.digest().is_none() && image.tag().is_some_and(|found| tag.is_match(found))
            }
            Version::Digest(digest) => image.digest() == Some(digest),
        };
        is_version && registry.is_match(image.registry()) && repository.is_match(image.repository())
    }
}

/// A registry's host, with its port if it needs one.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
pub struct Mirror(pub String);

impl TryFrom<String> for Mirror {
    type Error = String;

    fn try_from(host: String) -> Result<Self, String> {
        match format!("{host}/any").parse::<ImageRef>() {
            Ok(image) if image.registry() == host => Ok(Self(host)),
            _ => Err(format!("{host:?} is not a host, such as mirror.example.com:5000")),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn matches(pattern: &str, image: &str) -> bool {
        ImagePattern::try_from(pattern.to_owned()).unwrap().matches(&image.parse().unwrap())
    }

    #[test]
    fn a_pattern_matches_what_it_says_and_no_lookalike() {
        let digest = format!("@sha256:{}", "a".repeat(64));
        let cases = [
            ("r.example.com/team/*", "r.example.com/team/a/b:1", true),
            ("r.example.com/team/*", "r.example.com/teams/a", false),
            ("r.example.com/team/*", "r.example.com.example.org/team/a", false),
            ("r.example.com/team/*", "r.example.com:444/team/a", false),
            ("*.example.com/*", "a.example.com/b", true),
            ("*.example.com/*", "example.org/a.example.com/b", false),
            ("localhost:5000/app", &format!("localhost:5000/app{digest}"), true),
            ("alpine", "library/alpine:3", true),
            ("alpine*", "alpine.example.org/a", false),
            ("python:3.*", "python:3.13", true),
            ("python:3.*", "python", false),
            ("python:3.*", &format!("python:3.13{digest}"), false),
            (&format!("python{digest}"), "python", false),
            ("*", "example.org/a", true),
        ];
        for (pattern, image, expected) in cases {
            assert_eq!(matches(pattern, image), expected, "{pattern} and {image}");
        }
        for bad in ["", "example.*/a", "*example.com/a", "https://example.com/a", "a b"] {
            assert!(ImagePattern::try_from(bad.to_owned()).is_err(), "{bad:?}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn only_the_named_registry_is_ever_asked(text in r"(r\.example\.com|team|[a.:@/]){1,8}") {
            if let Ok(image) = text.parse::<ImageRef>() {
                let is_named = image.resolve_registry() == "r.example.com";
                prop_assert_eq!(matches("r.example.com/*", &text), is_named);
                prop_assert_eq!(image.to_string().parse::<ImageRef>().unwrap(), image);
            }
        }
    }
}
