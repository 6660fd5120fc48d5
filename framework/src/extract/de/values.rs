//! The pairs that share one key, as a single value, a list, a struct or a map.

use std::borrow::Cow;
use std::{any, fmt, slice, str::FromStr};

use serde::de::value::CowStrDeserializer;
use serde::de::{DeserializeSeed, Deserializer, IntoDeserializer, SeqAccess, Visitor};

use super::pair::{Text, sort_by_rank};
use super::pairs::Entries;
use super::{Error, Pair};

/// One or more pairs with equal keys.
pub(super) struct Values<'p, 'a> {
    pairs: &'p mut [Pair<'a>],
    /// In a map a repeated key replaces the entry; in a struct it is ambiguous.
    is_map_entry: bool,
}

impl<'p, 'a> Values<'p, 'a> {
    pub(super) fn from_pair(pair: &'p mut Pair<'a>) -> Self {
        Self {
            pairs: slice::from_mut(pair),
            is_map_entry: false,
        }
    }

    /// Deserializes `pairs`, and adds their name up to the current key to any error.
    pub(super) fn deserialize_field<T: DeserializeSeed<'a>>(
        pairs: &mut [Pair<'a>],
        is_map_entry: bool,
        seed: T,
    ) -> Result<T::Value, Error> {
        // Deserializing advances and reorders the pairs, but all of their names have this prefix.
        let prefix_len = pairs[0].prefix_len;
        seed.deserialize(Values {
            pairs,
            is_map_entry,
        })
        .map_err(|error| {
            let name = pairs[0].name();
            error.in_field(name.get(..prefix_len).unwrap_or(name))
        })
    }

    fn has_subkeys(&self) -> bool {
        self.pairs.iter().any(|pair| pair.has_subkey)
    }

    #[inline]
    fn take_text(self) -> Result<Text<'a>, Error> {
        match self.pairs {
            [pair] if !pair.has_subkey => Ok(pair.take_value()),
            _ => self.take_last_text(),
        }
    }

    #[cold]
    fn take_last_text(self) -> Result<Text<'a>, Error> {
        if let Some(pair) = self.pairs.iter().find(|pair| pair.has_subkey) {
            let error = Error::new("the field takes a single value, not an index or a member");
            return Err(error.in_field(pair.name()));
        }
        match self.pairs {
            [.., pair] if self.is_map_entry => Ok(pair.take_value()),
            pairs => Err(Error::new(format_args!(
                "given {} times, but takes one value",
                pairs.len()
            ))),
        }
    }

    #[inline]
    fn take_str(self) -> Result<Cow<'a, str>, Error> {
        self.take_text()?.map_err(Error::new)
    }

    fn parse<T: FromStr<Err: fmt::Display>>(self) -> Result<T, Error> {
        let text = self.take_str()?;
        text.parse().map_err(|cause| {
            let type_name = any::type_name::<T>();
            Error::new(format_args!(
                "cannot parse `{text}` as {type_name}: {cause}"
            ))
        })
    }

    fn visit_entries<V: Visitor<'a>>(self, is_map: bool, visitor: V) -> Result<V::Value, Error> {
        if !self.has_subkeys() {
            // The visitor reports that it expected something other than text.
            return self.deserialize_any(visitor);
        }
        for pair in self.pairs.iter_mut() {
            if !pair.has_subkey {
                return Err(Error::new("expected a member, as in `name[member]`"));
            }
            pair.advance_key()?;
        }
        visitor.visit_map(Entries::new(self.pairs, is_map))
    }
}

/// The elements of a list: `tag=a`, `tag[]=a`, `tag[0]=a` or `tag[0][name]=a`.
struct ListElements<'p, 'a>(&'p mut [Pair<'a>]);

impl<'p, 'a> ListElements<'p, 'a> {
    /// Orders `pairs` by index. Gaps are closed, so an index does not determine any allocation.
    fn new(pairs: &'p mut [Pair<'a>]) -> Result<Self, Error> {
        for pair in pairs.iter_mut() {
            pair.advance_key()?;
            pair.rank = match pair.key().parse() {
                Ok(index) => index,
                Err(_) if pair.key().is_empty() && pair.suffix().is_empty() => usize::MAX,
                Err(_) => {
                    return Err(Error::new("expected a numeric list index").in_field(pair.name()));
                }
            };
        }
        sort_by_rank(pairs);
        Ok(Self(pairs))
    }
}

