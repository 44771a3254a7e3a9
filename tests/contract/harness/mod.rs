//! A scratch world for each test, and a real MCP conversation with the real binary in it.

mod mcp;
mod world;

use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

pub use self::mcp::{Mcp, Sandbox};
pub use self::world::World;

/// One way of making sandboxes. A new runtime adds a line here, and no test changes.
pub struct Target {
    pub name: &'static str,
    pub runtime: &'static str,
    pub template: &'static str,
}

pub const TARGETS: &[Target] = &[Target { name: "embedded", runtime: "embedded", template: "host" }];

/// A real component that some tests cannot do without.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Need {
    Runtime,
    MemoryLimit,
    CpuLimit,
    /// In the sandbox, as are the next two.
    Git,
    Python,
    Curl,
    /// The official Python client, and an unpacked project that we did not write.
    PythonClient,
}

impl Target {
    /// The needs that this machine meets.
    pub fn survey(&'static self) -> Vec<Need> {
        let world = World::new(self);
        let mcp = world.mcp();
        let created = match mcp.try_call("create", json!({})) {
            Ok(created) => created,
            Err(error) if error.starts_with("unavailable:") => {
                eprintln!("{}: {error}", self.name);
                return Vec::new();
            }
            Err(error) => panic!("{error}"),
        };
        let (limits, sandbox) = (created["limits"].clone(), Sandbox::of(&mcp, created));
        let has = |program: &str| sandbox.exec(&format!("command -v {program}"))["exit_code"] == 0;
        let findings = [
            (Need::Runtime, true),
            (Need::MemoryLimit, limits.get("memory_mb").is_some()),
            (Need::CpuLimit, limits.get("cpus").is_some()),
            (Need::Git, has("git") && Command::new("git").arg("--version").output().is_ok()),
            (Need::Python, has("python3")),
            (Need::Curl, has("curl")),
            (Need::PythonClient, setting("PYTHON").is_some() && setting("PROJECT").is_some()),
        ];
        findings.into_iter().filter_map(|(need, is_met)| is_met.then_some(need)).collect()
    }
}

/// A path from `FUMEHOOD_TEST_<name>`.
pub fn setting(name: &str) -> Option<PathBuf> {
    std::env::var_os(format!("FUMEHOOD_TEST_{name}")).map(PathBuf::from)
}

pub fn binary() -> PathBuf {
    setting("BINARY").unwrap_or(env!("CARGO_BIN_EXE_fumehood").into())
}

/// Waits for something that must come about. The bound is against hangs, and measures no speed.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !holds() {
        assert!(Instant::now() < deadline, "never happened: {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("not a string: {value}"))
}

/// Asserts that the text, or the JSON, holds every one of the fragments.
#[macro_export]
macro_rules! assert_mentions {
    ($haystack:expr, $($fragment:expr),+ $(,)?) => {{
        let haystack = $haystack.to_string();
        $(assert!(haystack.contains($fragment), "{:?} is not in: {haystack}", $fragment);)+
    }};
}
