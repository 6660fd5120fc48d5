//! Turning errors, panics and untrusted text into one log line.

use std::any::Any;
use std::error::Error;
use std::{fmt, iter};

/// A longer message is truncated. It may quote a request body.
const MAX_LINE_LEN: usize = 16 * 1024;
/// Bounds a `source()` chain that has a cycle.
const MAX_SOURCE_COUNT: usize = 32;

/// Escapes every character of `text` that could end a line, control a terminal or reorder the
/// displayed text, since a message may quote a client.
pub(super) fn escape_line(text: &str) -> String {
    let (retained, truncated) = text.split_at(text.floor_char_boundary(MAX_LINE_LEN));
    let mut line = String::with_capacity(retained.len());
    for character in retained.chars() {
        // U+2028 and U+2029 separate lines; the rest override the text direction.
        let is_layout = matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if character.is_control() || is_layout {
            line.extend(character.escape_default());
        } else {
            line.push(character);
        }
    }
    if !truncated.is_empty() {
        line += &format!("... ({} more bytes)", truncated.len());
    }
    line
}

/// "panicked", followed by the message in `payload` if it has one.
#[cold]
pub fn describe_panic(payload: &(dyn Any + Send)) -> String {
    let formatted = payload.downcast_ref::<String>().map(String::as_str);
    match formatted.or_else(|| payload.downcast_ref::<&str>().copied()) {
        Some(message) => format!("panicked: {message}"),
        None => "panicked".to_owned(),
    }
}

/// Displays an error and its `source()` chain as `error: source: root cause`.
pub struct ErrorChain<'a>(pub &'a (dyn Error + 'a));

impl fmt::Display for ErrorChain<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = self.0.to_string();
        for source in
            iter::successors(self.0.source(), |&error| error.source()).take(MAX_SOURCE_COUNT)
        {
            let message = source.to_string();
            // Many errors end their own message with their source's, or have no other.
            let is_repeated = text
                .strip_suffix(&message)
                .is_some_and(|prefix| prefix.is_empty() || prefix.ends_with(": "));
            if !is_repeated {
                text = format!("{text}: {message}");
            }
        }
        formatter.write_str(&text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug)]
    struct TestError(&'static str, Option<&'static TestError>);

    impl fmt::Display for TestError {
        fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
            formatter.write_str(self.0)
        }
    }

    impl Error for TestError {
        fn source(&self) -> Option<&(dyn Error + 'static)> {
            self.1.map(|source| source as _)
        }
    }

    #[test]
    fn line_breaks_terminal_escapes_and_direction_overrides_are_escaped() {
        assert_eq!(
            escape_line("a\nb\r\x1b[2J\u{9b}\u{85}\u{2028}\u{202e} Zoë \"€\""),
            r#"a\nb\r\u{1b}[2J\u{9b}\u{85}\u{2028}\u{202e} Zoë "€""#
        );
    }

    #[test]
    fn a_long_message_is_truncated_at_a_character_boundary() {
        let expected = "€".repeat(MAX_LINE_LEN / 3) + "... (13617 more bytes)";
        assert_eq!(escape_line(&"€".repeat(10_000)), expected);
    }

    #[test]
    fn an_error_chain_names_each_cause_once() {
        static ROOT: TestError = TestError("refused", None);
        static CONNECT: TestError = TestError("cannot connect: refused", Some(&ROOT));
        static CYCLE: TestError = TestError("cycle", Some(&CYCLE));
        assert_eq!(
            ErrorChain(&TestError("query failed", Some(&CONNECT))).to_string(),
            "query failed: cannot connect: refused"
        );
        assert_eq!(ErrorChain(&CYCLE).to_string(), "cycle");
    }
}
