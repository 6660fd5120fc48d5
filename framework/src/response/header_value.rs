use std::borrow::Cow;

use http::header::InvalidHeaderValue;
use http::{HeaderName, HeaderValue};

/// A value of a header in a response tuple.
///
/// Unlike `TryInto<HeaderValue>`, it accepts non-ASCII text, which is sent as UTF-8. For a file
/// name, use [`ContentDisposition`](super::ContentDisposition), which every client decodes.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a header value",
    note = "convert it to a `String` or a `HeaderValue`, or implement `IntoHeaderValue`"
)]
pub trait IntoHeaderValue {
    /// Converts the value. Fails if it contains a control character other than a tab.
    fn into_header_value(self) -> Result<HeaderValue, InvalidHeaderValue>;
}

macro_rules! impl_into_header_value {
    ($($($type:ty),+ => |$value:ident| $convert:expr;)*) => {$($(
        impl IntoHeaderValue for $type {
            fn into_header_value(self) -> Result<HeaderValue, InvalidHeaderValue> {
                let $value = self;
                $convert
            }
        }
    )+)*};
}

impl_into_header_value! {
    &str, &String, Cow<'_, str> => |text| HeaderValue::from_bytes(text.as_bytes());
    &[u8] => |bytes| HeaderValue::from_bytes(bytes);
    String => |text| text.into_bytes().try_into();
    Vec<u8> => |bytes| bytes.try_into();
    HeaderValue => |value| Ok(value);
    &HeaderValue, HeaderName, super::ContentDisposition => |value| Ok(value.into());
    u16, i16, u32, i32, u64, i64, usize, isize => |number| Ok(number.into());
}
