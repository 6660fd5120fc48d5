//! Builds the C library that the soak links statically.

fn main() {
    println!("cargo::rerun-if-changed=src/library.c");
    cc::Build::new()
        .file("src/library.c")
        .opt_level(2)
        .compile("soak");
}
