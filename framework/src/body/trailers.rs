//! The fields that follow a body.

use std::io::{self, Read, Write};
use std::mem;
use std::sync::{Arc, OnceLock};

use http::HeaderMap;

use super::{Body, BodyKind, BodySource};

/// Set by a producer as it ends, possibly in another task.
type TrailerSlot = Arc<OnceLock<HeaderMap>>;

impl Body {
    /// As [`Body::stream`], followed by the trailers that `producer` returns.
    ///
    /// HTTP/2 sends them all. HTTP/1.1 sends those that the response's `Trailer` field names, if the
    /// request has `TE: trailers` and the response has no `Content-Length`. Fields that control
    /// framing or the connection are never sent.
    ///
    /// ```
    /// use std::io::read_to_string;
    /// use tambour::{Body, http::HeaderMap};
    ///
    /// let mut body = Body::stream_with_trailers(|out| {
    ///     out.write_all(b"a\nb\n")?;
    ///     let mut trailers = HeaderMap::new();
    ///     trailers.insert("x-row-count", 2.into());
    ///     Ok(trailers)
    /// });
    /// assert_eq!(read_to_string(&mut body).unwrap(), "a\nb\n");
    /// assert_eq!(body.take_trailers().unwrap()["x-row-count"], "2");
    /// ```
    pub fn stream_with_trailers(
        producer: impl FnOnce(&mut dyn Write) -> io::Result<HeaderMap> + Send + 'static,
    ) -> Self {
        Self::from_source(SourceWithTrailers::new(|output| producer(output).map(Some)))
    }

    /// Takes the trailers, if this body has any and has been read to its end.
    pub fn take_trailers(&mut self) -> Option<HeaderMap> {
        match &mut self.0 {
            BodyKind::Source(source) => source.take_trailers(),
            BodyKind::Tracked(tracked) => tracked.take_trailers(),
            _ => None,
        }
    }

    /// A body that `transform` writes from this one, followed by this one's trailers.
    #[cfg(feature = "compression")]
    pub(crate) fn transform_stream(
        self,
        transform: impl FnOnce(Body, &mut dyn Write) -> io::Result<()> + Send + 'static,
    ) -> Self {
        let mut source = SourceWithTrailers::new(|output| self.write_with_trailers(output));
        let input = source.body;
        source.body = Body::stream(|output| transform(input, output));
        Self::from_source(source)
    }
}

struct SourceWithTrailers {
    body: Body,
    trailers: TrailerSlot,
}

impl SourceWithTrailers {
    fn new(
        producer: impl FnOnce(&mut dyn Write) -> io::Result<Option<HeaderMap>> + Send + 'static,
    ) -> Self {
        let trailers = TrailerSlot::default();
        let slot = trailers.clone();
        let body = Body::stream(move |output| {
            if let Some(trailers) = producer(output)? {
                slot.get_or_init(|| trailers);
            }
            Ok(())
        });
        Self { body, trailers }
    }
}

impl Read for SourceWithTrailers {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.body.read(buffer)
    }
}

impl BodySource for SourceWithTrailers {
    fn write_remaining(&mut self, output: &mut dyn Write) -> io::Result<()> {
        mem::take(&mut self.body).write_to(output)
    }

    fn take_trailers(&mut self) -> Option<HeaderMap> {
        // The slot is shared until the producer has returned.
        Arc::get_mut(&mut self.trailers)?.take()
    }
}
