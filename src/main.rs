fn main() -> std::process::ExitCode {
    fumehood::frontends::cli::main()
}
