fn main() -> std::process::ExitCode {
    borehole::main()
}
