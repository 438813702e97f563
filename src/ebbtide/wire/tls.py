"""Certificates. A token pins the one to expect, so no authority and no set-up are needed."""

import datetime
import functools
import hashlib
import ssl

# A pin that ends in this is of an operator's own certificate, which may have been renewed since.
RENEWABLE = "-ca"


def generate() -> str:
    """A self-signed certificate and its key, in PEM."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=ebbtide")
    start = datetime.datetime(2020, 1, 1)
    builder = x509.CertificateBuilder(
        name, name, key.public_key(), x509.random_serial_number(), start, start.replace(year=2120)
    )
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return (builder.sign(key, hashes.SHA256()).public_bytes(pem) + secret).decode()


def pin_of(der: bytes) -> str:
    return hashlib.sha256(der).hexdigest()[:40]


def serving(pem: str) -> tuple[ssl.SSLContext, str]:
    """A server's context and its pin, from a chain and a key."""
    import tempfile

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version, context.num_tickets = ssl.TLSVersion.TLSv1_3, 0
    with tempfile.NamedTemporaryFile("w") as file:  # OpenSSL reads only files.
        file.write(pem)
        file.flush()
        context.load_cert_chain(file.name, password="")
    start, end = pem.index(ssl.PEM_HEADER), pem.index(ssl.PEM_FOOTER) + len(ssl.PEM_FOOTER)
    return context, pin_of(ssl.PEM_cert_to_DER_cert(pem[start:end]))


@functools.cache
def dialing(by_authority: bool) -> ssl.SSLContext:
    if by_authority:
        context = ssl.create_default_context()
    else:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    return context
