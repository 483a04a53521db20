"""One real broker, with a listener for each authentication method, and the standard authorizer."""

import uuid
from contextlib import ExitStack, contextmanager

from confluent_kafka import admin as confluent
from cryptography import x509

from moodwire.config.kafka import ClusterSettings
from moodwire_cli.demo.local_broker import HOST, LocalBroker, find_free_port
from tests.support.brokers import FAST_STARTUP_JAVA_OPTIONS
from tests.support.certificates import CertificateAuthority
from tests.support.polling import wait_until
from tests.support.servers import AUDIENCE, ISSUER, TcpProxy, TokenEndpoint, serve_in_background

PASSWORD = "s3cret pass:wörd&="
PLAIN_PASSWORD = "s3cret-plain"
LISTENERS = {
    "OPEN": "PLAINTEXT",
    "TLS": "SSL",
    "MUTUAL": "SSL",
    "MUTUAL12": "SSL",
    "MISNAMED": "SSL",  # Its certificate is for another host.
    "MISDIRECTED": "SSL",  # Its certificate is valid, but it advertises MISNAMED's address.
    "SASL": "SASL_SSL",
    "CLEAR": "SASL_PLAINTEXT",
    "PROXIED": "SASL_SSL",
}
_MODULES = {
    "plain": f'plain.PlainLoginModule required user_plain="{PLAIN_PASSWORD}";',
    "scram-sha-256": "scram.ScramLoginModule required;",
    "scram-sha-512": "scram.ScramLoginModule required;",
    "oauthbearer": "oauthbearer.OAuthBearerLoginModule required;",
}
_MECHANISMS = {"sasl": list(_MODULES), "clear": ["scram-sha-256"], "proxied": ["scram-sha-512"]}


