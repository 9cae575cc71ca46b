//! TLS towards other servers.

use std::sync::Arc;

use rustls::{
    ClientConfig, RootCertStore,
    crypto::{CryptoProvider, ring::kx_group},
};

/// The one provider of cryptography for all TLS.
#[expect(deprecated, reason = "ring lacks post-quantum key exchange, but needs no C toolchain beyond cc")]
pub fn provider() -> Arc<CryptoProvider> {
    // A client offers a key for the first. The default is P-384, which costs each side milliseconds for every connection.
    let kx_groups = vec![kx_group::X25519, kx_group::SECP256R1, kx_group::SECP384R1];
    Arc::new(CryptoProvider { kx_groups, ..rustls::crypto::ring::default_provider() })
}

/// The system's authorities, or Mozilla's where the system has none.
pub fn system_roots() -> RootCertStore {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    if roots.is_empty() {
        roots.extend(webpki_roots::TLS_SERVER_ROOTS.iter().cloned());
    }
    roots
}

pub fn config(roots: RootCertStore) -> Result<ClientConfig, rustls::Error> {
    let builder = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    Ok(builder.with_root_certificates(roots).with_no_client_auth())
}

#[test]
fn a_client_offers_one_key_and_that_is_for_x25519() {
    let config = Arc::new(config(RootCertStore::empty()).unwrap());
    let mut hello = Vec::new();
    rustls::ClientConnection::new(config, "localhost".try_into().unwrap()).unwrap().write_tls(&mut hello).unwrap();
    // RFC 8446: the extension `key_share` and its length, the length of its list, the group, and the length of the key.
    let key_share = [51u16, 38, 36, 29, 32].map(u16::to_be_bytes).concat();
    assert!(hello.windows(key_share.len()).any(|bytes| bytes == key_share));
}
