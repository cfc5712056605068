fn main() -> std::process::ExitCode {
    commprobe::run()
}
