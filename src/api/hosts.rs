//! Hosts and host patterns. Each is parsed into a canonical form, so that no other spelling gets another decision.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::abridged;
use super::macros::display_as_serialized;

/// The ports that a pattern without a port allows.
pub const WEB_PORTS: [u16; 2] = [80, 443];

/// A name in lower-case ASCII with no final dot, or an address however it was spelled.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Host {
    Name(String),
    Address(IpAddr),
}

impl FromStr for Host {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let malformed = || format!("{:?} is not a host, such as api.example.com", abridged(text, 80));
        let is_label = |label: &str| {
            (1..64).contains(&label.len())
                && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        if text.len() > 1024 || text.contains('%') {
            return Err(malformed());
        }
        match url::Host::parse(text).map_err(|_| malformed())? {
            url::Host::Ipv4(address) => Ok(Self::Address(address.into())),
            url::Host::Ipv6(address) => Ok(Self::Address(address.to_canonical())),
            url::Host::Domain(name) => Some(name.strip_suffix('.').unwrap_or(&name))
                .filter(|name| name.len() < 254 && name.split('.').all(is_label))
                .map(|name| Self::Name(name.into()))
                .ok_or_else(malformed),
        }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => name.fmt(formatter),
            Self::Address(IpAddr::V4(address)) => address.fmt(formatter),
            Self::Address(IpAddr::V6(address)) => write!(formatter, "[{address}]"),
        }
    }
}

impl Host {
    /// Parses `host` or `host:port`.
    pub fn with_port(text: &str) -> Result<(Self, Option<u16>), String> {
        let (host, port) = split_port(text)?;
        Ok((host.parse()?, port))
    }

    /// Returns whether the host is `domain` or one of its subdomains.
    pub fn is_in(&self, domain: &str) -> bool {
        matches!(self, Self::Name(name) if name == domain || is_below(name, domain))
    }

    pub fn is_loopback(&self) -> bool {
        self.is_in("localhost") || matches!(self, Self::Address(address) if address.is_loopback())
    }
}

fn is_below(name: &str, domain: &str) -> bool {
    name.strip_suffix(domain).is_some_and(|rest| rest.ends_with('.'))
}

fn split_port(text: &str) -> Result<(&str, Option<u16>), String> {
    let Some((host, port)) = text.rsplit_once(':').filter(|(_, port)| !port.contains(']')) else {
        return Ok((text, None));
    };
    match port.parse() {
        Ok(number @ 1..) if !port.starts_with('+') => Ok((host, Some(number))),
        _ => Err(format!(
            "{:?} is not a host, or a host and a port from 1 to 65535, such as db.example.com:5432",
            abridged(text, 80)
        )),
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Destination {
    pub host: Host,
    pub port: u16,
}

impl Destination {
    pub fn of_url(url: &url::Url) -> Option<Self> {
        Some(Self { host: url.host_str()?.parse().ok()?, port: url.port_or_known_default()? })
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.host, self.port)
    }
}

/// `example.com`, `*.example.com` for all beneath it, or `*` for any host. A port may follow.
#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String")]
pub struct HostPattern {
    hosts: Hosts,
    pub port: Option<u16>,
}

#[derive(Debug, Clone, PartialEq)]
enum Hosts {
    Any,
    Below(String),
    Exactly(Host),
}

impl TryFrom<String> for HostPattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let shown = abridged(&text, 80);
        if text.contains('/') {
            return Err(format!(
                "{shown:?} is more than a host. Leave out the scheme and the path; a path goes in a rule's url_path"
            ));
        }
        let (host, port) = split_port(text.trim())?;
        let hosts = match host.strip_prefix("*.").map(str::parse) {
            _ if host == "*" => Hosts::Any,
            Some(Ok(Host::Name(domain))) => Hosts::Below(domain),
            _ if host.contains('*') => {
                return Err(format!("{shown:?} is no pattern: `*.` may only begin a name"));
            }
            _ => Hosts::Exactly(host.parse()?),
        };
        Ok(Self { hosts, port })
    }
}

