//! The static binary that the host embeds: a sandbox's PID 1, and the embedded runtime's keeper.

use std::process::ExitCode;

fn main() -> ExitCode {
    // It is started through a descriptor, whose number `ps` would show as its name.
    let _ = rustix::thread::set_name(c"fumehood-guest");
    let result = match std::env::args().nth(1).as_deref() {
        Some(fumehood::guest::jailed::MODE) => fumehood::guest::jailed::main(),
        Some(fumehood::wire::CONTAINER_MODE) => fumehood::guest::container::main(),
        Some(fumehood::jail::MODE) => fumehood::jail::main(),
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
