fn main() {
    println!("cargo::rerun-if-changed=src");
    println!("cargo::rustc-check-cfg=cfg(bpf_target_arch, values(any()))");
    println!("cargo::metadata=sources={}/src", env!("CARGO_MANIFEST_DIR"));
}
