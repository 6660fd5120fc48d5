//! A route's path, parsed once.
//!
//! Matching records no captures. A segment holds at most one parameter, so `Path` recomputes the
//! captures from the pattern and the path, and a handler without `Path` does no work for them.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use percent_encoding::percent_decode_str;
use tambour_reactor::metrics::MetricsLabel;

/// Interned for the life of the process, so that a request references it without a reference count.
#[derive(Debug)]
pub(crate) struct Pattern {
    pub(crate) text: &'static str,
    /// The prefixes of every `nest` around the route, joined.
    pub(crate) nested_prefix: Option<&'static str>,
    pub(crate) is_fallback: bool,
    /// Names the handler in overflow messages, dumps, metrics and profiles.
    pub(crate) route: MetricsLabel,
    parameters: Vec<Parameter<'static>>,
}

#[derive(Debug)]
struct Parameter<'a> {
    name: &'a str,
    /// Index 0 is the empty segment before the first slash.
    segment_index: usize,
    /// Decoded lengths of the literal text before and after the parameter, as in `v{number}.zip`.
    prefix_len: usize,
    suffix_len: usize,
    is_wildcard: bool,
}

impl Pattern {
    pub(crate) fn intern(
        text: &str,
        nested_prefix: Option<&str>,
        is_fallback: bool,
    ) -> &'static Self {
        type Key = (String, Option<String>, bool);
        static INTERNED: Mutex<BTreeMap<Key, &'static Pattern>> = Mutex::new(BTreeMap::new());

        let key = (
            text.to_owned(),
            nested_prefix.map(str::to_owned),
            is_fallback,
        );
        let mut interned = INTERNED.lock().unwrap_or_else(PoisonError::into_inner);
        interned.entry(key).or_insert_with(|| {
            let text: &'static str = text.to_owned().leak();
            let segments = text.split('/').enumerate();
            Box::leak(Box::new(Self {
                text,
                nested_prefix: nested_prefix.map(|prefix| &*prefix.to_owned().leak()),
                is_fallback,
                route: MetricsLabel::new(text),
                parameters: segments.filter_map(Parameter::parse).collect(),
            }))
        })
    }

    pub(crate) fn parameter_count(&self) -> usize {
        self.parameters.len()
    }

    /// Each parameter's name and percent-decoded value in `path`, which matched this pattern.
    pub(crate) fn captures<'a>(
        &'static self,
        path: &'a str,
    ) -> impl Iterator<Item = (&'static str, Cow<'a, [u8]>)> {
        let (mut rest, mut segment_index) = (path, 0);
        self.parameters.iter().map(move |parameter| {
            for _ in segment_index..parameter.segment_index {
                rest = rest.get(first_segment_len(rest) + 1..).unwrap_or("");
            }
            segment_index = parameter.segment_index;
            let len = if parameter.is_wildcard {
                rest.len()
            } else {
                first_segment_len(rest)
            };
            let segment: Cow<'a, [u8]> = percent_decode_str(&rest[..len]).into();
            let value_range =
                parameter.prefix_len..segment.len().saturating_sub(parameter.suffix_len);
            let value = match segment {
                Cow::Borrowed(bytes) => Cow::Borrowed(bytes.get(value_range).unwrap_or_default()),
                Cow::Owned(bytes) => {
                    Cow::Owned(bytes.get(value_range).unwrap_or_default().to_vec())
                }
            };
            (parameter.name, value)
        })
    }
}

fn first_segment_len(path: &str) -> usize {
    path.bytes()
        .position(|byte| byte == b'/')
        .unwrap_or(path.len())
}

impl<'a> Parameter<'a> {
    fn parse((segment_index, text): (usize, &'a str)) -> Option<Self> {
        let mut open_index = 0;
        loop {
            open_index += text[open_index..].find('{')?;
            if !text[open_index..].starts_with("{{") {
                break;
            }
            open_index += 2;
        }
        let close_index = open_index + text[open_index..].find('}')?;
        let name = &text[open_index + 1..close_index];
        let literal_len = |literal: &str| {
            percent_decode_str(&literal.replace("{{", "{").replace("}}", "}")).count()
        };
        Some(Self {
            name: name.trim_start_matches('*'),
            segment_index,
            prefix_len: literal_len(&text[..open_index]),
            suffix_len: literal_len(&text[close_index + 1..]),
            is_wildcard: name.starts_with('*'),
        })
    }
}

/// The suffix of `path` after its first `segment_count` segments, or `/` if that is empty.
pub(crate) fn strip_segments(path: &str, segment_count: usize) -> &str {
    let next_slash = path.match_indices('/').nth(segment_count);
    next_slash.map_or("/", |(index, _)| &path[index..])
}

/// The path of a route at `path` in a router nested at `prefix`.
pub(crate) fn join_paths(prefix: &str, path: &str) -> String {
    match path {
        "/" | "" => prefix.to_owned(),
        _ => format!("{}{path}", prefix.trim_end_matches('/')),
    }
}

/// The names of the parameters in a route's `path`.
#[cfg(feature = "openapi")]
pub(crate) fn list_parameter_names(path: &str) -> impl Iterator<Item = &str> {
    let parameters = path.split('/').enumerate().filter_map(Parameter::parse);
    parameters.map(|parameter| parameter.name)
}
