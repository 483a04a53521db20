"""Schema registries on loopback: a real one, and a mock that adds GUIDs, authentication and error injection."""

import contextlib
import json
import ssl
import subprocess
import threading
import time
import urllib.request
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO
from pathlib import Path

import fastavro

from moodwire_cli.demo.local_broker import find_free_port
from tests.support.polling import wait_until
from tests.support.processes import suspend_process

JAR = Path(__file__).parents[2] / ".cache/tools/registry/registry-1-runner.jar"


def encode_schema_prefix(schema_id):
    return b"\0" + schema_id.to_bytes(4)


def encode_avro(schema, value):
    stream = BytesIO()
    fastavro.schemaless_writer(stream, schema, value)
    return stream.getvalue()


class RealRegistry:
    """Apicurio Registry. It stores schemas in memory, so an outage is simulated by suspending the process."""

    def __init__(self):
        assert JAR.exists(), "the Schema Registry is not built; run tests/install-tools"
        port = find_free_port()
        self.url = f"http://127.0.0.1:{port}/apis/ccompat/v6"
        options = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Xmx384m"]
        options += ["-Dquarkus.http.host=127.0.0.1", f"-Dquarkus.http.port={port}"]
        self._process = subprocess.Popen(["java", *options, "-jar", JAR], stdout=subprocess.DEVNULL)

    def __enter__(self):
        try:
            wait_until(self._is_responding, 180)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    def _is_responding(self):
        assert self._process.poll() is None, "the Schema Registry did not start"
        with contextlib.suppress(OSError), urllib.request.urlopen(f"{self.url}/subjects", timeout=30):
            return True

    def suspend(self):
        return suspend_process(self._process)


class MockRegistry(ThreadingHTTPServer):
    """An in-process Schema Registry.

    Attributes:
        documents: The response body for each path.
        requests: The path and headers of each request received.
        forced_response: If set, the status and body of every response.
        not_found_response: The status and body for a path that is not in `documents`.
        required_authorization: If set, a request with any other Authorization header gets HTTP 401.
        delay_seconds: The delay before each response.
    """

    def __init__(self, key_and_certificate=None):
        super().__init__(("127.0.0.1", 0), _RegistryHandler)
        self.documents = {}
        self.requests = []
        self.forced_response = None
        self.required_authorization = None
        self.delay_seconds = 0
        self.url = f"http{'s' if key_and_certificate else ''}://127.0.0.1:{self.server_port}"
        self.not_found_response = (404, {"error_code": 40403})
        self._last_id = 0
        if key_and_certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(key_and_certificate)
            self.socket = context.wrap_socket(self.socket, server_side=True)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def add_schema(self, schema, schema_type=None, references=None, schema_id=None):
        """Register `schema`, and return its wire-format prefix. `references` maps names to earlier prefixes."""
        self._last_id += 1
        schema_id = schema_id or self._last_id
        document = {"schema": schema if isinstance(schema, str) else json.dumps(schema)}
        document |= {"schemaType": schema_type} if schema_type else {}
        document["references"] = [
            {"name": name, "subject": f"of/{int.from_bytes(prefix)}", "version": 1}
            for name, prefix in (references or {}).items()
        ]
        paths = [f"/schemas/ids/{schema_id}", f"/schemas/guids/{uuid.UUID(int=schema_id)}"]
        self.documents |= dict.fromkeys([*paths, f"/subjects/of%2F{schema_id}/versions/1?deleted=true"], document)
        return encode_schema_prefix(schema_id)

    def add_in_context(self, schema, schema_id, topic):
        """Register an Avro schema outside the default context: only a request with `topic`'s subject finds it."""
        self.documents[f"/schemas/ids/{schema_id}?subject={topic}-value"] = {"schema": json.dumps(schema)}
        return encode_schema_prefix(schema_id)


def to_guid_prefix(id_prefix):
    return b"\1" + id_prefix[1:].rjust(16, b"\0")


class _RegistryHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        documents = self.server.documents
        self._send_document(documents.get(self.path) or documents.get(self.path.partition("?subject=")[0]))

    def do_POST(self):
        schema = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["schema"]
        is_registration = self.path.endswith("/versions")
        self._send_document({"id": int.from_bytes(self.server.add_schema(schema))} if is_registration else None)

    def _send_document(self, document):
        server = self.server
        server.requests.append((self.path, self.headers))
        time.sleep(server.delay_seconds)
        status, body = server.forced_response or ((200, document) if document else server.not_found_response)
        if server.required_authorization and self.headers["Authorization"] != server.required_authorization:
            status, body = 401, {"error_code": 401}
        with contextlib.suppress(OSError):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    def log_message(self, *_):
        pass
