use std::path::Path;

use proptest::prelude::*;

use super::*;
use crate::api::{Allowance, Destination, Host, HostPattern, Preset};
use crate::policy::Policy;

fn policy(text: &str) -> Policy {
    Policy::parse(Path::new("config.toml"), text.as_bytes()).unwrap()
}

/// Parses an attempt from `[TCP|TLS|METHOD] host:port[/path]`.
pub fn attempt(text: &str) -> Attempt {
    let (method, rest) = text.split_once(' ').unwrap();
    let (place, target) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
    let (host, port) = Host::with_port(place).unwrap();
    let kind = match method {
        "TCP" => TrafficKind::Tcp,
        "TLS" => TrafficKind::Uninspected,
        _ => TrafficKind::Http(Request {
            methods: vec![method.into()],
            target: target.into(),
            ..Default::default()
        }),
    };
    Attempt { host, port, kind }
}

#[track_caller]
fn expect(config: &str, access: &NetworkAccess, allowed: &[&str], refused: &[&str]) {
    let policy = policy(config);
    allowed
        .iter()
        .for_each(|text| assert_eq!(policy.check_egress(access, &attempt(text)).err(), None, "{text}"));
    refused.iter().for_each(|text| assert!(policy.check_egress(access, &attempt(text)).is_err(), "{text}"));
}

fn list(entries: &[&str]) -> Vec<Allowance> {
    entries.iter().map(|entry| entry.to_string().try_into().unwrap()).collect()
}

#[test]
fn plain_tcp_needs_its_host_and_port_named() {
    let config = "network.allow = ['db.test:5432', '*.wide.test:5432', 'web.test', 'named.test:443']";
    let refused = ["TCP db.test:5433", "TCP a.wide.test:5432", "TCP web.test:443", "TCP named.test:443"];
    expect(config, &NetworkAccess::default(), &["TCP db.test:5432", "GET a.wide.test:5432/"], &refused);
}

#[test]
fn rules_narrow_and_widen_by_method_and_path_and_cannot_be_tunnelled_round() {
    let config = "network.allow = ['open.test:81']
        rules = [
            { host = 'open.test', method = ['delete', 'PUT'], url_path = '/repos/*', action = 'deny' },
            { host = 'narrow.test:81', method = 'GET', url_path = '/v1/*', action = 'allow' },
        ]";
    let allowed = ["DELETE open.test:81/other", "GET open.test:81/repos/a", "GET narrow.test:81/v1/a"];
    let refused = [
        "DELETE open.test:81/repos/a",
        "TCP open.test:81",
        "TLS open.test:81",
        "POST narrow.test:81/v1/a",
        "GET narrow.test:81/v1/../a",
        "TCP narrow.test:81",
        "TLS narrow.test:81",
    ];
    expect(config, &NetworkAccess::default(), &allowed, &refused);
}

#[test]
fn a_preset_allows_downloads_and_a_redirect_only_its_own_url() {
    let registry = |name: &str, only: Option<&str>| Registry {
        preset: Preset::Npm,
        at: Destination { host: name.parse().unwrap(), port: 443 },
        is_pinned: only.is_none(),
        redirect_target: only.map(Into::into),
    };
    let access = NetworkAccess {
        registries: vec![registry("10.0.0.1", None), registry("cdn.test", Some("/a?b"))],
        ..NetworkAccess::default()
    };
    let refused = ["PUT 10.0.0.1:443/a", "GET 10.0.0.1:80/a", "TLS 10.0.0.1:443", "GET cdn.test:443/a?c"];
    expect("network.allow = ['@npm']", &access, &["GET 10.0.0.1:443/a", "GET cdn.test:443/a?b"], &refused);
    expect("network.setup_allow = ['@npm']", &access, &[], &["GET 10.0.0.1:443/a"]);
}

