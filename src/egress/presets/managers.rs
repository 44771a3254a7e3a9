//! Knows how each package manager is asked for its settings, how its output is read, and how the same package
//! manager in a sandbox is configured.
//!
//! No script touches the network. A login is taken out of every URL before the sandbox sees it.

use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};
use url::Url;

use super::resolved::Settings;
use crate::api::{Destination, Preset, Secret};
use crate::policy::network::Credential;
use crate::wire::SPOOL_FOLDER;

/// The variables of a client's environment that the package managers read.
pub const VARIABLES: [&str; 14] = [
    "PIP_INDEX_URL",
    "PIP_EXTRA_INDEX_URL",
    "PIP_CONFIG_FILE",
    "NPM_CONFIG_REGISTRY",
    "npm_config_registry",
    "NPM_CONFIG_USERCONFIG",
    "APT_CONFIG",
    "CONDARC",
    "CONDA_CHANNELS",
    "MAMBA_ROOT_PREFIX",
    "GOPROXY",
    "GOSUMDB",
    "GONOSUMDB",
    "GOENV",
];
pub const SETTINGS_FILES: [&str; 10] = [
    "~/.config/pip/pip.conf",
    "~/.pip/pip.conf",
    "/etc/pip.conf",
    "~/.npmrc",
    "~/.cargo/config.toml",
    "/etc/apt/sources.list",
    "/etc/apt/sources.list.d",
    "~/.condarc",
    "~/.mambarc",
    "~/.config/go/env",
];
/// The line between two parts of a script's output.
const SEPARATOR: &str = "\n#fumehood\n";

/// Returns the path in the guest of a file that belongs to its network config.
pub fn guest_path(name: &str) -> String {
    format!("{SPOOL_FOLDER}/{name}")
}

/// Returns the script that prints a package manager's settings.
pub fn script(preset: Preset) -> &'static str {
    match preset {
        // Only pip's help tells its default index.
        Preset::Pip => {
            r#"pip() { command pip3 "$@" 2>/dev/null || python3 -m pip "$@"; }
            settings=$(pip config list) || exit; printf '%s\n#fumehood\n' "$settings"
            case $settings in *global.index-url=* | *:env:.index-url=*) ;; *) COLUMNS=999 pip download --help ;; esac"#
        }
        Preset::Npm => {
            r#"npm config list --json --logs-max=0 --update-notifier=false || exit; printf '\n#fumehood\n'
            cat "${NPM_CONFIG_USERCONFIG:-$HOME/.npmrc}"; true"#
        }
        // Only an error tells the default: this proxy has a scheme that fails before anything is sent.
        Preset::Cargo => {
            r#"command -v cargo >/dev/null && scratch=$(mktemp -d) || exit
            cat "${CARGO_HOME:-$HOME/.cargo}/config.toml" || cat "${CARGO_HOME:-$HOME/.cargo}/config"; printf '\n#fumehood\n'
            no_proxy= NO_PROXY= RUSTUP_AUTO_INSTALL=0 CARGO_HOME=$scratch CARGO_HTTP_PROXY=none://none CARGO_NET_RETRY=0 cargo search none 2>&1
            rm -r "$scratch""#
        }
        // A source may be a file that lists mirrors, as in the images of most clouds.
        Preset::Apt => {
            r#"sources=$(apt-get indextargets --no-release-info --format '$(REPO_URI) $(RELEASE) $(COMPONENT)' 'Created-By: Packages') || exit
            printf '%s\n' "$sources" | while read -r url what; do
                case $url in mirror+file:*) url=${url#*:}; url=$(grep -o '^http[^[:space:]]*' "${url%/}") ;; esac
                printf '%s\n' "$url" | while read -r one; do printf '%s %s\n' "$one" "$what"; done
            done"#
        }
        Preset::Conda => {
            "keys='channels channel_alias default_channels'
            conda config --show $keys --json || micromamba config list --all --json $keys || mamba config list --all --json $keys"
        }
        Preset::Go => "GOTOOLCHAIN=local go env -json GOPROXY GOSUMDB GONOSUMDB",
    }
}

