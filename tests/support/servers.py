"""A token endpoint and a proxy, on loopback."""

import base64
import contextlib
import json
import socket
import socketserver
import ssl
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote_plus

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import padding, rsa

ISSUER = "test-issuer"
AUDIENCE = "kafka"


def _encode_base64(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


@contextlib.contextmanager
def serve_in_background(server):
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    with server:
        yield server
        server.shutdown()


class TokenEndpoint(ThreadingHTTPServer):
    """Issues signed tokens to the clients in `secrets`. `forced_responses` overrides a client's status and body."""

    def __init__(self, key_and_certificate=None):
        super().__init__(("127.0.0.1", 0), _TokenHandler)
        self.key = rsa.generate_private_key(65537, 2048)
        self.secrets = {}
        self.forced_responses = {}
        self.token_lifetimes = {}
        self.requests = []
        self.tokens = []
        self.unescaped_secret_clients = set()
        self.url = f"http{'s' if key_and_certificate else ''}://127.0.0.1:{self.server_port}"
        if key_and_certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(key_and_certificate)
            self.socket = context.wrap_socket(self.socket, server_side=True)

    def get_client_requests(self, client):
        return [form for name, form in self.requests if name == client]

    def issue_token(self, client, scope):
        lifetime_seconds = self.token_lifetimes.get(client, 600)
        now = int(time.time())
        audience = "another" if scope == "another" else AUDIENCE
        claims = {"sub": client, "iss": ISSUER, "aud": audience, "iat": now, "exp": now + lifetime_seconds + 1}
        body = ".".join(
            _encode_base64(json.dumps(segment).encode()) for segment in ({"alg": "RS256", "kid": "1"}, claims)
        )
        self.tokens.append(
            f"{body}.{_encode_base64(self.key.sign(body.encode(), padding.PKCS1v15(), hashes.SHA256()))}"
        )
        return {"access_token": self.tokens[-1], "token_type": "Bearer", "expires_in": lifetime_seconds}


class _TokenHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        modulus = _encode_base64(self.server.key.public_key().public_numbers().n.to_bytes(256))
        self.send_json(200, {"keys": [{"kty": "RSA", "kid": "1", "use": "sig", "n": modulus, "e": "AQAB"}]})

    def do_POST(self):
        form = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
        credentials = base64.b64decode(self.headers["Authorization"].removeprefix("Basic ")).decode()
        client, _, secret = credentials.partition(":")
        secret = secret if client in self.server.unescaped_secret_clients else unquote_plus(secret)
        self.server.requests.append((client, form))
        if client in self.server.forced_responses:
            self.send_json(*self.server.forced_responses[client])
        elif self.server.secrets.get(client) != secret or form["grant_type"] != "client_credentials":
            self.send_json(401, {"error": "invalid_client", "error_description": f"{secret} is wrong"})
        else:
            self.send_json(200, self.server.issue_token(client, form.get("scope")))

    def send_json(self, status, body):
        self.send_response(status)
        self.send_header("Location", self.server.url + "/elsewhere")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


class TcpProxy(socketserver.ThreadingTCPServer):
    """Forwards to `target`. Without one it closes every connection, as a load balancer does."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _ProxyHandler)
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self.target = None
        self._connections = []

    def drop_connections(self):
        self.target = None
        while self._connections:
            with contextlib.suppress(OSError):
                self._connections.pop().shutdown(socket.SHUT_RDWR)


class _ProxyHandler(socketserver.BaseRequestHandler):
    def handle(self):
        if target := self.server.target:
            self.server._connections.append(self.request)
            with socket.create_connection(target) as broker:
                threading.Thread(target=_forward_bytes, args=[broker, self.request], daemon=True).start()
                _forward_bytes(self.request, broker)


def _forward_bytes(source, destination):
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            destination.sendall(data)
    with contextlib.suppress(OSError):
        destination.shutdown(socket.SHUT_RDWR)
