//! Writes each code block of `docs/deploying.md` to `$OUT_DIR/<heading>.<language>`.

use std::path::Path;
use std::{env, fs, io};

const MANUAL_PATH: &str = "deploying.md";

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed={MANUAL_PATH}");
    let output_directory = env::var_os("OUT_DIR").expect("cargo sets OUT_DIR");
    let manual = fs::read_to_string(MANUAL_PATH)?;
    let mut lines = manual.lines();
    let mut heading = String::new();
    while let Some(line) = lines.next() {
        if line.starts_with('#') {
            heading = line
                .trim_start_matches(['#', ' '])
                .to_lowercase()
                .replace(' ', "-");
        } else if let Some(language) = line.strip_prefix("```") {
            let block: Vec<&str> = lines.by_ref().take_while(|line| *line != "```").collect();
            let mut code = block.join("\n") + "\n";
            if language == "rust" {
                // A test must listen on loopback only.
                code = format!("{{\n{}}}", code.replace("\"0.0.0.0:8080\"", "address"));
            }
            fs::write(
                Path::new(&output_directory).join(format!("{heading}.{language}")),
                code,
            )?;
        }
    }
    Ok(())
}