impl fmt::Display for HostPattern {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.hosts {
            Hosts::Any => write!(formatter, "*"),
            Hosts::Below(domain) => write!(formatter, "*.{domain}"),
            Hosts::Exactly(host) => host.fmt(formatter),
        }?;
        self.port.map_or(Ok(()), |port| write!(formatter, ":{port}"))
    }
}

impl From<Destination> for HostPattern {
    fn from(Destination { host, port }: Destination) -> Self {
        Self { hosts: Hosts::Exactly(host), port: Some(port) }
    }
}

impl HostPattern {
    pub fn matches(&self, host: &Host) -> bool {
        match (&self.hosts, host) {
            (Hosts::Any, _) => true,
            (Hosts::Below(domain), Host::Name(name)) => is_below(name, domain),
            (Hosts::Below(_), Host::Address(_)) => false,
            (Hosts::Exactly(exact), _) => exact == host,
        }
    }

    /// Returns the pattern's only host, or `None` if the pattern is a wildcard.
    pub fn exact(&self) -> Option<&Host> {
        if let Hosts::Exactly(host) = &self.hosts { Some(host) } else { None }
    }

    /// Returns the ports that the pattern opens when it is used to allow.
    pub fn ports(&self) -> &[u16] {
        if self.port.is_some() { self.port.as_slice() } else { &WEB_PORTS }
    }

    pub fn allows(&self, to: &Destination) -> bool {
        self.matches(&to.host) && self.ports().contains(&to.port)
    }

    /// Returns whether the pattern applies when it is used to restrict. A pattern without a port then means every port.
    pub fn restricts(&self, host: &Host, port: Option<u16>) -> bool {
        self.matches(host) && (self.port.is_none() || self.port == port)
    }

    /// Returns whether this pattern allows everything that `other` allows.
    pub fn covers(&self, other: &Self) -> bool {
        self.has_hosts_of(other) && other.ports().iter().all(|port| self.ports().contains(port))
    }

    /// Returns whether this pattern restricts everything that `other` restricts.
    pub fn restricts_all_of(&self, other: &Self) -> bool {
        self.has_hosts_of(other) && (self.port.is_none() || self.port == other.port)
    }

    /// Returns whether some host matches both patterns.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.has_hosts_of(other) || other.has_hosts_of(self)
    }

    fn has_hosts_of(&self, other: &Self) -> bool {
        match (&self.hosts, &other.hosts) {
            (_, Hosts::Exactly(host)) => self.matches(host),
            (Hosts::Below(wide), Hosts::Below(narrow)) => wide == narrow || is_below(narrow, wide),
            (hosts, _) => *hosts == Hosts::Any,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
pub struct HostOrPreset(pub Allowance);

impl TryFrom<String> for HostOrPreset {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.try_into()? {
            Allowance::Nothing => Err("name one host, or a preset such as @pip".into()),
            Allowance::Hosts(pattern) if pattern.exact().is_none() => {
                Err("name one host, and no wildcard".into())
            }
            entry => Ok(Self(entry)),
        }
    }
}

impl From<HostOrPreset> for String {
    fn from(entry: HostOrPreset) -> Self {
        entry.0.to_string()
    }
}

/// The registries of one of the user's package managers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Preset {
    Pip,
    Npm,
    Cargo,
    Apt,
    Conda,
    Go,
}

display_as_serialized!(Preset);

impl Preset {
    pub const ALL: [Self; 6] = [Self::Pip, Self::Npm, Self::Cargo, Self::Apt, Self::Conda, Self::Go];
}

/// An entry of a list of what is allowed.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
pub enum Allowance {
    /// An empty string.
    Nothing,
    Hosts(HostPattern),
    Preset(Preset),
}

impl Allowance {
    /// Returns whether this entry allows everything that `other` allows.
    pub fn covers(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Hosts(wide), Self::Hosts(narrow)) => wide.covers(narrow),
            _ => self == other,
        }
    }
}

