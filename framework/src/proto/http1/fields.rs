//! The request fields that the server itself acts on. A head whose framing a proxy could interpret
//! differently is refused, which prevents request smuggling.

use http::{StatusCode, Version};

use super::decode::{DecodedRequest, Framing, MAX_COMPONENT_LEN};
use crate::proto::common::error::RequestError;
use crate::proto::common::head::RequestHead;
use crate::proto::common::syntax::{parse_decimal, split_list};
use crate::proto::common::target::HostValidator;

const CHUNKED_NOT_LAST: RequestError =
    RequestError::bad_request("chunked must be the last transfer coding, once");

#[derive(Default)]
pub(super) struct ConnectionFields {
    host: HostValidator,
    content_length: Option<u64>,
    has_transfer_encoding: bool,
    is_chunked: bool,
    has_other_coding: bool,
    close: bool,
    keep_alive: bool,
    expects_continue: bool,
    has_unknown_expectation: bool,
}

impl ConnectionFields {
    /// `name` is a token, and `value` has no space around it.
    #[inline(always)]
    pub(super) fn record_field(&mut self, name: &[u8], value: &[u8]) -> Result<(), RequestError> {
        match name.len() {
            4 if is_field_name(name, b"host") => self.host.record_field(value)?,
            6 if is_field_name(name, b"expect") => {
                for expectation in split_list(value) {
                    let is_known = expectation.eq_ignore_ascii_case(b"100-continue");
                    self.expects_continue |= is_known;
                    self.has_unknown_expectation |= !is_known;
                }
            }
            10 if is_field_name(name, b"connection") => {
                for option in split_list(value) {
                    self.close |= option.eq_ignore_ascii_case(b"close");
                    self.keep_alive |= option.eq_ignore_ascii_case(b"keep-alive");
                }
            }
            14 if is_field_name(name, b"content-length") => {
                for item in value.split(|&byte| byte == b',') {
                    let content_length = parse_decimal(item.trim_ascii());
                    let content_length = content_length.ok_or(RequestError::bad_request(
                        "Content-Length is not a decimal number",
                    ))?;
                    if self
                        .content_length
                        .replace(content_length)
                        .is_some_and(|other| other != content_length)
                    {
                        return Err(RequestError::bad_request(
                            "the Content-Length values disagree",
                        ));
                    }
                }
            }
            17 if is_field_name(name, b"transfer-encoding") => {
                self.record_transfer_codings(value)?
            }
            len if len > MAX_COMPONENT_LEN => {
                return Err(RequestError::head_too_large("a field's name is too long"));
            }
            _ => {}
        }
        Ok(())
    }

    fn record_transfer_codings(&mut self, value: &[u8]) -> Result<(), RequestError> {
        self.has_transfer_encoding = true;
        if split_list(value).next().is_none() {
            return Err(RequestError::bad_request("Transfer-Encoding is empty"));
        }
        for coding in split_list(value) {
            if self.is_chunked {
                return Err(CHUNKED_NOT_LAST);
            }
            self.is_chunked = coding.eq_ignore_ascii_case(b"chunked");
            self.has_other_coding |= !self.is_chunked;
        }
        Ok(())
    }

    /// Validates the combination of fields, after all fields of `head` are recorded.
    #[inline(always)]
    pub(super) fn finish<'a>(
        &self,
        head: RequestHead<'a>,
    ) -> Result<DecodedRequest<'a>, RequestError> {
        let is_http_11 = head.version == Version::HTTP_11;
        if is_http_11 && !self.host.has_host() {
            return Err(RequestError::MISSING_HOST);
        }
        if is_http_11 && self.has_unknown_expectation {
            return Err(RequestError::new(
                StatusCode::EXPECTATION_FAILED,
                "only 100-continue can be expected",
            ));
        }
        Ok(DecodedRequest {
            framing: self.select_framing(is_http_11)?,
            keep_alive: !self.close && (is_http_11 || self.keep_alive),
            expects_continue: is_http_11 && self.expects_continue,
            head,
        })
    }

    /// RFC 9112, 6.1 and 6.3.
    #[inline]
    fn select_framing(&self, is_http_11: bool) -> Result<Framing, RequestError> {
        if !self.has_transfer_encoding {
            Ok(Framing::Length(self.content_length.unwrap_or(0)))
        } else if !is_http_11 {
            Err(RequestError::bad_request(
                "HTTP/1.0 has no Transfer-Encoding",
            ))
        } else if self.content_length.is_some() {
            Err(RequestError::bad_request(
                "the request has both Content-Length and Transfer-Encoding",
            ))
        } else if !self.is_chunked {
            Err(CHUNKED_NOT_LAST)
        } else if self.has_other_coding {
            Err(RequestError::new(
                StatusCode::NOT_IMPLEMENTED,
                "only the chunked coding is supported",
            ))
        } else {
            Ok(Framing::Chunked)
        }
    }
}

/// Compares a token with a name of lower-case letters and hyphens. Setting bit 5 maps no other
/// token character onto those.
#[inline]
fn is_field_name<const N: usize>(token: &[u8], name: &[u8; N]) -> bool {
    <[u8; N]>::try_from(token).is_ok_and(|token| token.map(|byte| byte | 0x20) == *name)
}
