//! Mutual TLS from one shared secret.
//!
//! Every member derives the same certificate authority from the secret, and issues itself a certificate for a key that
//! it makes at start. Holding the secret is what makes a member, so certificates name no host and never expire.

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair, PKCS_ED25519,
};
use ring::hmac;
use tonic::transport::{Certificate, ClientTlsConfig, Identity, ServerTlsConfig};

use crate::error::Fault;

const MEMBER_NAME: &str = "member.pombal.invalid";

/// A PKCS #8 document for an Ed25519 key, up to its 32-byte seed (RFC 8410).
const ED25519_PKCS8_PREFIX: [u8; 16] =
    [0x30, 0x2e, 0x02, 0x01, 0x00, 0x30, 0x05, 0x06, 0x03, 0x2b, 0x65, 0x70, 0x04, 0x22, 0x04, 0x20];

pub fn configs(secret: &[u8]) -> Result<(ServerTlsConfig, ClientTlsConfig), Fault> {
    derive(secret).map_err(|error| Fault::Tls(error.to_string()))
}

fn derive(secret: &[u8]) -> Result<(ServerTlsConfig, ClientTlsConfig), rcgen::Error> {
    let seed = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret), b"pombal cluster authority 1");
    let pkcs8 = [&ED25519_PKCS8_PREFIX, seed.as_ref()].concat();
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, "Pombal cluster authority");
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    let authority_key = KeyPair::from_pkcs8_der_and_sign_algo(&pkcs8.into(), &PKCS_ED25519)?;
    let authority = CertifiedIssuer::self_signed(params, authority_key)?;

    let key = KeyPair::generate_for(&PKCS_ED25519)?;
    let mut params = CertificateParams::new([MEMBER_NAME.to_owned()])?;
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
    let identity = Identity::from_pem(params.signed_by(&key, &authority)?.pem(), key.serialize_pem());

    let root = Certificate::from_pem(authority.pem());
    let server = ServerTlsConfig::new().identity(identity.clone()).client_ca_root(root.clone());
    Ok((server, ClientTlsConfig::new().identity(identity).ca_certificate(root).domain_name(MEMBER_NAME)))
}
