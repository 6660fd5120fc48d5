//! Decodes a stream of requests whole and in fragments, and checks that the two agree, that every
//! accepted head converts to `http` types, and that its framing fields are unambiguous. A fragmented
//! head goes to `httparse`, so this also compares the fast path with it.
//!
//!     cargo +nightly fuzz run --fuzz-dir tests/fuzz request -- -dict=tests/fuzz/request.dict -max_len=1024

#![no_main]

// The decoder is private to the framework and needs no runtime, so its files are compiled in here.
#[allow(dead_code)]
#[path = "../../../framework/src/proto"]
mod proto {
    pub(crate) mod common {
        pub(crate) mod error;
        pub(crate) mod head;
        mod limits;
        pub(crate) mod syntax;
        pub(crate) mod target;

        pub(crate) use limits::Limits;
    }

    pub(crate) mod http1 {
        pub(crate) mod decode;
        mod fast_path;
        mod fields;
        pub(crate) mod framing;
    }
}

// `Limits` names one type of `transport`.
#[allow(dead_code)]
#[path = "../../../framework/src/transport/min_rate.rs"]
mod transport;

use http::Version;
use proto::common::Limits;
use proto::common::error::RequestError;
use proto::http1::decode::{DecodedRequest, Framing, HeadDecoder, find_syntax_error};
use proto::http1::framing::BodyDecoder;

#[derive(Debug, PartialEq)]
enum Event {
    Head(String),
    Body(Vec<u8>),
    Refused(RequestError),
    BadChunk(&'static str),
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    if let [fragment_len, stream @ ..] = data {
        assert_eq!(
            decode(stream, usize::MAX),
            decode(stream, usize::from(fragment_len % 32) + 1)
        );
    }
});

fn decode(stream: &[u8], fragment_len: usize) -> Vec<Event> {
    let limits = Limits {
        max_head_size: 400,
        max_header_fields: 30,
        ..Limits::default()
    };
    let mut events = Vec::new();
    let mut head_decoder = HeadDecoder::default();
    let mut body: Option<(BodyDecoder, Vec<u8>)> = None;
    let (mut offset, mut end) = (0, 0);
    loop {
        let previous_offset = offset;
        if let Some((decoder, data)) = &mut body {
            match decoder.skip_framing(&stream[offset..end]) {
                Ok(skipped) => offset += skipped,
                Err(reason) => return append_last_event(events, Some(Event::BadChunk(reason))),
            }
            let count = decoder.next_data_len().min((end - offset) as u64) as usize;
            decoder.consume_data(count);
            data.extend_from_slice(&stream[offset..offset + count]);
            offset += count;
            if decoder.is_done() {
                events.extend(body.take().map(|(_, data)| Event::Body(data)));
                continue;
            }
        } else {
            offset += head_decoder.skip_blank_lines(&stream[offset..end]);
            match head_decoder.decode(&stream[offset..end], &limits) {
                Ok(None) => {}
                Ok(Some(request)) => {
                    assert_consistent(&request);
                    offset += request.head.bytes.len();
                    body = Some((
                        BodyDecoder::new(request.framing, limits.max_head_size),
                        Vec::new(),
                    ));
                    let DecodedRequest {
                        head,
                        framing,
                        keep_alive,
                        expects_continue,
                    } = request;
                    let line = (head.method, head.target, head.path_len, head.version);
                    let rest = (
                        head.bytes.len(),
                        head.field_count,
                        keep_alive,
                        expects_continue,
                    );
                    events.push(Event::Head(format!("{line:?} {framing:?} {rest:?}")));
                }
                Err(error) => return append_last_event(events, Some(Event::Refused(error))),
            }
        }
        if offset == previous_offset {
            if end == stream.len() {
                let last = match body {
                    Some((_, data)) => Some(Event::Body(data)),
                    None => find_syntax_error(&stream[offset..], &limits).map(Event::Refused),
                };
                return append_last_event(events, last);
            }
            end = stream.len().min(end.saturating_add(fragment_len));
        }
    }
}

fn append_last_event(mut events: Vec<Event>, last: Option<Event>) -> Vec<Event> {
    events.extend(last);
    events
}

fn assert_consistent(request: &DecodedRequest<'_>) {
    let head = &request.head;
    let parts = head.to_parts();
    let count = |name| parts.headers.get_all(name).iter().count();
    if !head.is_absolute() {
        assert_eq!(parts.headers.len(), head.field_count);
        assert_eq!(parts.uri.path(), &head.target[..head.path_len]);
        assert_eq!(parts.uri.query(), head.target.get(head.path_len + 1..));
        for name in parts.headers.keys() {
            assert_eq!(
                head.field_lines().find_value(name.as_str()),
                Some(parts.headers[name].as_bytes())
            );
        }
    }
    assert!(count("host") == 1 || (count("host") == 0 && head.version == Version::HTTP_10));
    match request.framing {
        Framing::Chunked => assert_eq!(
            (count("transfer-encoding"), count("content-length")),
            (1, 0)
        ),
        Framing::Length(length) => {
            assert_eq!(count("transfer-encoding"), 0);
            assert!(length == 0 || count("content-length") > 0);
            for value in parts.headers.get_all("content-length") {
                assert!(
                    value
                        .to_str()
                        .unwrap()
                        .split(',')
                        .all(|item| item.trim().parse() == Ok(length))
                );
            }
        }
    }
}
