//! The static binary that the host embeds. Its first argument selects the program: a sandbox's guest, or a shim, VM
//! init or pod gateway just outside the sandbox.

use std::process::ExitCode;

fn main() -> ExitCode {
    if std::env::args_os().next().is_some_and(|path| std::path::Path::new(&path).ends_with("sudo")) {
        return fumehood::guest::sudo::main();
    }
    // The binary is started through a descriptor, whose number `ps` would show as its name. The name is only for
    // display.
    let _ = rustix::thread::set_name(c"fumehood-guest");
    let result = match std::env::args().nth(1).as_deref() {
        Some(fumehood::jail::GUEST_MODE) => fumehood::guest::embedded::main(),
        Some(fumehood::wire::CONTAINER_MODE) => fumehood::guest::container::main(),
        Some(fumehood::wire::machine::MODE) => fumehood::guest::machine::main(),
        Some(fumehood::guest::machine::guest::MODE) => fumehood::guest::machine::guest::main(),
        Some(fumehood::wire::pod::GUEST_MODE) => fumehood::guest::pod::guest::main(),
        Some(fumehood::wire::pod::GATEWAY_MODE) => fumehood::guest::pod::gateway::main(),
        Some(fumehood::wire::pod::RELAY_MODE) => fumehood::guest::pod::relay::main(),
        Some(fumehood::wire::pod::VOLUME_MODE) => fumehood::guest::pod::make_workspace(),
        Some(fumehood::jail::MODE) => fumehood::jail::shim::main(),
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
