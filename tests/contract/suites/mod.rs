mod apply;
mod approvals;
mod audit;
mod bounds;
mod branches;
mod browser;
mod changes;
mod cli;
mod code;
mod commands;
mod compose;
mod conformance;
mod console;
mod control_plane;
mod credentials;
mod devcontainer;
mod docker;
mod edits;
mod elicitation;
mod embedded;
mod engine;
mod expose;
mod faults;
mod files;
mod forks;
mod fullstack;
mod gate;
mod hostile;
mod housekeeping;
mod images;
mod init;
mod install;
mod kept;
mod kills;
mod life_cycle;
mod limits;
mod linux;
mod machines;
mod monitor;
mod mount;
mod network;
mod operations;
mod outward;
mod packages;
mod persistence;
mod pods;
mod pool;
mod protocol;
mod pulls;
mod pushes;
mod real_client;
mod registries;
mod replay;
mod resources;
mod rest;
mod scopes;
mod sdks;
mod serve;
mod services;
mod setup;
mod skill;
mod snapshots;
mod spares;
mod streams;
mod stress;
mod sync;
mod system;
mod team;
mod templates;
mod terminals;
mod transfer;
mod vm;
mod walls;
mod work_cli;
mod workspace;

use crate::Case;
use crate::harness::{Target, setting};

pub struct Suite {
    pub name: &'static str,
    pub cases: &'static [Case],
    pub is_for: fn(&Target) -> bool,
    /// Each test starts with no image, rather than with the target's.
    pub has_own_images: bool,
}

macro_rules! suites {
    ($($is_for:ident, $has_own_images:literal: [$($name:ident),*];)*) => {
        &[$($(Suite {
            name: stringify!($name),
            cases: $name::CASES,
            is_for: $is_for,
            has_own_images: $has_own_images,
        },)*)*]
    };
}

pub const ALL: &[Suite] = suites! {
    everywhere, false: [commands, life_cycle, walls];
    on_each_kernel, false: [files, snapshots, pool];
    on_each_runtime, false: [expose, transfer];
    unless_emulated, false: [limits, linux, network, terminals];
    on_main_targets, false: [real_client, workspace, setup, forks, persistence, services];
    on_main_runtimes, false: [changes, code, credentials, edits, kept, pushes, replay, streams, sync];
    on_embedded, false: [mount];
    on_host_template, false: [browser, housekeeping];
    outside_a_vm, true: [compose, images];
    on_embedded_image, true: [devcontainer];
    on_a_main_image, false: [fullstack];
    on_host_template, false: [apply, branches, work_cli];
    on_host_template, false: [cli, gate, protocol, embedded, registries];
    on_host_template, false: [approvals, audit, elicitation, outward, scopes];
    on_host_template, false: [conformance, init, install, packages, resources, serve, skill];
    on_host_template, false: [console, operations, rest, sdks, team];
    on_host_template, false: [bounds, faults, kills, spares, stress];
    on_an_image, false: [system];
    on_embedded_image, true: [pulls, templates];
    in_a_vm, false: [vm];
    on_firecracker, false: [machines];
    on_host_template, true: [hostile, monitor];
    on_gvisor, false: [docker];
    on_gvisor, true: [engine];
    in_a_pod, false: [pods];
    on_a_stand_in_node, false: [control_plane];
};

fn everywhere(_: &Target) -> bool {
    true
}

/// Emulation takes several seconds for each test, so it gets only the core unless all is asked for.
fn unless_emulated(target: &Target) -> bool {
    target.name != "microvm" || setting("SLOW").is_some()
}

/// `docker-runc` shares its kernel with `embedded`, and all else with `docker`.
fn on_each_kernel(target: &Target) -> bool {
    target.name != "docker-runc" || setting("SLOW").is_some()
}

fn on_main_targets(target: &Target) -> bool {
    unless_emulated(target) && on_each_kernel(target)
}

/// What these suites test is the same with an image as without.
fn on_each_runtime(target: &Target) -> bool {
    on_each_kernel(target) && (!on_embedded_image(target) || setting("SLOW").is_some())
}

fn on_main_runtimes(target: &Target) -> bool {
    unless_emulated(target) && on_each_runtime(target) && on_each_engine(target)
}

/// The stand-in node runs its pods in the same engine as `docker-runc`.
fn on_each_engine(target: &Target) -> bool {
    !on_a_stand_in_node(target) || setting("SLOW").is_some()
}

fn on_host_template(target: &Target) -> bool {
    !target.has_image
}

fn on_embedded(target: &Target) -> bool {
    target.runtime == "embedded"
}

fn on_an_image(target: &Target) -> bool {
    target.has_image
}

fn on_a_main_image(target: &Target) -> bool {
    target.has_image && on_main_targets(target) && on_each_engine(target)
}

fn on_embedded_image(target: &Target) -> bool {
    target.has_image && target.runtime == "embedded"
}

fn on_gvisor(target: &Target) -> bool {
    target.runtime == "docker"
}

/// A library of its own has no kernel.
fn outside_a_vm(target: &Target) -> bool {
    on_a_main_image(target) && !in_a_vm(target)
}

fn in_a_vm(target: &Target) -> bool {
    target.runtime == "firecracker"
}

fn on_firecracker(target: &Target) -> bool {
    target.is_real_vm()
}

fn in_a_pod(target: &Target) -> bool {
    target.runtime == "kubernetes"
}

fn on_a_stand_in_node(target: &Target) -> bool {
    target.name == "kubernetes"
}
