//! A copy of a new span's attributes that another thread can use.
//!
//! Field values borrow from the caller and need not be `Sync`, and their `Debug` code may read
//! thread-locals. So the caller formats them, and each keeps the type that a visitor sees.

use std::error::Error;
use std::fmt;

use tracing_core::Metadata;
use tracing_core::field::{self, Field, Value, Visit};
use tracing_core::span::{Attributes, Id};

/// Bounds a `source()` chain that has a cycle.
const MAX_SOURCE_COUNT: usize = 32;

pub(super) struct OwnedAttributes {
    metadata: &'static Metadata<'static>,
    is_root: bool,
    explicit_parent: Option<Id>,
    /// Indexed by field.
    values: Vec<Option<Box<dyn Value + Send>>>,
}

impl OwnedAttributes {
    pub(super) fn copy_from(attributes: &Attributes<'_>) -> Self {
        let mut copy = Self {
            metadata: attributes.metadata(),
            is_root: attributes.is_root(),
            explicit_parent: attributes.parent().cloned(),
            values: attributes
                .metadata()
                .fields()
                .iter()
                .map(|_| None)
                .collect(),
        };
        attributes.record(&mut copy);
        copy
    }

    pub(super) fn with_borrowed<T>(self, callback: impl FnOnce(&Attributes<'_>) -> T) -> T {
        let values: Vec<Option<&dyn Value>> = self
            .values
            .iter()
            .map(|value| value.as_deref().map(|value| value as _))
            .collect();
        let values = self.metadata.fields().value_set_all(&values);
        callback(&match self.explicit_parent {
            Some(parent) => Attributes::child_of(parent, self.metadata, &values),
            None if self.is_root => Attributes::new_root(self.metadata, &values),
            None => Attributes::new(self.metadata, &values),
        })
    }

    fn set_value(&mut self, field: &Field, value: impl Value + Send + 'static) {
        self.values[field.index()] = Some(Box::new(value));
    }
}

macro_rules! record_by_copy {
    ($($method:ident: $type:ty),+) => {$(
        fn $method(&mut self, field: &Field, value: $type) {
            self.set_value(field, value);
        }
    )+};
}

impl Visit for OwnedAttributes {
    record_by_copy! {
        record_bool: bool, record_f64: f64, record_i64: i64, record_u64: u64, record_i128: i128,
        record_u128: u128
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.set_value(field, value.to_owned());
    }

    fn record_bytes(&mut self, field: &Field, value: &[u8]) {
        self.set_value(field, Box::<[u8]>::from(value));
    }

    fn record_error(&mut self, field: &Field, value: &(dyn Error + 'static)) {
        let copy: Box<dyn Error + Send> = OwnedError::copy_from(value, MAX_SOURCE_COUNT);
        self.set_value(field, copy);
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.set_value(field, field::display(format!("{value:?}")));
    }
}

struct OwnedError {
    display_text: String,
    debug_text: String,
    source: Option<Box<OwnedError>>,
}

impl OwnedError {
    fn copy_from(error: &dyn Error, max_source_count: usize) -> Box<Self> {
        let source = error.source().zip(max_source_count.checked_sub(1));
        Box::new(Self {
            display_text: error.to_string(),
            debug_text: format!("{error:?}"),
            source: source.map(|(source, max_count)| Self::copy_from(source, max_count)),
        })
    }
}

impl fmt::Display for OwnedError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.display_text)
    }
}

impl fmt::Debug for OwnedError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.debug_text)
    }
}

impl Error for OwnedError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        self.source.as_deref().map(|source| source as _)
    }
}
