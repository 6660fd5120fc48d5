//! HTTPS, on [rustls].
//!
//! ```no_run
//! use tambour::{Router, Server, routing::get, tls::Tls};
//!
//! let tls = Tls::from_pem_files("fullchain.pem", "privkey.pem")?;
//! let app = Router::new().route("/", get(|| "Hello, World!"));
//! Server::bind("0.0.0.0:443")?.tls(tls).serve(app)?;
//! # std::io::Result::Ok(())
//! ```

mod connection;
mod pem;
mod records;
mod stream;

use std::path::{Path, PathBuf};
use std::sync::{Arc, PoisonError, RwLock};
use std::{fmt, io};

pub use connection::TlsConnection;
pub use rustls;
use rustls::crypto::ring::{self, kx_group};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{CipherSuite, ServerConfig};
pub(crate) use stream::{HandshakeState, TlsStream};

/// The default ALPN protocols, in order of preference.
const HTTP_PROTOCOLS: &[&str] = cfg_select! {
    feature = "http2" => &["h2", "http/1.1", "http/1.0"],
    _ => &["http/1.1", "http/1.0"],
};

/// A server's TLS settings. Clones share them, so keep one to [`reload`](Tls::reload) with.
#[derive(Clone)]
pub struct Tls(Arc<RwLock<Settings>>);

struct Settings {
    config: Arc<ServerConfig>,
    /// The paths of the chain and the key, if they came from files.
    files: Option<(PathBuf, PathBuf)>,
}

impl Tls {
    /// Reads a certificate chain and its private key (PKCS #8, PKCS #1 or SEC 1).
    ///
    /// # Errors
    ///
    /// If a file cannot be read or used, or the key belongs to no certificate of the chain. The
    /// error names the file.
    pub fn from_pem_files(chain: impl AsRef<Path>, key: impl AsRef<Path>) -> io::Result<Self> {
        let (chain, key) = (chain.as_ref(), key.as_ref());
        let config = build_config(pem::load_certified_key(chain, key)?)?;
        // Not canonicalized: renewal tools point the same symbolic link at a new file.
        let files = (std::path::absolute(chain)?, std::path::absolute(key)?);
        Ok(Self::new(config, Some(files)))
    }

    /// As [`Tls::from_pem_files`], with the chain and the key in one file, in any order.
    pub fn from_pem_file(path: impl AsRef<Path>) -> io::Result<Self> {
        Self::from_pem_files(&path, &path)
    }

    /// As [`Tls::from_pem_files`], from memory.
    pub fn from_pem(chain: impl AsRef<[u8]>, key: impl AsRef<[u8]>) -> io::Result<Self> {
        let chain = pem::PemText::new("the given chain", chain.as_ref());
        let key = pem::PemText::new("the given key", key.as_ref());
        Ok(Self::new(
            build_config(pem::build_certified_key(&chain, &key)?)?,
            None,
        ))
    }

    /// Uses `config`, as for client certificates or a certificate for each name. If it lists no
    /// ALPN protocols, the server's are filled in.
    pub fn from_config(config: ServerConfig) -> Self {
        Self::new(config, None)
    }

    fn new(mut config: ServerConfig, files: Option<(PathBuf, PathBuf)>) -> Self {
        if config.alpn_protocols.is_empty() {
            config.alpn_protocols = HTTP_PROTOCOLS
                .iter()
                .map(|&protocol| protocol.into())
                .collect();
        }
        let config = Arc::new(config);
        Self(Arc::new(RwLock::new(Settings { config, files })))
    }

    /// Reads the files again. New connections get the new certificate, and open ones are unaffected.
    ///
    /// # Errors
    ///
    /// As [`Tls::from_pem_files`], or if there are no files. The old certificate then stays in use.
    pub fn reload(&self) -> io::Result<()> {
        let (chain, key) = self
            .with_settings(|settings| settings.files.clone())
            .ok_or_else(|| {
                let message = "these TLS settings did not come from files; use `Tls::replace`";
                io::Error::new(io::ErrorKind::Unsupported, message)
            })?;
        self.replace(&Self::from_pem_files(chain, key)?);
        Ok(())
    }

    /// Uses the settings of `other` for new connections. Open ones are unaffected.
    pub fn replace(&self, other: &Tls) {
        let (config, files) =
            other.with_settings(|other| (other.config.clone(), other.files.clone()));
        *self.0.write().unwrap_or_else(PoisonError::into_inner) = Settings { config, files };
    }

    fn with_settings<R>(&self, inspect: impl FnOnce(&Settings) -> R) -> R {
        inspect(&self.0.read().unwrap_or_else(PoisonError::into_inner))
    }

    pub(crate) fn config(&self) -> Arc<ServerConfig> {
        self.with_settings(|settings| settings.config.clone())
    }
}

impl fmt::Debug for Tls {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let files = self.with_settings(|settings| settings.files.clone());
        let mut fields = formatter.debug_struct("Tls");
        fields.field("files", &files).finish_non_exhaustive()
    }
}

fn build_config(certified_key: CertifiedKey) -> io::Result<ServerConfig> {
    use CipherSuite::*;
    // As browsers do. CPUs have instructions for SHA-256, and few have any for SHA-384.
    const PREFERRED: [CipherSuite; 3] = [
        TLS13_AES_128_GCM_SHA256,
        TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256,
        TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256,
    ];
    #[allow(
        deprecated,
        reason = "ring builds in seconds; `Tls::from_config` takes any provider"
    )]
    let mut provider = ring::default_provider();
    // rustls takes P-384 whenever both sides have it, whatever the order. That costs a round trip,
    // since clients send a share for X25519, and about a millisecond of CPU.
    provider.kx_groups = vec![kx_group::X25519, kx_group::SECP256R1];
    let suites = &mut provider.cipher_suites;
    suites.sort_by_key(|suite| !PREFERRED.contains(&suite.suite()));
    let mut config = ServerConfig::builder_with_provider(Arc::new(provider))
        .with_safe_default_protocol_versions()
        .map_err(io::Error::other)?
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(SingleCertAndKey::from(certified_key)));
    config.ignore_client_order = true;
    // Any number of clients can resume from tickets, and each resumption issues the next ticket.
    config.ticketer = ring::Ticketer::new().map_err(io::Error::other)?;
    config.send_tls13_tickets = 1;
    Ok(config)
}
