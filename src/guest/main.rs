//! The static binary that the host embeds: a sandbox's PID 1, and what stands just outside of that.

use std::process::ExitCode;

fn main() -> ExitCode {
    // It is started through a descriptor, whose number `ps` would show as its name.
    let _ = rustix::thread::set_name(c"fumehood-guest");
    let result = match std::env::args().nth(1).as_deref() {
        Some(fumehood::guest::jailed::MODE) => fumehood::guest::jailed::main(),
        Some(fumehood::wire::CONTAINER_MODE) => fumehood::guest::container::main(),
        Some(fumehood::wire::machine::MODE) => fumehood::guest::machine::main(),
        Some(fumehood::guest::machine::agent::MODE) => fumehood::guest::machine::agent::main(),
        Some(fumehood::wire::pod::AGENT_MODE) => fumehood::guest::pod::agent::main(),
        Some(fumehood::wire::pod::DOOR_MODE) => fumehood::guest::pod::doorman::main(),
        Some(fumehood::wire::pod::RELAY_MODE) => fumehood::guest::pod::relay::main(),
        Some(fumehood::wire::pod::VOLUME_MODE) => fumehood::guest::pod::make_workspace(),
        Some(fumehood::jail::MODE) => fumehood::jail::main(),
        Some(fumehood::jail::monitor::MODE) => fumehood::jail::monitor::main(),
        _ => Err(std::io::Error::other("fumehood starts this program; it is not run by hand")),
    };
    result.map_or_else(
        |error| {
            eprintln!("fumehood-guest: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
