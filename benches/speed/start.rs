//! From starting a server to its first list of tools.

use std::process::Command;

use serde_json::json;

use crate::client::Client;
use crate::{Comparison, ROUND_PAUSE, WARM_UP, timed};

const ROUNDS: usize = 30;
const PEER: &str = "
from mcp.server import MCPServer
server = MCPServer('peer')
@server.tool()
def add(a: int, b: int) -> int:
    return a + b
server.run()
";

pub fn measure() {
    let python =
        std::env::var_os("FUMEHOOD_TEST_PYTHON").expect("FUMEHOOD_TEST_PYTHON names a Python that has `mcp`");
    let listed = |mut client: Client| {
        assert!(client.request("tools/list", json!({}))["result"]["tools"].is_array());
        client
    };
    let mut comparison = Comparison::default();
    for _ in 0..WARM_UP + ROUNDS {
        drop(timed(&mut comparison.ours, || {
            let mut client = listed(Client::start(""));
            // Only a call starts the daemon.
            client.call("list", json!({}));
            client
        }));
        std::thread::sleep(ROUND_PAUSE);
        let (mut peer, folder) = (Command::new(&python), tempfile::tempdir().unwrap());
        drop(timed(&mut comparison.theirs, || listed(Client::of(peer.args(["-c", PEER]), folder))));
        std::thread::sleep(ROUND_PAUSE);
    }
    comparison.report(
        "start, tools/list, and a call that starts the daemon",
        "Python's start and tools/list",
        0.2,
    );
}
