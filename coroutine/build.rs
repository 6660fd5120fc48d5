//! Sets `cfg(native)` where coroutines and hooks can work: dynamically linked glibc on Linux, on an
//! architecture that has a file in `coroutine/src/arch`. The crates that need it link to this file.

/// The name, pointer width and ABI of each supported architecture. All are little-endian.
const ARCHITECTURES: [[&str; 3]; 6] = [
    ["aarch64", "64", ""],
    ["arm", "32", "eabihf"],
    ["loongarch64", "64", ""],
    ["riscv64", "64", ""],
    ["x86", "32", ""],
    ["x86_64", "64", ""],
];

fn main() {
    let read_target_cfg =
        |key| std::env::var(format!("CARGO_CFG_TARGET_{key}")).unwrap_or_default();
    let architecture = ["ARCH", "POINTER_WIDTH", "ABI"].map(read_target_cfg);
    let unsupported_reason = if read_target_cfg("OS") != "linux" {
        Some(format!(
            "coroutines need Linux, and this is {}",
            read_target_cfg("OS")
        ))
    } else if read_target_cfg("ENV") != "gnu" {
        Some(format!(
            "coroutines need glibc, and this is {}",
            read_target_cfg("ENV")
        ))
    } else if read_target_cfg("FEATURE")
        .split(',')
        .any(|feature| feature == "crt-static")
    {
        Some("coroutines need glibc linked dynamically, and this build is static".into())
    } else if read_target_cfg("ENDIAN") != "little"
        || !ARCHITECTURES.iter().any(|known| *known == architecture)
    {
        let triple = std::env::var("TARGET").unwrap_or_default();
        Some(format!("coroutines are not implemented for {triple}"))
    } else {
        None
    };
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(native)");
    match unsupported_reason {
        None => println!("cargo::rustc-cfg=native"),
        Some(reason) => println!("cargo::rustc-env=TAMBOUR_UNSUPPORTED_REASON={reason}"),
    }
}
