//! Header values of the shape `kind; name=value; name="quoted value"`.

use std::borrow::Cow;

/// A `Content-Type` or `Content-Disposition` value.
#[derive(Clone, Copy)]
pub(crate) struct MediaType<'a> {
    essence: &'a [u8],
    parameters: &'a [u8],
}

/// The bytes before and after the first `separator`; all of them and none if it is absent.
#[inline]
pub(crate) fn split_at_byte(bytes: &[u8], separator: u8) -> (&[u8], &[u8]) {
    match bytes.iter().position(|&byte| byte == separator) {
        Some(index) => (&bytes[..index], &bytes[index + 1..]),
        None => (bytes, &[]),
    }
}

impl<'a> MediaType<'a> {
    pub(crate) fn new(value: &'a [u8]) -> Self {
        let (essence, parameters) = split_at_byte(value, b';');
        Self {
            essence: essence.trim_ascii(),
            parameters,
        }
    }

    pub(crate) fn has_essence(self, essence: &str) -> bool {
        self.essence.eq_ignore_ascii_case(essence.as_bytes())
    }

    pub(crate) fn starts_with(self, prefix: &str) -> bool {
        let start = self.essence.get(..prefix.len());
        start.is_some_and(|start| start.eq_ignore_ascii_case(prefix.as_bytes()))
    }

    pub(crate) fn is_json(self) -> bool {
        let suffix = self.essence.last_chunk::<5>();
        self.has_essence("application/json")
            || self.starts_with("application/")
                && suffix.is_some_and(|suffix| suffix.eq_ignore_ascii_case(b"+json"))
    }

    pub(crate) fn find_parameter(self, parameter_name: &str) -> Option<Cow<'a, [u8]>> {
        let mut rest = self.parameters;
        while !rest.is_empty() {
            let (parameter, following) = split_at_byte(rest, b';');
            let (name, value) = split_at_byte(parameter, b'=');
            let value = value.trim_ascii_start();
            let parsed_value;
            (parsed_value, rest) = match value.first() {
                Some(b'"') => unquote(&rest[parameter.len() - value.len() + 1..]),
                _ => (Cow::Borrowed(value.trim_ascii_end()), following),
            };
            if name
                .trim_ascii()
                .eq_ignore_ascii_case(parameter_name.as_bytes())
            {
                return Some(parsed_value);
            }
        }
        None
    }
}

/// Splits `text"; rest` into the text and the rest.
///
/// Browsers and curl send a backslash unescaped and a quote as `%22`, while some libraries send a
/// quote as `\"`. So a backslash is literal, except before a quote that cannot be the closing one.
fn unquote(input: &[u8]) -> (Cow<'_, [u8]>, &[u8]) {
    let (mut text, mut rest) = (Vec::new(), input);
    loop {
        rest = match rest {
            [b'\\', b'"', rest @ ..] if !is_parameter_end(rest) => {
                text.push(b'"');
                rest
            }
            [b'"', ..] | [] => return (Cow::Owned(text), split_at_byte(rest, b';').1),
            [byte, rest @ ..] => {
                text.push(*byte);
                rest
            }
        };
    }
}

/// Whether `rest` is the end of the header value or the start of `; name=`.
fn is_parameter_end(rest: &[u8]) -> bool {
    let [b';', next @ ..] = rest.trim_ascii_start() else {
        return rest.trim_ascii_start().is_empty();
    };
    let mut next = next.trim_ascii_start().iter();
    let after_name = next.find(|byte| !(byte.is_ascii_alphanumeric() || b"-_*".contains(byte)));
    matches!(after_name, None | Some(b'='))
}

/// The trimmed, non-empty elements of a header whose value is a comma-separated list.
pub(crate) fn split_list<'a>(
    values: impl IntoIterator<Item = &'a [u8]>,
) -> impl Iterator<Item = &'a [u8]> {
    let elements = values
        .into_iter()
        .flat_map(|value| value.split(|&byte| byte == b','));
    elements
        .map(<[u8]>::trim_ascii)
        .filter(|element| !element.is_empty())
}