/// Returns a line that makes [`script`] tell the manager's built-in registry. That is the one which the manager
/// tries in a sandbox that has not been given the user's settings.
pub fn without_settings(preset: Preset) -> Option<&'static str> {
    match preset {
        Preset::Pip => Some("unset PIP_INDEX_URL PIP_EXTRA_INDEX_URL; export PIP_CONFIG_FILE=/dev/null"),
        Preset::Npm => Some(
            "unset NPM_CONFIG_REGISTRY npm_config_registry; export NPM_CONFIG_USERCONFIG=/dev/null NPM_CONFIG_GLOBALCONFIG=/dev/null/none",
        ),
        Preset::Cargo => Some("export CARGO_HOME=/dev/null"),
        Preset::Go => Some("unset GOPROXY GOSUMDB; export GOENV=off"),
        Preset::Apt | Preset::Conda => None,
    }
}

/// Returns the preset of the package manager that sends this `User-Agent`.
pub fn preset_of_user_agent(user_agent: &str) -> Option<Preset> {
    match user_agent.split(['/', ' ']).next()?.to_ascii_lowercase().as_str() {
        "pip" | "uv" | "poetry" | "pdm" | "pipenv" => Some(Preset::Pip),
        "npm" | "pnpm" | "yarn" | "bun" => Some(Preset::Npm),
        "cargo" => Some(Preset::Cargo),
        "conda" | "mamba" | "micromamba" | "libmamba" => Some(Preset::Conda),
        _ => user_agent.contains("APT-HTTP/").then_some(Preset::Apt),
    }
}

/// Parses a script's output. `on_host` is the host's own output, if the host gave any.
pub fn read(
    preset: Preset,
    output: &str,
    is_pinned: bool,
    on_host: Option<&str>,
    cargo_home: Option<&str>,
) -> Settings {
    let mut settings = Settings {
        preset,
        is_pinned,
        registries: vec![],
        logins: vec![],
        warnings: vec![],
        env: vec![],
        files: vec![],
    };
    let (first, second) = output.split_once(SEPARATOR).unwrap_or((output, ""));
    let json = || serde_json::from_str(first).unwrap_or_default();
    match preset {
        Preset::Pip => settings.read_pip(first, second),
        Preset::Npm => settings.read_npm(&json(), second),
        Preset::Cargo => settings.read_cargo(first, second, cargo_home.unwrap_or("~/.cargo")),
        Preset::Apt => {
            settings.read_apt(first, on_host.filter(|on_host| *on_host != output).unwrap_or_default())
        }
        Preset::Conda => settings.read_conda(&json()),
        Preset::Go => settings.read_go(&json()),
    }
    settings
}

impl Settings {
    /// Notes a registry, and returns its URL as a sandbox may see it. Returns `None` unless the URL is HTTP or
    /// HTTPS.
    fn add(&mut self, text: &str) -> Option<Url> {
        let mut url = Url::parse(text.trim()).ok().filter(|url| ["http", "https"].contains(&url.scheme()))?;
        let at = Destination::of_url(&url)?;
        if !url.username().is_empty() || url.password().is_some() {
            let pair = format!("{}:{}", url.username(), url.password().unwrap_or_default());
            let pair = BASE64_STANDARD.encode(Vec::from_iter(percent_decode_str(&pair)));
            // The files may be anywhere on that host.
            for prefix in [url.path(), "/"] {
                self.add_login(at.clone(), prefix, "Basic", &pair);
            }
            url.set_username("").and(url.set_password(None)).ok()?;
        }
        url.set_query(None);
        if !self.registries.contains(&url) {
            self.registries.push(url.clone());
        }
        Some(url)
    }

    fn add_login(&mut self, at: Destination, prefix: &str, scheme: &str, secret: &str) {
        self.logins.push((prefix.len(), Credential::of_registry(at, prefix, scheme, Secret::new(secret))));
    }

    fn set(&mut self, names: &[&str], value: impl ToString) {
        let value = Some(value.to_string()).filter(|value| !value.is_empty() && !value.contains('\0'));
        self.env.extend(names.iter().flat_map(|name| value.clone().map(|value| (name.to_string(), value))));
    }

