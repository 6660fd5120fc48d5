//! Finds the paths by which a source file names items of its own crate.

use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// The segments of a path, from the crate root.
pub type ItemPath = Vec<String>;

fn is_identifier(token: Option<&TokenTree>, name: &str) -> bool {
    matches!(token, Some(TokenTree::Ident(identifier)) if identifier == name)
}

fn starts_with_separator(tokens: &[TokenTree]) -> bool {
    matches!(tokens, [TokenTree::Punct(a), TokenTree::Punct(b), ..] if a.as_char() == ':' && b.as_char() == ':')
}

fn list_tokens(stream: TokenStream) -> Vec<TokenTree> {
    stream.into_iter().collect()
}

/// Every path in `source`, the text of `module`, that starts with `crate` or `super`. That includes
/// paths in macros, and leaves out documentation and the inline module `tests`.
pub fn find_paths(source: &str, module: &[String]) -> Vec<ItemPath> {
    let mut paths = Vec::new();
    scan_tokens(&list_tokens(source.parse().unwrap()), module, &mut paths);
    paths
}

fn scan_tokens(tokens: &[TokenTree], module: &[String], paths: &mut Vec<ItemPath>) {
    for (index, token) in tokens.iter().enumerate() {
        let get_previous = |distance: usize| tokens.get(index.wrapping_sub(distance));
        if let TokenTree::Group(group) = token {
            let mut module = module.to_vec();
            if is_identifier(get_previous(2), "mod") {
                if is_identifier(get_previous(1), "tests") {
                    continue;
                }
                module.push(tokens[index - 1].to_string());
            }
            scan_tokens(&list_tokens(group.stream()), &module, paths);
        } else if (is_identifier(Some(token), "crate") || is_identifier(Some(token), "super"))
            && starts_with_separator(&tokens[index + 1..])
            && !starts_with_separator(&tokens[index.saturating_sub(2)..index])
        {
            let expanded = expand_path(&tokens[index..], module.to_vec());
            paths.extend(expanded.into_iter().map(|(path, _)| path));
        }
    }
}

/// The paths of the `use` tree at the start of `tokens`, each with the name that it binds.
fn expand_path(tokens: &[TokenTree], mut prefix: ItemPath) -> Vec<(ItemPath, String)> {
    match tokens.first() {
        Some(TokenTree::Group(group)) if group.delimiter() == Delimiter::Brace => {
            let is_comma = |token: &TokenTree| token.to_string() == ",";
            let tokens = list_tokens(group.stream());
            let branches = tokens.split(is_comma).filter(|branch| !branch.is_empty());
            return branches
                .flat_map(|branch| expand_path(branch, prefix.clone()))
                .collect();
        }
        Some(TokenTree::Ident(identifier)) => {
            match identifier.to_string().as_str() {
                "crate" => prefix.clear(),
                "super" => drop(prefix.pop()),
                "self" => {}
                name => prefix.push(name.to_owned()),
            }
            if starts_with_separator(&tokens[1..]) {
                return expand_path(&tokens[3..], prefix);
            }
        }
        _ => {}
    }
    let name = if is_identifier(tokens.get(1), "as") {
        tokens[2].to_string()
    } else {
        prefix.last().cloned().unwrap_or_default()
    };
    vec![(prefix, name)]
}

/// What the `use` declarations of a crate root bind: each path with its name.
pub fn find_root_imports(source: &str) -> Vec<(ItemPath, String)> {
    let tokens = list_tokens(source.parse().unwrap());
    let starts = (0..tokens.len()).filter(|&index| is_identifier(tokens.get(index), "use"));
    starts
        .flat_map(|index| expand_path(&tokens[index + 1..], Vec::new()))
        .collect()
}

#[test]
fn paths_are_found_in_use_trees_expressions_and_macros() {
    let source = "
        /// [`crate::documented`]
        use crate::{a::{self, B}, c as d};
        use super::super::e;
        pub(crate) fn f() { log!($crate::g::h::<u8>()) }
        mod inner { use super::i; }
        mod tests { use crate::tested; }";
    let paths = find_paths(source, &["x".into(), "y".into()]);
    let paths: Vec<_> = paths.iter().map(|path| path.join("::")).collect();
    assert_eq!(paths, ["a", "a::B", "c", "e", "g::h", "x::y::i"]);
}
