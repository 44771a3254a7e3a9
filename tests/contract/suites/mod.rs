mod cli;
mod commands;
mod embedded;
mod files;
mod gate;
mod life_cycle;
mod limits;
mod linux;
mod protocol;
mod real_client;
mod snapshots;
mod walls;
mod workspace;

use crate::Case;

pub const ON_EVERY_RUNTIME: &[(&str, &[Case])] = &[
    ("commands", commands::CASES),
    ("files", files::CASES),
    ("life_cycle", life_cycle::CASES),
    ("limits", limits::CASES),
    ("linux", linux::CASES),
    ("real_client", real_client::CASES),
    ("snapshots", snapshots::CASES),
    ("walls", walls::CASES),
    ("workspace", workspace::CASES),
];

/// What no runtime has a part in, and what only the first one has.
pub const ONCE: &[(&str, &[Case])] = &[
    ("cli", cli::CASES),
    ("gate", gate::CASES),
    ("protocol", protocol::CASES),
    ("embedded", embedded::CASES),
];