#[test]
fn only_a_pin_lets_an_address_be_private() {
    let policy = policy(
        "[network]\nallow = ['*', '10.0.0.1']\nresolve = { 'A.test' = '10.0.0.1', '*.b.test' = '10.0.0.1' }",
    );
    let at = |name: &str, address: [u8; 4]| {
        policy
            .check_egress(
                &NetworkAccess::default(),
                &Attempt { kind: TrafficKind::Address(address.into()), ..attempt(&format!("GET {name}:80")) },
            )
            .is_ok()
    };
    assert!(at("a.test", [10, 0, 0, 1]) && at("x.y.b.test", [10, 0, 0, 1]) && at("c.test", [192, 0, 2, 1]));
    assert!(!at("a.test", [10, 0, 0, 2]) && !at("b.test", [10, 0, 0, 1]) && !at("x.a.test", [10, 0, 0, 1]));
    assert!(policy.check_egress(&NetworkAccess::default(), &attempt("GET 10.0.0.1:80/")).is_err());
}

#[test]
fn a_page_gets_only_hosts_that_are_allowed_without_restriction() {
    let policy = policy(
        "credentials = [{ host = 'api.test', from_env = 'A' }]
        rules = [{ host = 'part.test', method = 'GET', action = 'allow' }]
        [network]\nallow = ['cdn.test', 'api.test', '*.some.test', '*:81', '10.0.0.1', '@npm']\ndeny = ['a.some.test']",
    );
    assert_eq!(
        Vec::from_iter(policy.hosts_for_browser(&NetworkAccess::default()).iter().map(ToString::to_string)),
        ["cdn.test"]
    );
}

#[test]
fn a_malformed_entry_is_an_error_with_its_line() {
    let cases = [
        "network.allow = ['https://example.com']",
        "network.allow = ['@pypi']",
        "network.deny = ['']",
        "network.deny = ['@npm']",
        "network.resolve = { 'a.test:80' = '127.0.0.1' }",
        "network.resolve = { 'a.test' = 'b.test' }",
        "network.extra_ca = ['relative.pem']",
        "credentials = [{ host = '*.a.test', from_env = 'A' }]",
        "credentials = [{ host = 'a.test' }]",
        "credentials = [{ host = 'a.test', from_env = '$A' }]",
        "credentials = [{ host = 'a.test', from_env = 'A', format = 'Bearer' }]",
        "credentials = [{ host = 'a.test', from_env = 'A', methods = [] }]",
        "credentials = [{ host = 'a.test', from_env = 'A' }]\nnetwork.uninspected = ['*.test']",
        "rules = [{ method = 'GET', action = 'allow' }]",
        "rules = [{ method = 'PSOT', action = 'deny' }]",
        "rules = [{ url_path = 'admin', action = 'deny' }]",
        "rules = [{ tool = 'exec', host = 'a.test', action = 'deny' }]",
    ];
    for text in cases {
        let error = Policy::parse(Path::new("c"), format!("\n{text}").as_bytes()).expect_err(text);
        assert!(error.message.starts_with("c, line 2: "), "{error}");
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn deny_beats_allow_and_a_caller_never_widens(
        lists in prop::array::uniform3(prop::collection::vec(r"(\*|(\*\.)?(a\.|b\.)?a)(:80|:22)?", 0..3)),
        text in r"(GET|TCP|TLS) (a\.|b\.){0,2}a:(80|22|443)",
    ) {
        let [allow, deny, only] = lists;
        let attempt = attempt(&text);
        let passes = |config: String, access: &NetworkAccess| policy(&config).check_egress(access, &attempt).is_ok();
        let only = list(&Vec::from_iter(only.iter().map(String::as_str)));
        let usual = NetworkAccess::default();
        let narrowed = NetworkAccess { allow_hosts: Some(only.clone()), ..NetworkAccess::default() };
        let is_denied = deny.iter().any(|text| HostPattern::try_from(text.clone()).unwrap().restricts(&attempt.host, attempt.port));
        let by_allow = passes(format!("network.allow = {allow:?}"), &usual);
        let by_caller = only.iter().any(|entry| passes(format!("network.allow = ['{entry}']"), &usual));
        let whole = format!("network.allow = {allow:?}\nnetwork.deny = {deny:?}\nnetwork.setup_allow = ['*']");
        prop_assert_eq!(passes(whole, &narrowed), by_allow && by_caller && !is_denied);
    }
}
