"""Certificate authorities for one test run."""

import datetime
import ipaddress

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

PEM = serialization.Encoding.PEM
DAY = datetime.timedelta(days=1)
LOOPBACK = x509.IPAddress(ipaddress.ip_address("127.0.0.1"))


def encode_private_key(key, password=None):
    encryption = serialization.BestAvailableEncryption(password.encode()) if password else serialization.NoEncryption()
    return key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, encryption)


def _build_name(common_name):
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, common_name)])


class CertificateAuthority:
    def __init__(self, directory, name):
        self._directory = directory
        self._issuer = _build_name("Test authority")
        self._key = ec.generate_private_key(ec.SECP256R1())
        usage = x509.KeyUsage(False, False, False, False, False, True, True, False, False)  # Signs certificates, CRLs.
        self.certificate_path = directory / f"{name}.pem"
        self.certificate_path.write_bytes(
            self._sign_certificate(self._issuer, self._key, x509.BasicConstraints(True, None), usage)
        )

    def issue_certificate(self, name, host=LOOPBACK, password=None):
        """Return the paths of the certificate, of its key, and of a file that contains both."""
        key = ec.generate_private_key(ec.SECP256R1())
        certificate = self._sign_certificate(_build_name(name), key, x509.SubjectAlternativeName([host]))
        encoded_key = encode_private_key(key, password)
        paths = [self._directory / f"{name}.{suffix}" for suffix in ("crt", "key", "pem")]
        for path, content in zip(paths, (certificate, encoded_key, encoded_key + certificate), strict=True):
            path.write_bytes(content)
        return paths

    def revoke_certificate(self, certificate):
        """Return the path of a revocation list that contains `certificate`."""
        now = datetime.datetime.now(datetime.UTC)
        parsed = x509.load_pem_x509_certificate(certificate.read_bytes())
        entry = x509.RevokedCertificateBuilder(parsed.serial_number, now - DAY).build()
        revoked = x509.CertificateRevocationListBuilder(self._issuer, now - DAY, now + DAY).add_revoked_certificate(
            entry
        )
        path = certificate.with_suffix(".crl")
        path.write_bytes(revoked.sign(self._key, hashes.SHA256()).public_bytes(PEM))
        return path

    def _sign_certificate(self, subject, key, *critical_extensions):
        now = datetime.datetime.now(datetime.UTC)
        public_key = key.public_key()
        builder = x509.CertificateBuilder(
            self._issuer, subject, public_key, x509.random_serial_number(), now - DAY, now + DAY
        )
        builder = builder.add_extension(x509.SubjectKeyIdentifier.from_public_key(public_key), False)
        builder = builder.add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), False
        )
        for extension in critical_extensions:
            builder = builder.add_extension(extension, True)
        return builder.sign(self._key, hashes.SHA256()).public_bytes(PEM)