    fn read_pip(&mut self, list: &str, help: &str) {
        let value = |key: &str| {
            let in_section =
                |section| list.lines().find_map(|line| line.strip_prefix(&format!("{section}.{key}=")));
            [":env:", "install", "global"]
                .into_iter()
                .find_map(in_section)
                .map(|quoted| quoted.trim_matches(['\'', '"']).replace(r"\n", " "))
        };
        let default = help
            .split_once("--index-url")
            .and_then(|(_, rest)| rest.split_once("(default ")?.1.split(')').next());
        if let Some(index) = value("index-url").as_deref().or(default).and_then(|url| self.add(url)) {
            self.set(&["PIP_INDEX_URL", "UV_DEFAULT_INDEX"], index);
        }
        let extra: Vec<String> = value("extra-index-url")
            .unwrap_or_default()
            .split_whitespace()
            .filter_map(|url| self.add(url))
            .map(Into::into)
            .collect();
        self.set(&["PIP_EXTRA_INDEX_URL", "UV_EXTRA_INDEX_URL"], extra.join(" "));
        let plain: Vec<_> = self
            .registries
            .iter()
            .filter(|url| url.scheme() == "http")
            .map(|url| url.authority().to_owned())
            .collect();
        self.set(&["PIP_TRUSTED_HOST"], plain.join(" "));
    }