class SecuredCluster:
    """Unauthenticated clients are ANONYMOUS, a super user; the tests set up and audit as that."""

    def __init__(self, directory, token_endpoint, proxy):
        self.directory = directory
        self.token_endpoint = token_endpoint
        self.proxy = proxy
        self.authority = CertificateAuthority(directory, "authority")
        self.ports = {name: find_free_port() for name in (*LISTENERS, "CONTROLLER")}
        self.certificate, _, self.key_store = self.authority.issue_certificate("broker")
        proxy.target = (HOST, self.ports["PROXIED"])

    def get_address(self, listener):
        return f"{HOST}:{self.ports[listener]}"

    def build_broker_properties(self):
        advertised = {name: self.get_address(name) for name in LISTENERS}
        advertised |= {"PROXIED": self.proxy.address, "MISDIRECTED": self.get_address("MISNAMED")}
        protocols = LISTENERS | {"CONTROLLER": "PLAINTEXT"}
        oauth = "listener.name.sasl.oauthbearer.sasl."
        properties = {
            "listeners": ",".join(f"{name}://{self.get_address(name)}" for name in self.ports),
            "advertised.listeners": ",".join(f"{name}://{address}" for name, address in advertised.items()),
            "listener.security.protocol.map": ",".join(f"{name}:{kind}" for name, kind in protocols.items()),
            "controller.quorum.voters": f"1@{self.get_address('CONTROLLER')}",
            "inter.broker.listener.name": "OPEN",
            "num.network.threads": 1,
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users": "User:ANONYMOUS",
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": self.key_store,
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": self.authority.certificate_path,
            "listener.name.mutual.ssl.client.auth": "required",
            "listener.name.mutual12.ssl.client.auth": "required",
            "listener.name.mutual12.ssl.enabled.protocols": "TLSv1.2",
            "listener.name.misnamed.ssl.keystore.location": self.authority.issue_certificate(
                "other", x509.DNSName("a.test")
            )[2],
            oauth + "server.callback.handler.class": (
                "org.apache.kafka.common.security.oauthbearer.OAuthBearerValidatorCallbackHandler"
            ),
            oauth + "oauthbearer.jwks.endpoint.url": self.token_endpoint.url,
            oauth + "oauthbearer.expected.audience": AUDIENCE,
            oauth + "oauthbearer.expected.issuer": ISSUER,
            oauth + "oauthbearer.clock.skew.seconds": 0,
            "listener.name.sasl.oauthbearer.connections.max.reauth.ms": 600_000,  # Sessions end with their token.
        }
        for listener, mechanisms in _MECHANISMS.items():
            properties[f"listener.name.{listener}.sasl.enabled.mechanisms"] = ",".join(mechanisms).upper()
            for mechanism in mechanisms:
                module = "org.apache.kafka.common.security." + _MODULES[mechanism]
                properties[f"listener.name.{listener}.{mechanism}.sasl.jaas.config"] = module
        return properties

    def build_client_settings(self, listener, **overrides):
        """Return keyword arguments for ClusterSettings."""
        settings = {"bootstrap_servers": self.get_address(listener), "security_protocol": LISTENERS[listener]}
        return (
            settings
            | ({"ssl_cafile": self.authority.certificate_path} if "SSL" in LISTENERS[listener] else {})
            | overrides
        )

    def create_scram_user(self, user=None, mechanism="SCRAM-SHA-512", listener="SASL", password=PASSWORD):
        """Create a user with no ACLs, or change the password of `user`, and return the client settings."""
        user = user or f"user-{uuid.uuid4().hex[:8]}"
        kind = confluent.ScramMechanism[mechanism.replace("-", "_")]
        change = confluent.UserScramCredentialUpsertion(
            user, confluent.ScramCredentialInfo(kind, 4096), password.encode()
        )
        self.admin.alter_user_scram_credentials([change])[user].result(30)
        self._wait_for_metadata_propagation()
        return self.build_client_settings(
            listener, sasl_mechanism=mechanism, sasl_username=user, sasl_password=password
        )

    def create_oauth_client(self, token_lifetime_seconds=600):
        client = f"client-{uuid.uuid4().hex[:8]}"
        self.token_endpoint.secrets[client] = PASSWORD
        self.token_endpoint.token_lifetimes[client] = token_lifetime_seconds
        credentials = {
            "oauth_token_url": self.token_endpoint.url,
            "oauth_client_id": client,
            "oauth_client_secret": PASSWORD,
        }
        return self.build_client_settings("SASL", sasl_mechanism="OAUTHBEARER", **credentials)

    def grant_acls(self, user, acls):
        """Each ACL is (operation, kind of resource, name). A name that ends in * is a prefix."""
        for created in self.admin.create_acls(
            [_build_acl_binding(confluent.AclBinding, user, *acl) for acl in acls]
        ).values():
            created.result(30)
        self._wait_for_metadata_propagation()

    def revoke_acl(self, user, acl):
        for deleted in self.admin.delete_acls([_build_acl_binding(confluent.AclBindingFilter, user, *acl)]).values():
            assert deleted.result(30)
        self._wait_for_metadata_propagation()

    def _wait_for_metadata_propagation(self):
        """The broker applies the controller's changes in order, so a visible marker implies all earlier changes."""
        marker = ("marker", "Describe", "topic", uuid.uuid4().hex)
        next(iter(self.admin.create_acls([_build_acl_binding(confluent.AclBinding, *marker)]).values())).result(30)
        wait_until(lambda: self.admin.describe_acls(_build_acl_binding(confluent.AclBindingFilter, *marker)).result(30))


def _build_acl_binding(binding_class, user, operation, kind, name):
    pattern = "PREFIXED" if name.endswith("*") else "LITERAL"
    kind = kind.upper().replace(" ", "_")
    operation = operation.replace("Configs", "_configs").upper()
    return binding_class(kind, name.removesuffix("*"), pattern, f"User:{user}", "*", operation, "ALLOW")


def to_environment(settings):
    return {f"MOODWIRE_{name.upper()}": str(value) for name, value in settings.items()}


def build_settings(settings, settings_class=ClusterSettings, **overrides):
    return settings_class(**settings | overrides)


@contextmanager
def start_secured_cluster(directory):
    with ExitStack() as stack:
        cluster = SecuredCluster(
            directory,
            stack.enter_context(serve_in_background(TokenEndpoint())),
            stack.enter_context(serve_in_background(TcpProxy())),
        )
        allowed = f"-Dorg.apache.kafka.sasl.oauthbearer.allowed.urls={cluster.token_endpoint.url}"
        options = (allowed, *FAST_STARTUP_JAVA_OPTIONS)
        broker = LocalBroker(
            directory / "broker", cluster.ports["OPEN"], cluster.build_broker_properties(), java_options=options
        )
        cluster.broker = stack.enter_context(broker)
        stack.callback(broker.kill)
        cluster.admin = confluent.AdminClient({"bootstrap.servers": broker.address, "log_level": 0})
        yield cluster
