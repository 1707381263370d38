from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


def write_certificates(folder):
    """A new authority's ca.crt, and its tls.crt and tls.key for loopback. Gives the `tls` settings."""
    authority, key = ec.generate_private_key(ec.SECP256R1()), ec.generate_private_key(ec.SECP256R1())
    now, pem = datetime.now(UTC), serialization.Encoding.PEM

    def certify(name, holder, extension):
        issuer, subject = (x509.Name.from_rfc4514_string(f"CN={each}") for each in ("authority", name))
        dates = now - timedelta(days=1), now + timedelta(days=1)
        builder = x509.CertificateBuilder(issuer, subject, holder.public_key(), x509.random_serial_number(), *dates)
        return builder.add_extension(extension, critical=False).sign(authority, hashes.SHA256()).public_bytes(pem)

    names = x509.SubjectAlternativeName([x509.DNSName("localhost"), x509.IPAddress(ip_address("127.0.0.1"))])
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "ca.crt").write_bytes(certify("authority", authority, x509.BasicConstraints(True, None)))
    (folder / "tls.crt").write_bytes(certify("runyard", key, names))
    (folder / "tls.key").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return {"ca_file": folder / "ca.crt", "cert_file": folder / "tls.crt", "key_file": folder / "tls.key"}
