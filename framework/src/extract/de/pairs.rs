//! All the pairs of a request, as a struct, map, sequence, tuple or single value.

use std::{mem, slice};

use serde::de::value::SeqDeserializer;
use serde::de::{DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};

use super::pair::group_by_key;
use super::values::Values;
use super::{Error, Pair, PairSource};

pub(super) struct Pairs<'p, 'a> {
    pub(super) pairs: &'p mut [Pair<'a>],
    pub(super) source: PairSource,
}

impl<'de> Pairs<'_, 'de> {
    fn check_len(&self, expected_len: usize) -> Result<(), Error> {
        match self.pairs.len() {
            len if len == expected_len => Ok(()),
            len => Err(Error::new_type_mismatch(format_args!(
                "the type takes {expected_len} value(s), but there are {len}; use a struct, or a \
                 tuple with one element for each"
            ))),
        }
    }

    fn read_single<T>(
        self,
        read: impl FnOnce(Values<'_, 'de>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.check_len(1)?;
        let pair = &mut self.pairs[0];
        read(Values::from_pair(pair)).map_err(|error| error.in_field(pair.name()))
    }
}

macro_rules! forward_to_single_value {
    ($($method:ident)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            self.read_single(|value| value.$method(visitor))
        }
    )*};
}

impl<'de> Deserializer<'de> for Pairs<'_, 'de> {
    type Error = Error;

    forward_to_single_value! {
        deserialize_bool deserialize_char deserialize_str deserialize_string
        deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64 deserialize_i128
        deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64 deserialize_u128
        deserialize_f32 deserialize_f64 deserialize_bytes deserialize_byte_buf
    }

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match (self.source, self.pairs.len()) {
            (PairSource::Path, 1) => self.deserialize_str(visitor),
            _ => self.deserialize_map(visitor),
        }
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_map(Entries::new(self.pairs, true))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        for pair in self.pairs.iter_mut() {
            pair.split_at_field(fields);
        }
        visitor.visit_map(Entries::new(self.pairs, false))
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_seq(Elements(self.pairs.iter_mut()))
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, len: usize, visitor: V) -> Result<V::Value, Error> {
        self.check_len(len)?;
        self.deserialize_seq(visitor)
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        len: usize,
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.deserialize_tuple(len, visitor)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.pairs {
            [] => visitor.visit_none(),
            _ => visitor.visit_some(self),
        }
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.read_single(|value| value.deserialize_enum(name, variants, visitor))
    }

    fn deserialize_unit<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    fn deserialize_unit_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    serde::forward_to_deserialize_any! { identifier ignored_any }
}

/// Groups of pairs with equal keys, as the entries of a map or the fields of a struct.
pub(super) struct Entries<'p, 'a> {
    remaining: &'p mut [Pair<'a>],
    current: &'p mut [Pair<'a>],
    is_map: bool,
}

impl<'p, 'a> Entries<'p, 'a> {
    pub(super) fn new(pairs: &'p mut [Pair<'a>], is_map: bool) -> Self {
        group_by_key(pairs);
        Self {
            remaining: pairs,
            current: &mut [],
            is_map,
        }
    }
}

impl<'de> MapAccess<'de> for Entries<'_, 'de> {
    type Error = Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(
        &mut self,
        seed: K,
    ) -> Result<Option<K::Value>, Error> {
        let mut groups = mem::take(&mut self.remaining);
        let Some(group) = groups.chunk_by(|a, b| a.key() == b.key()).next() else {
            return Ok(None);
        };
        let (mut key, len) = (group[0].key_to_pair(), group.len());
        self.current = groups.split_off_mut(..len).unwrap_or_default();
        self.remaining = groups;
        seed.deserialize(Values::from_pair(&mut key)).map(Some)
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, Error> {
        Values::deserialize_field(self.current, self.is_map, seed)
    }
}

/// The pairs as the elements of a sequence.
struct Elements<'p, 'a>(slice::IterMut<'p, Pair<'a>>);

impl<'de> SeqAccess<'de> for Elements<'_, 'de> {
    type Error = Error;

    fn next_element_seed<T: DeserializeSeed<'de>>(
        &mut self,
        seed: T,
    ) -> Result<Option<T::Value>, Error> {
        let read = |pair: &mut Pair<'de>| {
            seed.deserialize(Element(pair))
                .map_err(|error| error.in_field(pair.name()))
        };
        self.0.next().map(read).transpose()
    }
}

/// One pair: `(name, value)` to a type that requests a tuple, and the value to any other.
struct Element<'p, 'a>(&'p mut Pair<'a>);

macro_rules! forward_to_value {
    ($($method:ident($($argument:ident: $type:ty),*))*) => {$(
        fn $method<V: Visitor<'de>>(self, $($argument: $type,)* visitor: V) -> Result<V::Value, Error> {
            Values::from_pair(self.0).$method($($argument,)* visitor)
        }
    )*};
}

impl<'de> Deserializer<'de> for Element<'_, 'de> {
    type Error = Error;

    fn deserialize_tuple<V: Visitor<'de>>(self, _: usize, visitor: V) -> Result<V::Value, Error> {
        let mut name = self.0.key_to_pair();
        let name_and_value = [Values::from_pair(&mut name), Values::from_pair(self.0)];
        SeqDeserializer::new(name_and_value.into_iter()).deserialize_any(visitor)
    }

    forward_to_value! {
        deserialize_any() deserialize_bool() deserialize_option() deserialize_char()
        deserialize_i8() deserialize_i16() deserialize_i32() deserialize_i64() deserialize_i128()
        deserialize_u8() deserialize_u16() deserialize_u32() deserialize_u64() deserialize_u128()
        deserialize_f32() deserialize_f64() deserialize_unit()
        deserialize_newtype_struct(name: &'static str)
        deserialize_enum(name: &'static str, variants: &'static [&'static str])
    }

    serde::forward_to_deserialize_any! {
        str string bytes byte_buf unit_struct seq tuple_struct map struct identifier ignored_any
    }
}
