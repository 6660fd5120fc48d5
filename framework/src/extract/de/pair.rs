//! One name-value pair, with a cursor into its name.

use std::borrow::Cow;
use std::collections::HashMap;
use std::mem;
use std::ops::Range;

use super::Error;
use crate::extract::charset::DecodeError;

/// Decoded text, or the error to report if it is read.
pub(super) type Text<'a> = Result<Cow<'a, str>, Box<DecodeError>>;

pub(in crate::extract) struct Pair<'a> {
    name: Text<'a>,
    pub(super) value: Text<'a>,
    /// The range of the current key in `name`: for `items[0][id]`, that of `items`, `0` or `id`.
    key_range: Range<usize>,
    /// The length of the name up to and including the current key and its closing bracket.
    pub(super) prefix_len: usize,
    /// Whether the name continues with an index or a member. A final `[]` is neither.
    pub(super) has_subkey: bool,
    /// The sort key by which pairs are grouped.
    pub(super) rank: usize,
}

impl Default for Pair<'_> {
    fn default() -> Self {
        Self::new(Ok("".into()), Ok("".into()))
    }
}

impl<'a> Pair<'a> {
    #[inline]
    pub(in crate::extract) fn new(name: Text<'a>, value: Text<'a>) -> Self {
        let mut pair = Self {
            name,
            value,
            key_range: 0..0,
            prefix_len: 0,
            has_subkey: false,
            rank: 0,
        };
        pair.prefix_len = pair.name().len();
        pair.key_range.end = pair.prefix_len;
        pair
    }

    /// The whole name; U+FFFD if it cannot be decoded.
    #[inline]
    pub(super) fn name(&self) -> &str {
        self.name.as_deref().unwrap_or("\u{fffd}")
    }

    #[inline]
    pub(super) fn key(&self) -> &str {
        &self.name()[self.key_range.clone()]
    }

    /// A pair whose value is the current key of this one.
    #[inline]
    pub(super) fn key_to_pair(&self) -> Self {
        let key = match &self.name {
            Ok(Cow::Borrowed(name)) => Ok(name[self.key_range.clone()].into()),
            Ok(Cow::Owned(_)) => Ok(self.key().to_owned().into()),
            Err(error) => Err(error.clone()),
        };
        Self::new(Ok("".into()), key)
    }

    /// The part of the name after the current key.
    pub(super) fn suffix(&self) -> &str {
        &self.name()[self.prefix_len..]
    }

    fn set_key_range(&mut self, key_range: Range<usize>, is_bracketed: bool) {
        self.prefix_len = key_range.end + usize::from(is_bracketed);
        self.key_range = key_range;
        self.has_subkey = !matches!(self.suffix(), "" | "[]");
    }

    /// Shortens the key of `field[..]` to `field`, if that is in `fields` and the whole key is not.
    pub(super) fn split_at_field(&mut self, fields: &[&str]) {
        if self.key_range.start == 0
            && let Some(len) = self.name().bytes().position(|byte| byte == b'[')
            && fields.contains(&&self.name()[..len])
            && !fields.contains(&self.key())
        {
            self.set_key_range(0..len, false);
        }
    }

    /// Moves the cursor to the next key, which is written `[key]` or `.key`. Without one, the key
    /// becomes empty.
    pub(super) fn advance_key(&mut self) -> Result<(), Error> {
        // The deserializer recurses once for each key.
        const MAX_DEPTH: usize = 32;
        let (start, suffix) = (self.prefix_len, self.suffix());
        let fail = |cause| Err(Error::new(cause).in_field(self.name()));
        if self.key_range.start == 0 && suffix.matches(['[', '.']).nth(MAX_DEPTH).is_some() {
            return fail(format!(
                "the name is nested more than {MAX_DEPTH} levels deep"
            ));
        }
        let key_range = if suffix.is_empty() {
            start..start
        } else if let Some(key) = suffix.strip_prefix('.') {
            start + 1..start + 1 + key.find(['[', '.']).unwrap_or(key.len())
        } else if let Some(len) = suffix.strip_prefix('[').and_then(|key| key.find(']')) {
            start + 1..start + 1 + len
        } else {
            return fail(format!("expected `[key]`, found `{suffix}`"));
        };
        self.set_key_range(key_range, suffix.starts_with('['));
        Ok(())
    }

    pub(super) fn take_value(&mut self) -> Text<'a> {
        mem::replace(&mut self.value, Ok("".into()))
    }
}

/// Makes pairs with equal keys adjacent, in the order of each key's first occurrence.
pub(super) fn group_by_key(pairs: &mut [Pair<'_>]) {
    // Up to this count, comparing all keys is faster than hashing them.
    const MAX_LINEAR_SCAN_LEN: usize = 16;
    let is_repeated = |index: usize| {
        pairs[..index]
            .iter()
            .any(|pair| pair.key() == pairs[index].key())
    };
    if pairs.len() <= MAX_LINEAR_SCAN_LEN && !(0..pairs.len()).any(is_repeated) {
        return;
    }
    let mut first_indices = HashMap::new();
    let find_rank = |(index, pair)| *first_indices.entry(Pair::key(pair)).or_insert(index);
    let ranks: Vec<usize> = pairs.iter().enumerate().map(find_rank).collect();
    drop(first_indices);
    for (pair, rank) in pairs.iter_mut().zip(ranks) {
        pair.rank = rank;
    }
    sort_by_rank(pairs);
}

pub(super) fn sort_by_rank(pairs: &mut [Pair<'_>]) {
    if !pairs.is_sorted_by_key(|pair| pair.rank) {
        pairs.sort_by_key(|pair| pair.rank);
    }
}
