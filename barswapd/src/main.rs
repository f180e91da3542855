fn main() -> std::process::ExitCode {
    barswapd::main()
}
