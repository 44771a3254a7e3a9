//! Reads from a registry's own pages where the registry keeps its files.
//!
//! Only fields that the registry writes are read. What a package's author writes could name any host.

use serde_json::Value;
use url::Url;

use super::resolved::ResolvedPresets;
use crate::api::{Destination, Preset};

const MAX_FILE_HOSTS: usize = 8;

/// Returns a page of each registry that is likely to name the hosts of its files.
pub fn usual_pages(presets: &ResolvedPresets) -> Vec<(Preset, Url)> {
    let page = |(preset, registry): (Preset, &Url)| {
        let name = match preset {
            Preset::Pip => "pip/",
            Preset::Npm => "npm/latest",
            Preset::Cargo => "config.json",
            _ => return None,
        };
        Some((preset, Url::parse(&format!("{}/{name}", registry.as_str().trim_end_matches('/'))).ok()?))
    };
    presets.indexes().filter_map(page).collect()
}

/// Returns the hosts that a registry's page names for its files.
pub fn file_hosts(preset: Preset, page: &Url, content: &str) -> Vec<Destination> {
    let json = || serde_json::from_str::<Value>(content).unwrap_or_default();
    let text = |value: &Value| value.as_str().map(str::to_owned);
    let links: Vec<String> = match preset {
        Preset::Cargo => text(&json()["dl"]).into_iter().collect(),
        Preset::Npm => {
            let package = json();
            let versions = package["versions"].as_object().into_iter().flat_map(|versions| versions.values());
            versions.chain([&package]).filter_map(|version| text(&version["dist"]["tarball"])).collect()
        }
        _ => {
            let is_file =
                |link: &&str| [".whl", ".tar.gz", ".zip"].iter().any(|ending| link.ends_with(ending));
            content
                .split(" href=\"")
                .skip(1)
                .filter_map(|rest| rest.split(['"', '#', '?']).next())
                .filter(is_file)
                .map(Into::into)
                .collect()
        }
    };
    let mut hosts = Vec::new();
    for at in links.iter().flat_map(|link| page.join(link)).filter_map(|url| Destination::of_url(&url)) {
        if hosts.len() < MAX_FILE_HOSTS && !hosts.contains(&at) {
            hosts.push(at);
        }
    }
    hosts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_registrys_own_fields_name_hosts() {
        let cases = [
            (Preset::Cargo, r#"{"dl": "https://files.test/{crate}", "api": "https://other.test"}"#),
            (
                Preset::Npm,
                r#"{"readme": "https://other.test", "versions": {"1": {"dist": {"tarball": "https://files.test/a"}, "x": {"tarball": "https://other.test"}}}}"#,
            ),
            (
                Preset::Pip,
                r#"<a href="//files.test/a.whl#sha256=0">a</a> <a href="https://other.test/">home</a> https://other.test/a.whl"#,
            ),
        ];
        for (preset, content) in cases {
            let hosts = file_hosts(preset, &"https://index.test/a/".parse().unwrap(), content);
            assert_eq!(Vec::from_iter(hosts.iter().map(ToString::to_string)), ["files.test:443"]);
        }
    }
}
