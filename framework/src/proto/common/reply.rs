//! A response that allocates its header map only when it has more than a content type.

use http::header::CONTENT_TYPE;
use http::{Extensions, HeaderMap, HeaderValue, Response, StatusCode};

use crate::body::Body;

/// A response before encoding.
#[derive(Debug, Default)]
pub struct Reply {
    /// The status.
    pub status: StatusCode,
    /// The body.
    pub body: Body,
    /// Set only while there is no `metadata`.
    content_type: Option<&'static HeaderValue>,
    metadata: Option<Box<Metadata>>,
}

#[derive(Debug, Default)]
struct Metadata {
    headers: HeaderMap,
    extensions: Extensions,
}

impl Reply {
    /// `text/plain; charset=utf-8`.
    pub const TEXT: &'static HeaderValue = {
        static TEXT: HeaderValue = HeaderValue::from_static("text/plain; charset=utf-8");
        &TEXT
    };

    /// A reply with no field but its content type, which is a `static`.
    #[inline]
    pub fn new(status: StatusCode, content_type: Option<&'static HeaderValue>, body: Body) -> Self {
        Self {
            status,
            body,
            content_type,
            metadata: None,
        }
    }

    /// A plain-text reply.
    #[inline]
    pub fn text(status: StatusCode, body: impl Into<Body>) -> Self {
        Self::new(status, Some(Self::TEXT), body.into())
    }

    /// Replaces the content type.
    #[inline]
    pub fn set_content_type(&mut self, content_type: &'static HeaderValue) {
        match &mut self.metadata {
            Some(metadata) => drop(metadata.headers.insert(CONTENT_TYPE, content_type.clone())),
            None => self.content_type = Some(content_type),
        }
    }

    /// The content type.
    #[inline]
    pub fn content_type(&self) -> Option<&HeaderValue> {
        self.content_type
            .or_else(|| self.headers()?.get(CONTENT_TYPE))
    }

    /// The header map, if one has been built. It then holds the content type too.
    #[inline]
    pub fn headers(&self) -> Option<&HeaderMap> {
        self.metadata.as_ref().map(|metadata| &metadata.headers)
    }

    /// The header map, built on first use.
    pub fn headers_mut(&mut self) -> &mut HeaderMap {
        &mut self.metadata_mut().headers
    }

    /// The extensions, if they have been built.
    #[inline]
    pub fn extensions(&self) -> Option<&Extensions> {
        self.metadata.as_ref().map(|metadata| &metadata.extensions)
    }

    /// The extensions, built on first use.
    pub fn extensions_mut(&mut self) -> &mut Extensions {
        &mut self.metadata_mut().extensions
    }

    fn metadata_mut(&mut self) -> &mut Metadata {
        let metadata = self.metadata.get_or_insert_default();
        if let Some(content_type) = self.content_type.take() {
            metadata.headers.insert(CONTENT_TYPE, content_type.clone());
        }
        metadata
    }
}

impl From<Response<Body>> for Reply {
    fn from(response: Response<Body>) -> Self {
        let (parts, body) = response.into_parts();
        let metadata = Metadata {
            headers: parts.headers,
            extensions: parts.extensions,
        };
        let has_metadata = !metadata.headers.is_empty() || !metadata.extensions.is_empty();
        let metadata = has_metadata.then(|| Box::new(metadata));
        Self {
            status: parts.status,
            body,
            content_type: None,
            metadata,
        }
    }
}

impl From<Reply> for Response<Body> {
    fn from(reply: Reply) -> Self {
        let mut response = Response::new(reply.body);
        *response.status_mut() = reply.status;
        if let Some(metadata) = reply.metadata {
            *response.headers_mut() = metadata.headers;
            *response.extensions_mut() = metadata.extensions;
        } else if let Some(content_type) = reply.content_type {
            response
                .headers_mut()
                .insert(CONTENT_TYPE, content_type.clone());
        }
        response
    }
}
