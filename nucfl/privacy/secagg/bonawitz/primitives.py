"""Key agreement, sealing and the mask stream, all from `cryptography`."""

import secrets

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.ciphers.algorithms import ChaCha20
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from nucfl.privacy.secagg.bonawitz.encoding import Layout, Vector, add_words
from nucfl.privacy.secagg.bonawitz.messages import Context
from nucfl.privacy.secagg.bonawitz.values import RefusedError, frame

SECRET_BYTES = 32
_NONCE_BYTES = 12


def new_secret() -> bytes:
    """A self-mask's seed, or an X25519 private key. Never derived from the run's seed."""
    return secrets.token_bytes(SECRET_BYTES)


class KeyPair:
    """One site's X25519 pair, for one attempt."""

    def __init__(self, context: Context, name: str, secret: bytes) -> None:
        self._context, self._name = context, name
        self._key = X25519PrivateKey.from_private_bytes(secret)

    @property
    def public(self) -> bytes:
        return self._key.public_key().public_bytes_raw()

    def seal(self, peer: str, public: bytes, content: bytes) -> bytes:
        # Each direction has its own key, and both names are authenticated with the content.
        about = frame("seal", context=self._context.digest, sender=self._name, recipient=peer)
        nonce = secrets.token_bytes(_NONCE_BYTES)
        return nonce + ChaCha20Poly1305(self._derive(public, about)).encrypt(nonce, content, about)

    def unseal(self, peer: str, public: bytes, sealed: bytes) -> bytes:
        about = frame("seal", context=self._context.digest, sender=peer, recipient=self._name)
        cipher = ChaCha20Poly1305(self._derive(public, about))
        try:
            return cipher.decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], about)
        except (InvalidTag, ValueError):
            raise RefusedError("bad-share") from None

    def add_pairwise_mask(self, vector: Vector, peer: str, public: bytes) -> None:
        """Of two sites, the one whose name sorts first adds their mask. The other subtracts it."""
        first, second = sorted([self._name, peer])
        about = frame("pairwise mask", context=self._context.digest, first=first, second=second)
        sign = 1 if self._name == first else -1
        add_stream(self._context.layout, vector, self._derive(public, about), sign)

    def _derive(self, public: bytes, about: bytes) -> bytes:
        try:
            shared = self._key.exchange(X25519PublicKey.from_public_bytes(public))
        except ValueError:  # a point of low order, which would make the shared secret zero
            raise RefusedError("bad-key") from None
        return _hkdf(shared, about)


def add_self_mask(context: Context, vector: Vector, name: str, seed: bytes, sign: int) -> None:
    key = _hkdf(seed, frame("self-mask", context=context.digest, site=name))
    add_stream(context.layout, vector, key, sign)


def add_stream(layout: Layout, vector: Vector, key: bytes, sign: int) -> None:
    """Add or subtract ChaCha20's stream, which runs on through all sections.

    A key makes only this one stream, so its nonce is zero.
    """
    stream = Cipher(ChaCha20(key, bytes(16)), mode=None).encryptor()
    for width, piece in layout.pieces():
        mask = stream.update(bytes(piece.stop - piece.start))
        add_words(vector[piece], np.frombuffer(mask, np.uint8), width, sign)


def _hkdf(secret: bytes, about: bytes) -> bytes:
    return HKDF(SHA256(), SECRET_BYTES, salt=None, info=about).derive(secret)
