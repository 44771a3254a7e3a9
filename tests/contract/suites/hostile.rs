//! The real daemon against a guest that has been taken over. The fake Firecracker provides that guest.

use serde_json::json;

use super::monitor;
use crate::harness::{World, eventually};
use crate::{assert_mentions, cases};

fn a_hostile_guest_costs_bounded_memory_and_no_other_sandbox_anything(world: &World) {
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
        // These two would last until the host's timeout.
        let is_endless = ["flood", "stall"].contains(&attack);
        if is_endless {
            hostile.call("destroy", json!({}));
        }
        assert_mentions!(mcp.finish_call(call).unwrap_err(), "unavailable: ");
        if !is_endless {
            hostile.call("destroy", json!({}));
        }
    }
    let growth = world.daemon_kilobytes("VmHWM") - memory;
    assert!(growth < 128 << 10, "the daemon's peak grew by {growth} kB");
    eventually("its descriptors are closed", || world.daemon_descriptors() <= descriptors);
}

cases! {
    a_hostile_guest_costs_bounded_memory_and_no_other_sandbox_anything,
}
