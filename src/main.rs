fn main() -> std::process::ExitCode {
    fumehood::doors::cli::main()
}
