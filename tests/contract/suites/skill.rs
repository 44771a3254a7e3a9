//! The skill's examples, against the real server, and the plugin, before its validators.

use fumehood::install::instructions::SKILL;
use serde_json::{Value, json};

use super::install::{claude, trust_project};
use crate::harness::{World, text};
use crate::{assert_mentions, cases, checkout};

fn every_example_works_in_its_order(world: &World) {
    world.write("calc.py", "def add(a, b):\n    return a - b\n");
    world.write(
        "test_calc.py",
        "import calc, unittest\nclass T(unittest.TestCase):\n  def test(self): assert calc.add(1, 2) == 3\n",
    );
    world.write(".gitignore", "__pycache__\n");
    // Python's cache misses an edit of the same size within the same second.
    world.sh("touch -d yesterday calc.py");
    let (mcp, mut results, mut exits) = (world.mcp(), json!({}), Vec::new());
    for line in SKILL.split("```json\n").skip(1).flat_map(|block| block.split("```").next().unwrap().lines())
    {
        let mut example: Value = serde_json::from_str(line).unwrap();
        for (name, value) in example["arguments"].as_object_mut().unwrap() {
            if let Some(tool) = value.as_str().and_then(|text| text.strip_prefix("<from ")?.strip_suffix('>'))
            {
                *value = results[tool][name].clone();
                assert!(!value.is_null(), "{line}");
            }
        }
        let (tool, arguments) = (text(&example["tool"]), example["arguments"].clone());
        if tool == "request_access" {
            mcp.refusal("approval_pending", tool, arguments.clone());
            world.answer("approve");
        }
        results[tool] = mcp.call(tool, arguments);
        exits.extend(results[tool]["exit_code"].as_i64());
    }
    let prompt = mcp.request("prompts/get", json!({"name": "sandbox"}));
    assert!(SKILL.ends_with(text(&prompt["result"]["messages"][0]["content"]["text"])));
    assert_eq!(exits, [1, 0, 0]);
    assert_mentions!(world.read("calc.py"), "a + b");
}

fn the_plugin_is_valid_and_claude_code_installs_it(world: &World) {
    checkout!(
        world,
        "claude-skill/.claude-plugin/marketplace.json",
        "claude-skill/.claude-plugin/plugin.json",
        "claude-skill/.mcp.json",
        "claude-skill/skills/fumehood/SKILL.md",
    );
    world.sh(&format!(
        "{}node $MODULES/.bin/skills-ref validate ~/checkout/claude-skill/skills/fumehood",
        world.with_node()
    ));
    for file in ["marketplace", "plugin"] {
        claude(
            world,
            &format!("plugin validate --strict ~/checkout/claude-skill/.claude-plugin/{file}.json"),
        );
    }
    trust_project(world);
    claude(world, "plugin marketplace add ~/checkout/claude-skill");
    claude(world, "plugin install fumehood@fumehood");
    assert_mentions!(claude(world, "plugin list"), env!("CARGO_PKG_VERSION"));
    assert_mentions!(claude(world, "mcp list"), "plugin:fumehood", "Connected");
}

cases! {
    every_example_works_in_its_order [Python, Chromium],
    the_plugin_is_valid_and_claude_code_installs_it [NodeClients],
}
