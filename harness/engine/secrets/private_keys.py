"""Describes a PEM private key without its secret, and makes a throwaway key that fits the description."""

import base64
import secrets

from harness.core.exchange import Json
from harness.core.lazy import lazy_regex

_ARMOUR = lazy_regex(
    r"-----BEGIN ([A-Z ]+)-----((?:\r?\n|(?:\\+r)?\\+n| )[ \t]*)(?s:.*)-----END \1-----(\s*)"
)
_CURVES = ("secp256r1", "secp384r1", "secp521r1", "secp256k1")


def describe(pem: str) -> dict[str, Json] | None:
    """Return the arguments with which `make` gives a key like this one, or None if it is not a whole key."""
    armour = _ARMOUR.fullmatch(pem)
    if armour is None:
        return None
    label, line_break, ending = armour.groups()
    body = pem[armour.end(2) : pem.rindex("-----END")].replace(line_break, "\n")
    algorithm = _algorithm(label, f"-----BEGIN {label}-----\n{body}-----END {label}-----\n")
    return {"label": label, "algorithm": algorithm, "line_break": line_break, "ending": ending}


def make(label: str, algorithm: str | None, line_break: str, ending: str) -> str:
    """Return a new key that nobody trusts. Without an algorithm, it has the armour around random data."""
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

    if algorithm is None:
        body = [base64.b64encode(secrets.token_bytes(48)).decode()]
        return line_break.join([f"-----BEGIN {label}-----", *body, f"-----END {label}-----"]) + ending
    key: rsa.RSAPrivateKey | ec.EllipticCurvePrivateKey | ed25519.Ed25519PrivateKey
    if algorithm in _CURVES:
        key = ec.generate_private_key(getattr(ec, algorithm.upper())())
    elif algorithm == "ed25519":
        key = ed25519.Ed25519PrivateKey.generate()
    else:
        key = rsa.generate_private_key(65537, 2048)
    formats = serialization.PrivateFormat
    layouts = {"PRIVATE KEY": formats.PKCS8, "OPENSSH PRIVATE KEY": formats.OpenSSH}
    layout = layouts.get(label, formats.TraditionalOpenSSL)
    pem = key.private_bytes(serialization.Encoding.PEM, layout, serialization.NoEncryption())
    return line_break.join(pem.decode().splitlines()) + ending


def _algorithm(label: str, pem: str) -> str | None:
    """Return a key's algorithm, or None if the key is encrypted, damaged or of a rare kind."""
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

    try:
        key: object
        if label.startswith("OPENSSH"):
            key = serialization.load_ssh_private_key(pem.encode(), None)
        else:
            key = serialization.load_pem_private_key(pem.encode(), None, unsafe_skip_rsa_key_validation=True)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        return None
    if isinstance(key, ec.EllipticCurvePrivateKey):
        return key.curve.name if key.curve.name in _CURVES else None
    if isinstance(key, ed25519.Ed25519PrivateKey):
        return "ed25519"
    return "rsa" if isinstance(key, rsa.RSAPrivateKey) else None
