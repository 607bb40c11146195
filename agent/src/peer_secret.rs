//! Turns the shared secret into TLS 1.3 in which each side proves that it has it. Every agent
//! derives the same Ed25519 key, and accepts that raw public key (RFC 7250) and no other.

use std::{num::NonZeroU32, path::Path, sync::Arc};

use aws_lc_rs::{hmac, pbkdf2, signature::Ed25519KeyPair};
use borehole_model::text;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName, Error, ServerConfig,
    SignatureScheme,
    client::{
        AlwaysResolvesClientRawPublicKeys, Resumption,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::{CryptoProvider, aws_lc_rs::default_provider, verify_tls13_signature_with_raw_key},
    pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime},
    server::{
        AlwaysResolvesServerRawPublicKeys,
        danger::{ClientCertVerified, ClientCertVerifier},
    },
    sign::CertifiedKey,
    version::TLS13,
};
use serde::{Deserialize, Serialize};

use crate::config::{ConfigError, read_text};

const MIN_LENGTH: usize = 16;
/// Anyone who connects sees the public key, so each guess at the secret has to be costly.
const ROUNDS: NonZeroU32 = NonZeroU32::new(100_000).unwrap();
const SALT: &[u8] = b"borehole peer key 1";

#[derive(Clone, Serialize, Deserialize)]
pub struct Secret([u8; 32]);

#[derive(Clone)]
pub struct Tls {
    pub client: Arc<ClientConfig>,
    pub server: Arc<ServerConfig>,
}

impl Secret {
    pub const ADVICE: &str = "make one with `openssl rand -hex 32`, and give every node the same";

    pub fn read(path: &Path) -> Result<Self, ConfigError> {
        let typed =
            read_text(path).map_err(|error| ConfigError(format!("--peer-secret: {error}")))?;
        Self::derive(&typed).ok_or_else(|| {
            ConfigError(format!(
                "the secret in {path:?} has fewer than {MIN_LENGTH} characters; {}",
                Self::ADVICE
            ))
        })
    }

    pub fn derive(typed: &str) -> Option<Self> {
        let (secret, mut seed) =
            (Some(text::unquote(typed)).filter(|it| it.len() >= MIN_LENGTH)?, [0; 32]);
        pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, ROUNDS, SALT, secret.as_bytes(), &mut seed);
        Some(Self(seed))
    }

    /// The key that gives the nodes' deep tiers their slots at the same times.
    pub fn slot_key(&self) -> [u8; 32] {
        self.key_for(b"borehole slots 1")
    }

    /// The key that gives a name the same hash in every node's history.
    pub fn history_key(&self) -> [u8; 32] {
        self.key_for(b"borehole history 1")
    }

    fn key_for(&self, purpose: &[u8]) -> [u8; 32] {
        let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &self.0), purpose);
        std::array::from_fn(|at| tag.as_ref()[at])
    }

    pub(super) fn tls(&self) -> Tls {
        self.try_tls().expect("any seed is an Ed25519 key, which the provider supports")
    }

    fn try_tls(&self) -> Option<Tls> {
        let provider = Arc::new(default_provider());
        let private = Ed25519KeyPair::from_seed_unchecked(&self.0).ok()?.to_pkcs8v1().ok()?;
        let private = PrivatePkcs8KeyDer::from(private.as_ref().to_vec());
        let key = provider.key_provider.load_private_key(private.into()).ok()?;
        let public = CertificateDer::from(key.public_key()?.to_vec());
        let identity = Arc::new(CertifiedKey::new(vec![public.clone()], key));
        let same_key = Arc::new(SameKey { public, provider: provider.clone() });
        let mut client = ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&TLS13])
            .ok()?
            .dangerous()
            .with_custom_certificate_verifier(same_key.clone())
            .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(
                identity.clone(),
            )));
        let mut server = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&TLS13])
            .ok()?
            .with_client_cert_verifier(same_key)
            .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(identity)));
        (client.alpn_protocols, server.alpn_protocols) = (vec![b"h2".into()], vec![b"h2".into()]);
        (client.resumption, server.send_tls13_tickets) = (Resumption::disabled(), 0);
        Some(Tls { client: client.into(), server: server.into() })
    }
}

#[derive(Debug)]
struct SameKey {
    public: CertificateDer<'static>,
    provider: Arc<CryptoProvider>,
}

impl SameKey {
    fn check(&self, shown: &CertificateDer) -> Result<(), Error> {
        (*shown == self.public).then_some(()).ok_or(CertificateError::UnknownIssuer.into())
    }
}

/// The two verifiers' traits have these methods in common.
macro_rules! checks_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(CertificateError::BadSignature.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            _: &CertificateDer,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let algorithms = &self.provider.signature_verification_algorithms;
            let key = self.public.as_ref().into();
            verify_tls13_signature_with_raw_key(message, &key, signature, algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for SameKey {
    checks_signatures!();

    fn verify_server_cert(
        &self,
        shown: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.check(shown).map(|()| ServerCertVerified::assertion())
    }
}

impl ClientCertVerifier for SameKey {
    checks_signatures!();

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        shown: &CertificateDer,
        _: &[CertificateDer],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.check(shown).map(|()| ClientCertVerified::assertion())
    }
}
