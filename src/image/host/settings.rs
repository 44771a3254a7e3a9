//! Cuts a build tool's settings down to what decides whether its caches fit: mirrors, flags and versions.
//!
//! Only listed keys go in, and under those no secret's name and no login in a URL.

use std::fmt::Write;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::policy::secrets::{has_login, has_random_word, is_secret_variable, without_login};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SettingsFile {
    pub file: PathBuf,
    format: Format,
    /// The top-level keys of a TOML file, or how the keys of `key=value` lines begin.
    #[serde(default)]
    keep: Vec<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Format {
    Toml,
    Lines,
    Maven,
}

/// Reads a text file of at most 1 MiB.
pub fn read_text(file: &Path) -> Option<String> {
    let bytes = crate::store::read_settings(file).ok().filter(|bytes| bytes.len() <= 1 << 20)?;
    Some(String::from_utf8_lossy(&bytes).into())
}

impl SettingsFile {
    /// Returns the settings that a sandbox may have, or `None` if the text cannot be parsed or has nothing to keep. Of
    /// a TOML file's `env` table, only `harmless_variables` stay.
    pub fn filter(&self, text: &str, harmless_variables: &[String]) -> Option<String> {
        let kept = match self.format {
            Format::Toml => {
                let mut table: toml::Table = text.parse().ok()?;
                table.retain(|key, value| self.keep.iter().any(|kept| kept == key) && scrub(value));
                if let Some(toml::Value::Table(variables)) = table.get_mut("env") {
                    variables.retain(|name, _| harmless_variables.iter().any(|harmless| harmless == name));
                }
                table.to_string()
            }
            Format::Lines => {
                let is_kept = |line: &&str| {
                    let Some((key, value)) = line.split_once('=') else { return false };
                    // A JVM's arguments may set a proxy's password.
                    self.keep.iter().any(|start| key.starts_with(start))
                        && !has_login(value)
                        && !line
                            .split_whitespace()
                            .any(|word| word.split_once('=').is_some_and(|_| names_secret(word)))
                };
                text.lines().map(str::trim).filter(is_kept).flat_map(|line| [line, "\n"]).collect()
            }
            Format::Maven => maven_repositories(&roxmltree::Document::parse(text).ok()?),
        };
        Some(kept).filter(|kept| !kept.is_empty())
    }
}

/// Returns whether any name before a `=` is a secret's.
fn names_secret(word: &str) -> bool {
    word.rsplit('=').skip(1).any(is_secret_variable)
}

/// Removes a URL's login, and any token in its path, where some registries take one.
fn scrubbed(text: &str) -> String {
    let text = without_login(text);
    let Some((scheme, place)) = text.split_once("://") else { return text };
    let parts =
        Vec::from_iter(place.split('/').map(|part| if has_random_word(part) { "hidden" } else { part }));
    format!("{scheme}://{}", parts.join("/"))
}

/// Removes the secrets within a value. Returns whether the value itself may stay.
fn scrub(value: &mut toml::Value) -> bool {
    match value {
        toml::Value::Table(table) => table.retain(|key, value| !is_secret_variable(key) && scrub(value)),
        toml::Value::Array(items) => items.retain_mut(scrub),
        toml::Value::String(text) => *text = scrubbed(text),
        _ => {}
    }
    true
}

/// Returns Maven settings with only the mirrors and repositories. Maven notes where each artifact came from, and takes
/// it from its cache only while that repository is known.
fn maven_repositories(document: &roxmltree::Document<'_>) -> String {
    let all = |name: &str, fields: &[&str]| {
        let mut xml = String::new();
        for node in document.descendants().filter(|node| node.tag_name().name() == name) {
            // Writing to a string cannot fail.
            let _ = write!(xml, "<{name}>");
            for child in node.children().filter(|child| fields.contains(&child.tag_name().name())) {
                let text = scrubbed(child.text().unwrap_or_default().trim());
                let text = text.replace('&', "&amp;").replace('<', "&lt;");
                let _ = write!(xml, "<{0}>{text}</{0}>", child.tag_name().name());
            }
            let _ = writeln!(xml, "</{name}>");
        }
        xml
    };
    let is_offline = document.root_element().children().any(|node| {
        node.tag_name().name() == "offline" && node.text().is_some_and(|text| text.trim() == "true")
    });
    format!(
        "<settings>\n<offline>{is_offline}</offline>\n<mirrors>\n{}</mirrors>\n<profiles><profile><id>host</id>\n\
         <repositories>\n{}</repositories>\n<pluginRepositories>\n{}</pluginRepositories>\n</profile></profiles>\n\
         <activeProfiles><activeProfile>host</activeProfile></activeProfiles>\n</settings>\n",
        all("mirror", &["id", "url", "mirrorOf"]),
        all("repository", &["id", "url"]),
        all("pluginRepository", &["id", "url"]),
    )
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn filtered(format: Format, keep: &[&str], text: &str) -> String {
        let keep = keep.iter().map(ToString::to_string).collect();
        SettingsFile { file: PathBuf::new(), format, keep }.filter(text, &["CC".into()]).unwrap()
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_mirror_stays_and_no_secret_does(secret in "SECRET[a-zA-Z0-9]{0,12}", user in "|me:", end in "\n|\r\n") {
            let url = format!("https://{user}{secret}@example.com/index/");
            let cargo = format!(
                "[source.m]{end}registry = 'sparse+{url}'{end}[registries.r]{end}token = '{secret}'{end}\
                 [env]{end}GH_PAT = '{secret}'{end}[source.n]{end}registry = 'https://example.com/{secret}01234567890123/'{end}[http]{end}proxy = '{secret}'"
            );
            let maven = format!(
                "<settings xmlns='urn:x'>{end}<servers><server><password>{secret}</password></server></servers>\
                 <!-- <mirror><id>{secret}</id></mirror> -->\
                 <mirrors><mirror><id>m</id><name>{secret}</name><url>{url}</url></mirror></mirrors></settings>"
            );
            let gradle = format!(
                "org.gradle.a=https://example.com/index/{end}org.gradle.b={url}{end}signing={secret}{end}\
                 org.gradle.jvmargs=-Xmx1g -Dhttp.proxyPassword={secret}"
            );
            for kept in [
                filtered(Format::Toml, &["source", "registries", "env"], &cargo),
                filtered(Format::Maven, &[], &maven),
                filtered(Format::Lines, &["org.gradle."], &gradle),
            ] {
                prop_assert!(kept.contains("https://example.com/index/") && !kept.contains("SECRET"), "{}", kept);
            }
        }
    }
}
