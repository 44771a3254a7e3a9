//! The real daemon against an agent that has been taken over. The stand-in for Firecracker plays it.

use serde_json::json;

use super::monitor;
use crate::harness::{World, eventually};
use crate::{assert_mentions, cases};

fn a_hostile_agent_costs_bounded_memory_and_no_other_sandbox_anything(world: &World) {
    let mcp = monitor::set_up(world);
    let neighbour_client = world.mcp();
    let neighbour = neighbour_client.create(json!({"template": "host"}));
    neighbour.sh("true");
    mcp.call("list", json!({}));
    let (memory, descriptors) = (world.daemon_kilobytes("VmHWM"), world.daemon_descriptors());
    for attack in ["noise", "oversize", "miscount", "flood", "stall"] {
        let hostile = mcp.sandbox();
        let call = hostile.begin(attack);
        for number in 0..20 {
            assert_eq!(neighbour.sh(&format!("echo {number}")), format!("{number}\n"));
        }
        if attack == "flood" {
            eventually("it has begun", || world.audit().iter().any(|record| record["tool"] == "egress"));
        }
        // Those two would take the host's whole patience.
        let is_lasting = ["flood", "stall"].contains(&attack);
        is_lasting.then(|| hostile.call("destroy", json!({})));
        assert_mentions!(mcp.finish_call(call).unwrap_err(), "unavailable: ");
        (!is_lasting).then(|| hostile.call("destroy", json!({})));
    }
    let growth = world.daemon_kilobytes("VmHWM") - memory;
    assert!(growth < 128 << 10, "the daemon's peak grew by {growth} kB");
    eventually("its descriptors are closed", || world.daemon_descriptors() <= descriptors);
}

cases! {
    a_hostile_agent_costs_bounded_memory_and_no_other_sandbox_anything,
}
