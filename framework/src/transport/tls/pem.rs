//! Certificates and keys, from PEM text as editors, shells and certificate authorities leave it.
//!
//! Any input may be a private key, so no error quotes it. That includes the PEM parser's own errors.

use std::fmt::Display;
use std::path::Path;
use std::{fs, io};

use rustls::crypto::ring::sign::any_supported_type;
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use rustls::{Error, InconsistentKeys};

/// Normalized PEM text, and its name in error messages.
pub(super) struct PemText {
    name: String,
    lines: String,
}

impl PemText {
    pub(super) fn new(name: impl Display, bytes: &[u8]) -> Self {
        let mut text = String::from_utf8_lossy(bytes).into_owned();
        // Joining files leaves byte order marks inside, and environment variables and JSON strings
        // leave escapes. Base64 has no backslash, so replacing them is unambiguous.
        for (pattern, replacement) in [("\u{feff}", ""), (r"\r", "\n"), (r"\n", "\n"), (r"\", "")] {
            text = text.replace(pattern, replacement);
        }
        // Each marker gets a line of its own, since line breaks may have been lost.
        let mut lines = String::new();
        for part in text.split("-----").map(|part| part.trim_matches('-')) {
            if part.starts_with("BEGIN ") || part.starts_with("END ") {
                lines.extend(["-----", part, "-----\n"]);
            } else {
                lines.extend(
                    part.split(['\r', '\n'])
                        .flat_map(|line| [line.trim(), "\n"]),
                );
            }
        }
        Self {
            name: name.to_string(),
            lines,
        }
    }

    fn read(path: &Path) -> io::Result<Self> {
        let name = path.display().to_string();
        let add_path = |error: io::Error| {
            let message = if may_be_key_material(&name) {
                "a path looks like PEM or base64 data, not a file name; pass PEM text to `Tls::from_pem`".to_owned()
            } else {
                format!("cannot read {name}: {error}")
            };
            io::Error::new(error.kind(), message)
        };
        Ok(Self::new(&name, &fs::read(path).map_err(add_path)?))
    }

    fn create_error(&self, problem: impl Display) -> io::Error {
        let message = format!("{} {problem}", self.name);
        io::Error::new(io::ErrorKind::InvalidData, message)
    }

    fn describe_parse_error(&self, item_kind: &str, error: pem::Error) -> io::Error {
        self.create_error(match error {
            pem::Error::NoItemsFound if self.lines.contains("-----BEGIN") => {
                format!("holds no {item_kind}; give the certificate chain first and the key second")
            }
            pem::Error::NoItemsFound => {
                format!("holds no {item_kind} as PEM text; openssl converts from DER and PKCS #12")
            }
            pem::Error::MissingSectionEnd { .. } => "is cut short: a BEGIN line has no END".into(),
            pem::Error::Base64Decode(_) => "is damaged: a section is not valid base64".into(),
            _ => "is damaged: a BEGIN line is malformed".into(),
        })
    }
}

/// Whether `path` is PEM text, or base64 that is long enough to be a key.
fn may_be_key_material(path: &str) -> bool {
    let is_base64 = |byte: u8| byte.is_ascii_alphanumeric() || b"+/=\r\n\\ ".contains(&byte);
    path.contains("-----")
        || (path.len() >= 64 && !path.starts_with('/') && path.bytes().all(is_base64))
}

pub(super) fn load_certified_key(chain: &Path, key: &Path) -> io::Result<CertifiedKey> {
    build_certified_key(&PemText::read(chain)?, &PemText::read(key)?)
}

/// The key with its chain, in which the key's own certificate is moved to the front.
pub(super) fn build_certified_key(chain: &PemText, key: &PemText) -> io::Result<CertifiedKey> {
    let markers = ["BEGIN ENCRYPTED PRIVATE KEY", "Proc-Type: 4,ENCRYPTED"];
    if markers.iter().any(|marker| key.lines.contains(marker)) {
        return Err(key.create_error("is encrypted; remove the passphrase with `openssl pkey`"));
    }
    let mut certificates = CertificateDer::pem_slice_iter(chain.lines.as_bytes())
        .collect::<Result<Vec<_>, _>>()
        .map_err(|error| chain.describe_parse_error("certificate", error))?;
    if certificates.is_empty() {
        return Err(chain.describe_parse_error("certificate", pem::Error::NoItemsFound));
    }
    let private_key = PrivateKeyDer::from_pem_slice(key.lines.as_bytes())
        .map_err(|error| key.describe_parse_error("private key", error))?;
    let signer = any_supported_type(&private_key).map_err(|_| {
        key.create_error(
            "holds no usable key; use RSA of 2048 to 4096 bits, P-256, P-384 or Ed25519",
        )
    })?;

    let name = &chain.name;
    let mut failure = key.create_error(format!("is not the key of any certificate in {name}"));
    for (index, certificate) in certificates.iter().enumerate() {
        match CertifiedKey::new(vec![certificate.clone()], signer.clone()).keys_match() {
            Ok(()) => {
                certificates[..=index].rotate_right(1);
                return Ok(CertifiedKey::new(certificates, signer));
            }
            Err(Error::InconsistentKeys(InconsistentKeys::KeyMismatch)) => {}
            Err(error) => {
                failure = chain.create_error(format!(
                    "holds a certificate that is not valid X.509 version 3 ({error}); \
                     have it issued again, with a subjectAltName"
                ));
            }
        }
    }
    Err(failure)
}
