//! The `ovn-nb-agent` program.

fn main() -> std::process::ExitCode {
    ovn_nb_agent::main()
}
