//! Elements of HTTP's grammar.

/// The items of a comma-separated field, without the empty ones.
pub(crate) fn split_list(value: &[u8]) -> impl Iterator<Item = &[u8]> {
    value
        .split(|&byte| byte == b',')
        .map(<[u8]>::trim_ascii)
        .filter(|item| !item.is_empty())
}

/// Accepts digits only; `str::parse` would also accept a sign.
pub(crate) fn parse_decimal(digits: &[u8]) -> Option<u64> {
    digits.first()?;
    digits.iter().try_fold(0u64, |number, &digit| {
        number
            .checked_mul(10)?
            .checked_add(char::from(digit).to_digit(10)?.into())
    })
}

/// The set of letters, digits and `others`.
const fn build_byte_set(mut others: &[u8]) -> [bool; 256] {
    let mut set = [false; 256];
    let mut index = 0;
    while index < set.len() {
        set[index] = (index as u8).is_ascii_alphanumeric();
        index += 1;
    }
    while let [other, rest @ ..] = others {
        set[*other as usize] = true;
        others = rest;
    }
    set
}

/// RFC 9110's `token`.
pub(crate) static TOKEN_BYTES: [bool; 256] = build_byte_set(b"!#$%&'*+-.^_`|~");

/// RFC 3986's `reg-name`, `path` and `query`; the last with the brackets of `a[]=1`.
static REG_NAME_BYTES: [bool; 256] = build_byte_set(b"-._~%!$&'()*+,;=");
pub(crate) static PATH_BYTES: [bool; 256] = build_byte_set(b"-._~%!$&'()*+,;=:@/");
pub(crate) static QUERY_BYTES: [bool; 256] = build_byte_set(b"-._~%!$&'()*+,;=:@/?[]");

/// The length of the longest prefix of `bytes` that is within `set`.
#[inline]
pub(crate) fn count_prefix(bytes: &[u8], set: &[bool; 256]) -> usize {
    bytes
        .iter()
        .position(|&byte| !set[usize::from(byte)])
        .unwrap_or(bytes.len())
}

/// Whether `value` is RFC 9110's `uri-host [ ":" port ]`, which has no user information.
#[inline]
pub(crate) fn is_valid_host(value: &[u8]) -> bool {
    let after_name = match value {
        [b'[', literal @ ..] => {
            let is_literal_byte = |&&byte: &&u8| byte == b':' || REG_NAME_BYTES[usize::from(byte)];
            match &literal[literal.iter().take_while(is_literal_byte).count()..] {
                [b']', rest @ ..] => rest,
                _ => return false,
            }
        }
        _ => &value[count_prefix(value, &REG_NAME_BYTES)..],
    };
    match after_name {
        [] => true,
        [b':', port @ ..] => port.iter().all(u8::is_ascii_digit),
        _ => false,
    }
}
