//! A serde deserializer for name-value pairs: path parameters, query strings and forms.
//!
//! One deserializer handles all three, so that they convert text identically and every error names
//! its field. The target type drives the parsing:
//!
//! - `Pairs` is the whole input. For a struct or map it groups the pairs by key.
//! - `Values` is one such group. If the names continue (`items[0][id]`) and the type is a list, a
//!   struct or a map, it advances each pair to its next key and groups again.
//!
//! Text that cannot be decoded is an error only if the type reads it.

mod pair;
mod pairs;
pub(super) mod urlencoded;
mod values;

use std::fmt;

pub(super) use pair::Pair;
use serde::de::DeserializeOwned;

use crate::response::HttpError;

/// The source of the pairs, which determines what `deserialize_any` yields.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum PairSource {
    /// A single parameter yields its value, and several yield a map.
    Path,
    /// Always yields a map.
    Form,
}

pub(super) fn from_pairs<T: DeserializeOwned>(
    pairs: &mut [Pair<'_>],
    source: PairSource,
) -> Result<T, Error> {
    T::deserialize(pairs::Pairs { pairs, source })
}

#[derive(Debug)]
pub(crate) struct Error {
    field: Option<String>,
    cause: String,
    /// No request can match the type, so the error is a bug in the application.
    pub(crate) is_type_mismatch: bool,
}

impl Error {
    pub(crate) fn new(cause: impl fmt::Display) -> Self {
        Self {
            field: None,
            cause: cause.to_string(),
            is_type_mismatch: false,
        }
    }

    fn new_type_mismatch(cause: impl fmt::Display) -> Self {
        Self {
            is_type_mismatch: true,
            ..Self::new(cause)
        }
    }

    pub(crate) fn in_field(mut self, name: &str) -> Self {
        self.field.get_or_insert_with(|| name.to_owned());
        self
    }

    /// Adds this error's field, if it has one, to `error`.
    pub(super) fn attach_to(&self, error: HttpError) -> HttpError {
        match &self.field {
            Some(field) => error.with_field(field, &self.cause),
            None => error,
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.field {
            Some(field) => write!(f, "{field}: {}", self.cause),
            None => f.write_str(&self.cause),
        }
    }
}

impl std::error::Error for Error {}

impl serde::de::Error for Error {
    fn custom<T: fmt::Display>(cause: T) -> Self {
        Self::new(cause)
    }
}
