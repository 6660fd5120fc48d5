//! Which crate a frame's code belongs to, so that a backtrace can omit the runtime's frames.
//!
//! A source file decides where there is one. Otherwise the symbol does, and its demangled form is
//! not enough: under v0 mangling `<app::main::{closure#0} as tambour::Handler>::call` is a blanket
//! `impl` in the framework, whereas `<app::Files as tambour::Service>::call` is the program's. The
//! mangled form starts with the path of the `impl` block, which the demangler omits.

use std::path::Path;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FrameOrigin {
    Runtime,
    Framework,
    StandardLibrary,
    Program,
}

impl FrameOrigin {
    pub(super) fn from_file(file: &Path) -> Self {
        let framework = Path::new(env!("CARGO_MANIFEST_DIR"));
        let source_directory = file.ancestors().find(|path| path.ends_with("src"));
        let Some(package) = source_directory.and_then(Path::parent) else {
            return Self::Program;
        };
        // The runtime's crates are siblings of this one: `reactor` in a checkout,
        // `tambour-reactor-0.1.0` in a registry.
        let name = package.file_name().unwrap_or_default().to_string_lossy();
        let name = name
            .strip_prefix("tambour-")
            .map_or(&*name, |rest| rest.split('-').next().unwrap_or(rest));
        match (name, package.parent()) {
            _ if package == framework => Self::Framework,
            ("coroutine" | "reactor" | "hook", parent) if parent == framework.parent() => {
                Self::Runtime
            }
            ("std" | "core" | "alloc", Some(parent)) if parent.ends_with("library") => {
                Self::StandardLibrary
            }
            _ => Self::Program,
        }
    }

    pub(super) fn from_symbol(mangled: &str, demangled: &str) -> Self {
        match find_crate_name(mangled, demangled).unwrap_or(demangled) {
            "tambour_coroutine" | "tambour_reactor" | "tambour_hook" => Self::Runtime,
            "tambour" => Self::Framework,
            "std" | "core" | "alloc" | "__rustc" | "__rust_try" => Self::StandardLibrary,
            _ => Self::Program,
        }
    }
}

/// The crate that defines the function, if `mangled` is a v0 symbol.
fn find_crate_name<'a>(mangled: &'a str, demangled: &'a str) -> Option<&'a str> {
    // Mach-O adds an underscore.
    let mut path = mangled.trim_start_matches('_').strip_prefix('R')?;
    loop {
        let (tag, rest) = path.split_at_checked(1)?;
        path = match tag {
            // Generic arguments follow the path that they apply to.
            "I" => rest,
            // A nested path: one letter for the namespace, then the parent path.
            "N" => rest.get(1..)?,
            // An inherent or trait `impl`: the path of the module that contains it.
            "M" | "X" => skip_disambiguator(rest)?,
            // A method with no `impl` block: the trait's default, or a shim such as `call_once`.
            "Y" => return find_trait_path(demangled)?.split("::").next(),
            "C" => {
                let identifier = skip_disambiguator(rest)?;
                let name = identifier.trim_start_matches(|digit: char| digit.is_ascii_digit());
                let len: usize = identifier.strip_suffix(name)?.parse().ok()?;
                return name.strip_prefix('_').unwrap_or(name).get(..len);
            }
            _ => return None,
        };
    }
}

fn skip_disambiguator(path: &str) -> Option<&str> {
    match path.strip_prefix('s') {
        Some(rest) => Some(rest.split_once('_')?.1),
        None => Some(path),
    }
}

/// The text from `Trait` onwards in `<Type as Trait>::method`, where `Type` may contain `as` too.
fn find_trait_path(demangled: &str) -> Option<&str> {
    demangled
        .match_indices(" as ")
        .find_map(|(index, separator)| {
            let prefix = &demangled[..index];
            let closed_count = prefix.matches('>').count() - prefix.matches("->").count();
            (prefix.matches('<').count() == closed_count + 1)
                .then(|| &demangled[index + separator.len()..])
        })
}
