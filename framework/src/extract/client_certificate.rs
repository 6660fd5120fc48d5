//! The identity of a client under mutual TLS. Needs the `tls` feature.

use std::convert::Infallible;
use std::fmt;

use http::request::Parts;
use rustls::pki_types::CertificateDer;

use super::rejection::MissingClientCertificate;
use super::{FromRequestParts, OptionalFromRequestParts};
use crate::RequestContext;
use crate::transport::CertificateChain;

/// The certificate with which the client authenticated in the TLS handshake. Needs the `tls` feature.
///
/// The server requests one only if [`Tls::from_config`](crate::tls::Tls::from_config) was given a
/// client verifier, and this is the certificate that the verifier accepted. A request without one
/// gets 403; `Option<ClientCertificate>` allows it. No header is ever read, so behind a proxy that
/// terminates TLS there is none.
///
/// ```
/// use tambour::extract::ClientCertificate;
///
/// fn download_certificate(certificate: ClientCertificate) -> Vec<u8> {
///     certificate.der().to_vec()
/// }
/// # let _: tambour::routing::MethodRouter = tambour::routing::get(download_certificate);
/// ```
#[derive(Clone)]
pub struct ClientCertificate(CertificateChain);

impl ClientCertificate {
    /// The client's own certificate, for a fingerprint or for an X.509 parser.
    pub fn der(&self) -> CertificateDer<'_> {
        CertificateDer::from_slice(&self.0[0])
    }

    /// The other certificates that the client sent. Verification need not have used all of them.
    pub fn intermediates(&self) -> impl Iterator<Item = CertificateDer<'_>> {
        self.0[1..]
            .iter()
            .map(|der| CertificateDer::from_slice(der))
    }

    fn from_parts(parts: &Parts) -> Option<Self> {
        let probe = parts.extensions.get::<RequestContext>()?.probe.as_ref()?;
        probe.get_client_certificates().map(Self)
    }
}

impl fmt::Debug for ClientCertificate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ClientCertificate")
            .field(&self.der())
            .finish()
    }
}

impl<S> FromRequestParts<S> for ClientCertificate {
    type Rejection = MissingClientCertificate;

    fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, MissingClientCertificate> {
        Self::from_parts(parts).ok_or_else(|| MissingClientCertificate::new(parts.uri.path()))
    }
}

impl<S> OptionalFromRequestParts<S> for ClientCertificate {
    type Rejection = Infallible;

    fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Option<Self>, Infallible> {
        Ok(Self::from_parts(parts))
    }
}
