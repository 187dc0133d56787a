"""The federation's own certificate authority, and keys as PEM text."""

import secrets
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from typing import cast

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from nucfl.deploy.address import as_ip

Key = ec.EllipticCurvePrivateKey

AUTHORITY_LIFE = timedelta(days=3650)
SERVER_LIFE = timedelta(days=825)
RENEW_WITHIN = timedelta(days=180)
SERVER_NAME = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "nucfl server")])


def new_key() -> Key:
    return ec.generate_private_key(ec.SECP384R1())


def private_pem(key: Key | ed25519.Ed25519PrivateKey) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def public_pem(key: Key) -> bytes:
    return key.public_key().public_bytes(
        serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
    )


def sign(content: bytes, key: Key) -> bytes:
    return key.sign(content, ec.ECDSA(hashes.SHA256()))


def is_signed(content: bytes, signature: bytes, public_key_pem: bytes) -> bool:
    key = cast(ec.EllipticCurvePublicKey, serialization.load_pem_public_key(public_key_pem))
    try:
        key.verify(signature, content, ec.ECDSA(hashes.SHA256()))
    except InvalidSignature:
        return False
    return True


def certificate_pem(certificate: x509.Certificate) -> bytes:
    return certificate.public_bytes(serialization.Encoding.PEM)


def authority_certificate(key: Key) -> x509.Certificate:
    name = _name(f"nucfl authority {secrets.token_hex(4)}")
    return _builder(name, name, key, is_authority=True).sign(key, hashes.SHA384())


def server_certificate(
    key: Key, hosts: Iterable[str], authority: x509.Certificate, authority_key: Key
) -> x509.Certificate:
    names = [x509.IPAddress(ip) if (ip := as_ip(host)) else x509.DNSName(host) for host in hosts]
    issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key())
    return (
        _builder(SERVER_NAME, authority.subject, key, is_authority=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .add_extension(issuer, critical=False)
        .sign(authority_key, hashes.SHA384())
    )


def is_still_valid(certificate: x509.Certificate, hosts: Iterable[str]) -> bool:
    """Tell whether the certificate names every host and is far from expiring."""
    names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    named = {name.value for name in names}
    fresh = certificate.not_valid_after_utc > datetime.now(UTC) + RENEW_WITHIN
    return fresh and all((as_ip(host) or host) in named for host in hosts)


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _builder(
    subject: x509.Name, issuer: x509.Name, key: Key, is_authority: bool
) -> x509.CertificateBuilder:
    start = datetime.now(UTC) - timedelta(days=1)  # a site's clock may be behind
    constraints = x509.BasicConstraints(ca=is_authority, path_length=0 if is_authority else None)
    usage = x509.KeyUsage(
        digital_signature=not is_authority,
        key_cert_sign=is_authority,
        crl_sign=is_authority,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(start)
        .not_valid_after(start + (AUTHORITY_LIFE if is_authority else SERVER_LIFE))
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(constraints, critical=True)
        .add_extension(usage, critical=True)
    )