    fn read_npm(&mut self, list: &Value, file: &str) {
        // An audit sends the project's whole tree, which is no download.
        let mut guest_file = String::from("audit=false\n");
        for (key, value) in list
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(key, _)| *key == "registry" || key.ends_with(":registry"))
        {
            let Some(url) = value.as_str().and_then(|url| self.add(url)) else { continue };
            guest_file += &format!("{key}={url}\n");
            if key == "registry" {
                let url = url.as_str().trim_end_matches('/');
                self.set(
                    &[
                        "NPM_CONFIG_REGISTRY",
                        "YARN_REGISTRY",
                        "YARN_NPM_REGISTRY_SERVER",
                        "COREPACK_NPM_REGISTRY",
                    ],
                    url,
                );
            }
        }
        self.set(&["NPM_CONFIG_GLOBALCONFIG"], guest_path("npmrc"));
        self.files.push((guest_path("npmrc"), guest_file));
        for (key, value) in file.lines().flat_map(|line| line.split_once('=')) {
            let (place, scheme) = match key.trim().trim_start_matches('/').rsplit_once(':') {
                Some((place, "_authToken")) => (place, "Bearer"),
                Some((place, "_auth")) => (place, "Basic"),
                _ => continue,
            };
            let (host, prefix) = place.split_at(place.find('/').unwrap_or(place.len()));
            let Some(at) =
                self.registries.iter().find(|url| url.authority() == host).and_then(Destination::of_url)
            else {
                continue;
            };
            if value.contains("${") {
                self.warnings.push(format!(
                    "npm's login for {at} is in a variable, and is not sent unless [[credentials]] names that"
                ));
            } else {
                self.add_login(
                    at,
                    &format!("{}/", prefix.trim_end_matches('/')),
                    scheme,
                    value.trim().trim_matches('"'),
                );
            }
        }
    }

    /// Reads only sparse registries, because a registry in git would open all of its host.
    fn read_cargo(&mut self, file: &str, error: &str, home: &str) {
        let file: Value = toml::from_str(file).unwrap_or_default();
        let mut sparse =
            |index: &Value| Some(format!("sparse+{}", self.add(index.as_str()?.strip_prefix("sparse+")?)?));
        let mut guest_file = toml::Table::new();
        let mut put = |table: &str, name: &str, key: &str, value: &str| {
            let table = guest_file.entry(table).or_insert_with(|| toml::Table::new().into()).as_table_mut();
            if let Some(table) = table {
                table.insert(name.into(), toml::Table::from_iter([(key.into(), value.into())]).into());
            }
        };
        for (name, registry) in file["registries"].as_object().into_iter().flatten() {
            if let Some(index) = sparse(&registry["index"]) {
                put("registries", name, "index", &index);
            }
        }
        let chain =
            std::iter::successors(Some("crates-io"), |name| file["source"][name]["replace-with"].as_str());
        let last = chain.take(8).last().unwrap_or_default();
        if let Some(mirror) =
            sparse(&file["source"][last]["registry"]).or_else(|| sparse(&file["registries"][last]["index"]))
        {
            put("source", "crates-io", "replace-with", "users-mirror");
            put("source", "users-mirror", "registry", &mirror);
        } else {
            error.split('`').find_map(|quoted| self.add(quoted.strip_suffix("config.json")?));
        }
        self.files.extend(
            (!guest_file.is_empty()).then(|| (format!("{home}/config.toml"), guest_file.to_string())),
        );
    }

    /// Where the host has a source for the same suite and component, the template is pointed at that.
    fn read_apt(&mut self, own: &str, on_host: &str) {
        let mut lines = Vec::new();
        let mut is_moved = false;
        for (own_url, what) in own.lines().flat_map(|line| line.split_once(' ')) {
            let mirror =
                on_host.lines().flat_map(|line| line.split_once(' ')).find(|(_, theirs)| *theirs == what);
            let url = mirror.map_or(own_url, |(url, _)| url);
            is_moved |= url != own_url;
            lines.extend(
                self.add(url).map(|url| format!("deb {url} {what}\n")).filter(|line| !lines.contains(line)),
            );
        }
        if is_moved {
            let [list, parts] = ["sources.list", "sources.list.d"].map(guest_path);
            self.files.push((
                guest_path("apt.conf"),
                format!("Dir::Etc::SourceList \"{list}\";\nDir::Etc::SourceParts \"{parts}\";\n"),
            ));
            self.files.extend([(list, lines.concat()), (format!("{parts}/none.list"), String::new())]);
        }
    }

    fn read_conda(&mut self, list: &Value) {
        // Conda gives some channels as their parts. A token may stand in the path.
        let spelled = |channel: &Value| match (channel.as_str(), channel["location"].as_str()) {
            (Some(text), _) => Some(text.split_once("/t/").map_or(text.into(), |(start, rest)| {
                format!("{start}/{}", rest.split_once('/').unwrap_or_default().1)
            })),
            (_, location) => Some(format!(
                "{}://{}/{}",
                channel["scheme"].as_str()?,
                location?,
                channel["name"].as_str().unwrap_or_default()
            )),
        };
        let all = |key: &str| Vec::from_iter(list[key].as_array().into_iter().flatten().flat_map(spelled));
        let mut shown = |channel: String| {
            if channel.contains(['/', ':']) && Url::parse(&channel).is_ok() {
                self.add(&channel).map(|url| url.as_str().trim_end_matches('/').to_owned())
            } else {
                Some(channel)
            }
        };
        let channels: Vec<_> = all("channels").into_iter().flat_map(&mut shown).collect();
        let mut guest_file = json!({"channels": channels});
        if channels.is_empty() || channels.iter().any(|name| name == "defaults") {
            guest_file["default_channels"] =
                all("default_channels").into_iter().flat_map(&mut shown).collect();
        }
        if let Some(alias) = spelled(&list["channel_alias"]).and_then(shown) {
            guest_file["channel_alias"] = alias.into();
        }
        self.set(&["CONDARC"], guest_path("condarc.yaml"));
        self.files.push((guest_path("condarc.yaml"), guest_file.to_string()));
    }

    fn read_go(&mut self, list: &Value) {
        let [proxies, sums, unchecked] =
            ["GOPROXY", "GOSUMDB", "GONOSUMDB"].map(|key| list[key].as_str().unwrap_or_default());
        let with_scheme =
            |place: &str| if place.contains("://") { place.into() } else { format!("https://{place}") };
        let shown = |proxy: &str| match proxy {
            "direct" | "off" => Some(proxy.to_owned()),
            _ => self.add(&with_scheme(proxy)).map(Into::into),
        };
        let proxies: Vec<_> = proxies.split([',', '|']).filter_map(shown).collect();
        self.set(&["GOPROXY"], proxies.join(","));
        // `GOSUMDB` is a name, then perhaps a key after `+`, then perhaps a URL.
        let (name, url) = sums.split_once(' ').map_or((sums, None), |(name, url)| (name, Some(url)));
        let url = url.and_then(|url| self.add(url));
        if url.is_none() && name != "off" {
            self.add(&with_scheme(name.split('+').next().unwrap_or_default()));
        }
        self.set(&["GOSUMDB"], url.map_or(name.into(), |url| format!("{name} {url}")));
        self.set(&["GONOSUMDB"], unchecked);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const SAMPLES: [(Preset, &str, &[&str]); 8] = [
        (
            Preset::Pip,
            "\n#fumehood\n -i, --index-url <url> Base (default https://a.test/simple). This",
            &["https://a.test/simple"],
        ),
        (
            Preset::Pip,
            ":env:.index-url='https://me:SECRET@a.test/s'\nglobal.index-url='https://old.test'\nglobal.extra-index-url='\\nhttp://b.test:81\\nfile:///w'",
            &["https://a.test/s", "http://b.test:81/"],
        ),
        (
            Preset::Npm,
            "{\"registry\": \"https://a.test/\", \"@t:registry\": \"https://b.test/n\"}\n#fumehood\n//b.test/n/:_authToken=SECRET\n//a.te:_auth=x",
            &["https://a.test/", "https://b.test/n"],
        ),
        (
            Preset::Cargo,
            "\n#fumehood\nfailed to download from `https://a.test/config.json`",
            &["https://a.test/"],
        ),
        (
            Preset::Cargo,
            "source.crates-io.replace-with = 'm'\nregistries.m = { index = 'sparse+https://me:SECRET@m.test/', token = 'SECRET' }\n#fumehood\n`https://a.test/config.json`",
            &["https://m.test/"],
        ),
        (
            Preset::Apt,
            "http://a.test/d/ old main\nfile:/x/ ./ \nhttp://a.test/d/ old-updates main",
            &["http://a.test/d/"],
        ),
        (
            Preset::Conda,
            r#"{"channels": ["forge", "https://me:SECRET@b.test/t/SECRET/own"], "default_channels": ["https://unused.test"], "channel_alias": {"scheme": "https", "location": "a.test", "name": null}}"#,
            &["https://b.test/own", "https://a.test/"],
        ),
        (
            Preset::Go,
            r#"{"GOPROXY": "https://me:SECRET@a.test|b.test,direct", "GOSUMDB": "sum.test+key"}"#,
            &["https://a.test/", "https://b.test/", "https://sum.test/"],
        ),
    ];

    #[test]
    fn each_answer_gives_its_registries_and_keeps_its_logins_outside() {
        for (preset, output, expected) in SAMPLES {
            let settings = read(preset, output, true, None, None);
            assert_eq!(Vec::from_iter(settings.registries.iter().map(Url::as_str)), expected);
            assert!(!format!("{:?} {:?}", settings.env, settings.files).contains("SECRET"), "{settings:?}");
            assert_eq!(settings.logins.is_empty(), !output.contains("SECRET"), "{output}");
        }
    }

    #[test]
    fn a_package_manager_is_known_by_its_user_agent() {
        let cases = [
            ("uv/0.9.0 {}", Some(Preset::Pip)),
            ("Bun/1.2", Some(Preset::Npm)),
            ("cargo 1.80.0", Some(Preset::Cargo)),
            ("Debian APT-HTTP/1.3 (2.6.1)", Some(Preset::Apt)),
            ("pipx/1", None),
            ("", None),
        ];
        for (user_agent, expected) in cases {
            assert_eq!(preset_of_user_agent(user_agent), expected, "{user_agent}");
        }
    }

    #[test]
    fn a_template_takes_the_hosts_mirror_of_its_own_suite() {
        let on_host = "http://vendor.test/ old stable\nhttp://mirror.test/ old main";
        let settings =
            read(Preset::Apt, "http://a.test/ old main\nhttp://a.test/ new main", true, Some(on_host), None);
        assert_eq!(settings.files[1].1, "deb http://mirror.test/ old main\ndeb http://a.test/ new main\n");
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_damaged_answer_gives_only_plain_urls(sample in 0..SAMPLES.len(), at: prop::sample::Index, cut in 0..9usize, text in "[ -~\né]{0,4}") {
            let (preset, output, _) = SAMPLES[sample];
            let at = at.index(output.len());
            let settings = read(preset, &[&output[..at], &text, &output[output.len().min(at + cut)..]].concat(), true, None, None);
            prop_assert!(settings.registries.iter().all(|url| url.scheme().starts_with("http") && !url.authority().contains('@')));
        }
    }
}