impl<'de> SeqAccess<'de> for ListElements<'_, 'de> {
    type Error = Error;

    fn next_element_seed<T: DeserializeSeed<'de>>(
        &mut self,
        seed: T,
    ) -> Result<Option<T::Value>, Error> {
        let is_same_element = |a: &Pair<'_>, b: &Pair<'_>| {
            a.rank == b.rank && !a.suffix().is_empty() && !b.suffix().is_empty()
        };
        let len = self.0.chunk_by(is_same_element).next().map(<[_]>::len);
        let element = len.and_then(|len| self.0.split_off_mut(..len));
        element
            .map(|pairs| Values::deserialize_field(pairs, false, seed))
            .transpose()
    }
}

macro_rules! forward_to_parse {
    ($($method:ident $visit:ident)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            visitor.$visit(self.parse()?)
        }
    )*};
}

impl<'de> Deserializer<'de> for Values<'_, 'de> {
    type Error = Error;

    forward_to_parse! {
        deserialize_i8 visit_i8 deserialize_i16 visit_i16 deserialize_i32 visit_i32
        deserialize_i64 visit_i64 deserialize_i128 visit_i128
        deserialize_u8 visit_u8 deserialize_u16 visit_u16 deserialize_u32 visit_u32
        deserialize_u64 visit_u64 deserialize_u128 visit_u128
        deserialize_f32 visit_f32 deserialize_f64 visit_f64 deserialize_char visit_char
    }

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.has_subkeys() {
            let subkey = self.pairs[0].suffix().as_bytes().get(1);
            return match subkey {
                Some(b'0'..=b'9') => self.deserialize_seq(visitor),
                _ => self.deserialize_map(visitor),
            };
        }
        if self.pairs.len() > 1 {
            return self.deserialize_seq(visitor);
        }
        match self.take_text()? {
            Ok(Cow::Borrowed(text)) => visitor.visit_borrowed_str(text),
            Ok(Cow::Owned(text)) => visitor.visit_string(text),
            // A struct ignores such a key, and `#[serde(flatten)]` buffers such a value. Either
            // fails only if a field reads it as text.
            Err(error) => visitor.visit_byte_buf(error.bytes),
        }
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.visit_entries(true, visitor)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.visit_entries(false, visitor)
    }

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.take_str()? {
            Cow::Borrowed(text) => visitor.visit_borrowed_str(text),
            Cow::Owned(text) => visitor.visit_string(text),
        }
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_str(visitor)
    }

    /// A checked checkbox sends `on`, Python sends `True`, and PHP `1`.
    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let text = self.take_str()?;
        let is_any_of = |words: [&str; 4]| words.iter().any(|word| text.eq_ignore_ascii_case(word));
        if is_any_of(["true", "on", "1", "yes"]) {
            visitor.visit_bool(true)
        } else if is_any_of(["false", "off", "0", "no"]) {
            visitor.visit_bool(false)
        } else {
            Err(Error::new(format_args!(
                "cannot parse `{text}` as bool: use `true` or `false`"
            )))
        }
    }

    /// Browsers send a field left blank as an empty value.
    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match &*self.pairs {
            [pair] if !pair.has_subkey && pair.value.as_ref().is_ok_and(|text| text.is_empty()) => {
                visitor.visit_none()
            }
            _ => visitor.visit_some(self),
        }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let mut elements = ListElements::new(self.pairs)?;
        let value = visitor.visit_seq(&mut elements)?;
        match elements.0.len() {
            0 => Ok(value),
            count => Err(Error::new(format_args!(
                "has {count} more value(s) than the type takes"
            ))),
        }
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, _: usize, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_seq(visitor)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_enum(CowStrDeserializer::new(self.take_str()?))
    }

    fn deserialize_unit<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    serde::forward_to_deserialize_any! {
        bytes byte_buf unit_struct tuple_struct identifier
    }
}

impl<'de> IntoDeserializer<'de, Error> for Values<'_, 'de> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}