impl TryFrom<String> for Allowance {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.trim().strip_prefix('@') {
            _ if text.trim().is_empty() => Ok(Self::Nothing),
            Some(name) => name.to_lowercase().parse().map(Self::Preset).map_err(|_| {
                format!(
                    "{:?} is no preset. There are @pip, @npm, @cargo, @apt, @conda and @go",
                    abridged(&text, 80)
                )
            }),
            None => text.try_into().map(Self::Hosts),
        }
    }
}

impl fmt::Display for Allowance {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Nothing => Ok(()),
            Self::Hosts(pattern) => pattern.fmt(formatter),
            Self::Preset(preset) => write!(formatter, "@{preset}"),
        }
    }
}

impl From<Allowance> for String {
    fn from(allowance: Allowance) -> Self {
        allowance.to_string()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn pattern(text: &str) -> Result<HostPattern, String> {
        text.to_owned().try_into()
    }

    fn to(text: &str) -> Destination {
        let (host, port) = Host::with_port(text).unwrap();
        Destination { host, port: port.unwrap_or(443) }
    }

    #[test]
    fn a_host_has_one_form() {
        for spelling in [
            "127.1",
            "0x7f000001",
            "2130706433",
            "0177.0.0.1",
            "127.0.0.1.",
            "[::ffff:7f00:1]",
            "１２７.0.0.1",
        ] {
            assert_eq!(spelling.parse(), Ok(Host::Address([127, 0, 0, 1].into())), "{spelling}");
        }
        assert_eq!("Bücher.Example.COM.".parse(), Ok(Host::Name("xn--bcher-kva.example.com".into())));
        for bad in [
            "",
            ".",
            "a..b",
            "a b",
            "a\0.example.com",
            "a%2eb",
            "user@a",
            "a\\b",
            "[::1",
            "[fe80::1%lo]",
            "a!",
        ] {
            assert!(bad.parse::<Host>().is_err(), "{bad:?}");
        }
    }

    #[test]
    fn a_pattern_allows_what_it_says_and_no_lookalike() {
        let cases = [
            ("example.com", "EXAMPLE.com.:80", true),
            ("example.com", "a.example.com", false),
            ("example.com", "example.com:8443", false),
            ("example.com:8443", "example.com", false),
            ("*.example.com", "a.b.example.com", true),
            ("*.example.com", "example.com", false),
            ("*.example.com", "notexample.com", false),
            ("*.example.com", "a.example.com.example.org", false),
            ("[2001:db8::1]:22", "[2001:DB8:0::1]:22", true),
            ("*", "example.org", true),
            ("*", "example.org:22", false),
        ];
        for (text, destination, expected) in cases {
            assert_eq!(pattern(text).unwrap().allows(&to(destination)), expected, "{text} and {destination}");
        }
        for bad in [
            "",
            "a.*",
            "*a.com",
            "*.*.com",
            "*.1.2.3",
            "https://a.com",
            "a.com/x",
            "a.com:0",
            "a.com:*",
            "a.com:",
            "::1",
        ] {
            assert!(pattern(bad).is_err(), "{bad:?}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_pattern_reads_back_as_itself(text in r"(a|B|é|1|0x|\*|[.:\[\]]|::|80){1,7}") {
            if let Ok(parsed) = pattern(&text) {
                prop_assert_eq!(pattern(&parsed.to_string()), Ok(parsed));
            }
        }

        #[test]
        fn a_covered_pattern_allows_nothing_more(
            patterns in prop::array::uniform2(r"(\*|(\*\.)?(a\.|b\.){0,2}a)(:80|:22)?"),
            destination in r"(a\.|b\.|b){0,3}a(:80|:22)?",
        ) {
            let [wide, narrow] = patterns.map(|text| pattern(&text).unwrap());
            let to = to(&destination);
            prop_assert!(!(wide.covers(&narrow) && narrow.allows(&to)) || wide.allows(&to));
            prop_assert!(!(wide.matches(&to.host) && narrow.matches(&to.host)) || wide.overlaps(&narrow));
        }
    }
}
