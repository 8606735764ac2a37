"""Detached signatures: ECDSA on the curve P-256 over a file's SHA-256, DER-encoded, in FILE.sig."""

import hashlib
import os
import re
from typing import TYPE_CHECKING

from pipeline.errors import BadInput, CouldNotFinish
from pipeline.files.paths import user_path
from pipeline.pack.findings import Finding
from pipeline.pack.tree import Tree

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric import ec

SIG = ".sig"
PASSWORD_VARIABLE = "NPUPACK_KEY_PASSWORD"
MAX_KEY_BYTES = 1 << 16
NEW_KEY = "openssl genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256 -out KEY.pem"


class PublicKey:
    """`fingerprint` is the sha256 of the key in DER form."""

    def __init__(self, key: "ec.EllipticCurvePublicKey") -> None:
        from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

        self._key = key
        der = key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
        self.fingerprint = hashlib.sha256(der).hexdigest()

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "PublicKey":
        from cryptography.exceptions import UnsupportedAlgorithm
        from cryptography.hazmat.primitives.asymmetric import ec
        from cryptography.hazmat.primitives.serialization import load_pem_public_key

        try:
            key = load_pem_public_key(_read_key(path, "--key"))
        except (ValueError, UnsupportedAlgorithm):
            key = None
        if not isinstance(key, ec.EllipticCurvePublicKey) or not isinstance(key.curve, ec.SECP256R1):
            raise BadInput(
                f"--key {path} is not a public ECDSA P-256 key in PEM form. Get one from the signing key "
                "with `openssl pkey -in KEY.pem -pubout -out PUBLIC.pem`."
            )
        return cls(key)

    def verifies(self, document: bytes, signature: bytes) -> bool:
        from cryptography.exceptions import InvalidSignature

        try:
            self._key.verify(signature, document, _algorithm())
        except InvalidSignature:
            return False
        return True

    def findings(self, tree: Tree, path: str, document: bytes) -> list[Finding]:
        """What is wrong with the signature that lies beside a document."""
        try:
            signature = tree.read(path + SIG) if tree.size(path + SIG) is not None else None
        except BadInput:
            signature = b""
        except (CouldNotFinish, OSError) as error:
            return [Finding("unchecked", "signature", path + SIG, self._wanted, str(error))]
        return self.compare(path + SIG, document, signature)

    def compare(self, shown: str, document: bytes, signature: bytes | None) -> list[Finding]:
        if signature is not None and self.verifies(document, signature):
            return []
        found = "no signature" if signature is None else "one by another key, or of other content"
        return [Finding("fault", "signature", shown, self._wanted, found)]

    @property
    def _wanted(self) -> str:
        return f"a signature by the key {self.fingerprint[:16]}"


class SigningKey:
    """A private key. No message and no repr holds any of it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        from cryptography.exceptions import UnsupportedAlgorithm
        from cryptography.hazmat.primitives.asymmetric import ec
        from cryptography.hazmat.primitives.serialization import load_pem_private_key

        data, self.path = _read_key(path, "--sign"), user_path(path)
        encrypted = b"ENCRYPTED" in data
        try:
            password = os.fsencode(os.environ.get(PASSWORD_VARIABLE, "")) if encrypted else None
            key = load_pem_private_key(data, password)
        except (ValueError, TypeError, UnsupportedAlgorithm):
            if encrypted:
                raise BadInput(
                    f"--sign {path} is encrypted. Set {PASSWORD_VARIABLE} to its password."
                ) from None
            key = None
        if not isinstance(key, ec.EllipticCurvePrivateKey) or not isinstance(key.curve, ec.SECP256R1):
            raise BadInput(f"--sign {path} is not a private ECDSA P-256 key in PEM form. Make one: {NEW_KEY}")
        self._key, self.public = key, PublicKey(key.public_key())

    def sign(self, document: bytes) -> bytes:
        return self._key.sign(document, _algorithm())


def _algorithm() -> "ec.ECDSA":
    from cryptography.hazmat.primitives import hashes
    from cryptography.hazmat.primitives.asymmetric import ec

    return ec.ECDSA(hashes.SHA256())


def _read_key(path: str | os.PathLike[str], option: str) -> bytes:
    try:
        with user_path(path).open("rb") as file:
            return file.read(MAX_KEY_BYTES)
    except OSError as error:
        # A key that was pasted in place of its file's name must not reach a log.
        if re.search(r"-----|\n|[A-Za-z0-9+/=]{60}", str(path)):
            raise BadInput(f"{option} takes the name of a PEM file, not the key itself.") from None
        raise BadInput(f"{option} {path}: {error.strerror}. Check the path.") from None
