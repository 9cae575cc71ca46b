fn main() -> std::process::ExitCode {
    pombal::cli::main()
}
