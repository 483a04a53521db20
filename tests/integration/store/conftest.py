import threading
import urllib.request

import pytest
from werkzeug import Request, Response
from werkzeug.serving import make_server

BUCKET = "models"
PREFIX = "team/"
ACCESS_DENIED_BODY = "<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"


def restrict_to_prefix(s3_app):
    """Allow signed requests only for keys under PREFIX. As on AWS, a missing key results in 403 instead of 404."""

    @Request.application
    def handle_request(request):
        bucket, _, key = request.path[1:].partition("/")
        is_restricted = bucket == BUCKET and "Authorization" in request.headers
        if is_restricted and not (key or request.args.get("prefix", "")).startswith(PREFIX):
            return Response(ACCESS_DENIED_BODY, 403)
        response = Response.from_app(s3_app, request.environ, buffered=True)
        return Response(ACCESS_DENIED_BODY, 403) if is_restricted and key and response.status_code == 404 else response

    return handle_request


@pytest.fixture(scope="session")
def s3_url():
    """A store URL on a mock S3 server. It is single-threaded, because moto's conditional writes are not atomic."""
    from moto.server import create_backend_app

    server = make_server("127.0.0.1", 0, restrict_to_prefix(create_backend_app("s3")))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.port}"
    urllib.request.urlopen(urllib.request.Request(f"{endpoint}/{BUCKET}", method="PUT")).close()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", endpoint)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            patch.setenv(name, "dummy")
        yield f"s3://{BUCKET}/{PREFIX}store"
    server.shutdown()
