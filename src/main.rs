fn main() -> std::process::ExitCode {
    pgwake::cli::main()
}
