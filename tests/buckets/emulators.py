"""Serves an emulator of GCS or S3 on loopback: `python -m tests.buckets.emulators gs PORT`.

Some requests that mention `flaky` get the status 503, as they would from a real service.
"""

import itertools
import logging
import sys
from http import HTTPStatus, server
from urllib.parse import parse_qs, urlparse

BUCKET = "runs"
_flaky_requests = itertools.count(1)


def should_fail(path):
    return "flaky" in path and next(_flaky_requests) % 30 == 0


def serve_gcs(port):
    from gcp_storage_emulator import server as emulator
    from gcp_storage_emulator.handlers import buckets

    storage = emulator.Storage(use_memory_fs=True)
    buckets.create_bucket(BUCKET, storage)

    class Handler(emulator.RequestHandler):
        def parse_request(self):
            is_sound = super().parse_request()
            if is_sound and should_fail(self.path):
                return self.refuse(HTTPStatus.SERVICE_UNAVAILABLE)
            return is_sound

        def do_POST(self):
            # The emulator ignores this condition, on which a lease rests.
            if parse_qs(urlparse(self.path).query).get("ifGenerationMatch") != ["0"]:
                return super().do_POST()
            body = self.rfile.peek()
            names = [file["name"] for file in storage.get_file_list(BUCKET)[0]]
            if any(f'"name": "{name}"'.encode() in body for name in names):
                return self.refuse(HTTPStatus.PRECONDITION_FAILED)
            return super().do_POST()

        def refuse(self, status):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            body = f'{{"error": {{"code": {status.value}, "message": "{status.phrase}"}}}}'
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body.encode())
            return False

    server.HTTPServer.request_queue_size = 256
    listener = server.HTTPServer(("127.0.0.1", port), lambda *args: Handler(storage, *args))
    print("ready", flush=True)
    listener.serve_forever()


def serve_s3(port):
    from moto.core import DEFAULT_ACCOUNT_ID
    from moto.s3.models import s3_backends
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server

    s3_backends[DEFAULT_ACCOUNT_ID]["aws"].create_bucket(BUCKET, "us-east-1")
    moto = DomainDispatcherApplication(create_backend_app)

    def application(environ, start_response):
        if should_fail(environ["RAW_URI"]):
            start_response("503 Slow Down", [("Content-Type", "application/xml")])
            return [b"<Error><Code>SlowDown</Code></Error>"]
        return moto(environ, start_response)

    # One request at a time, so that moto's conditional writes are atomic, as the service's are.
    listener = make_server("127.0.0.1", port, application)
    print("ready", flush=True)
    listener.serve_forever()


if __name__ == "__main__":
    logging.disable(logging.ERROR)
    {"gs": serve_gcs, "s3": serve_s3}[sys.argv[1]](int(sys.argv[2]))
