//! What ten times the rules, snapshots and audit records cost. The `workspace` part has ten times the files.

use serde_json::{Value, json};

use crate::client::fumehood;
use crate::embedded::COLD;
use crate::{Client, Comparison, WARM_UP, timed};

/// The larger comes first. Each has a daemon of its own, and one sandbox.
struct Pair([(Value, Client); 2]);

impl Pair {
    fn new(configs: [String; 2]) -> Self {
        Self(configs.map(|config| {
            let mut client = Client::start(&format!("{COLD}\n{config}"));
            (client.create_and_exec(), client)
        }))
    }

    fn fill(&mut self, smaller: usize, add: impl Fn(&mut Client, &Value, usize)) {
        for ((sandbox, client), count) in self.0.iter_mut().zip([10 * smaller, smaller]) {
            (0..count).for_each(|number| add(client, sandbox, number));
        }
    }

    fn comparison<T>(
        &mut self,
        rounds: usize,
        what: &str,
        target: f64,
        work: impl Fn(&mut Client, &Value) -> T,
    ) {
        let mut comparison = Comparison::default();
        for _ in 0..WARM_UP + rounds {
            for ((sandbox, client), times) in
                self.0.iter_mut().zip([&mut comparison.ours, &mut comparison.theirs])
            {
                timed(times, || work(client, sandbox));
            }
        }
        comparison.report(what, "with a tenth", target);
    }
}

pub fn measure() {
    let exec = |client: &mut Client, sandbox: &Value| {
        // A line that the rules must parse.
        client.call(
            "exec",
            json!({"sandbox_id": sandbox, "command": "cd /tmp && A=b true --some 'more words'"}),
        )
    };
    Pair::new([1000, 100].map(rules)).comparison(500, "an exec under 1,000 rules", 10.0, exec);

    let mut pair = Pair::new(Default::default());
    let snapshot =
        |client: &mut Client, sandbox: &Value| client.call("snapshot", json!({"sandbox_id": sandbox}));
    pair.fill(100, |client, sandbox, number| {
        client.call("write_file", json!({"sandbox_id": sandbox, "path": "f", "content": number.to_string()}));
        snapshot(client, sandbox);
    });
    pair.comparison(50, "a list among 1,000 snapshots", 10.0, |client, _| client.call("list", json!({})));
    pair.comparison(50, "taking one more, and destroying it", 10.0, |client, sandbox| {
        let taken = snapshot(client, sandbox);
        client.call("destroy", json!({"snapshot_id": taken["snapshot_id"]}))
    });

    let mut pair = Pair::new(Default::default());
    pair.fill(30, |client, sandbox, _| {
        client.call_all("process", vec![json!({"sandbox_id": sandbox, "action": "list"}); 100]);
    });
    pair.comparison(500, "an exec after 30,000 audit records", 10.0, exec);
    pair.comparison(10, "verifying them", 10.0, |client, _| {
        assert!(fumehood(client.state.path()).args(["audit", "verify"]).output().unwrap().status.success());
    });
}

fn rules(count: usize) -> String {
    let rule = |number: usize| match number % 4 {
        0 => format!("{{ command = 'tool{number} apply*', action = 'deny' }}"),
        1 => format!("{{ command = '* --flag{number} *', action = 'ask' }}"),
        2 => format!("{{ path = 'folder{number}/**', action = 'deny' }}"),
        _ => format!("{{ host = 'host{number}.test', method = 'DELETE', action = 'deny' }}"),
    };
    format!("rules = [{}]", Vec::from_iter((0..count).map(rule)).join(",\n"))
}
