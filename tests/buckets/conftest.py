"""Local emulators, and the settings that keep every client away from any other address."""

import secrets
import subprocess
from pathlib import Path

import pytest

from tests import processes
from tests.buckets.emulators import BUCKET


def client_settings(gcs, s3):
    # Without these, the clients ask a cloud's metadata address for credentials.
    return {
        **dict.fromkeys(["STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"], f"http://{gcs}"),
        **dict.fromkeys(["GCE_METADATA_ROOT", "GCE_METADATA_HOST", "GCE_METADATA_IP"], gcs),
        **dict.fromkeys(["FSSPEC_GCS", "FSSPEC_GS"], '{"token": "anon"}'),
        "TENSORSTORE_GCS_BACKEND": "gcs",
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "dummy",
        "NO_GCE_CHECK": "true",
        "GCSFS_NO_TELEMETRY": "1",
        "DO_NOT_TRACK": "1",
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        **dict.fromkeys(["AWS_ENDPOINT_URL", "AWS_EC2_METADATA_SERVICE_ENDPOINT"], f"http://{s3}"),
        "AWS_EC2_METADATA_DISABLED": "true",
        **dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], "dummy"),
        **dict.fromkeys(["AWS_REGION", "AWS_DEFAULT_REGION"], "us-east-1"),
    }


@pytest.fixture(scope="package")
def emulators():
    from importlib.util import find_spec

    import fsspec.config

    if not all(map(find_spec, ["gcp_storage_emulator", "moto", "gcsfs", "s3fs"])):
        pytest.skip("The emulators of buckets are not installed: run `nox -s buckets`")
    addresses = {scheme: processes.free_address() for scheme in ("gs", "s3")}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in client_settings(*addresses.values()).items():
            patch.setenv(name, value)
        fsspec.config.set_conf_env(fsspec.config.conf)
        servers = [
            processes.start(
                *("-m", "tests.buckets.emulators", scheme, address.partition(":")[2]),
                stderr=subprocess.DEVNULL,
            )
            for scheme, address in addresses.items()
        ]
        try:
            assert [server.stdout.readline() for server in servers] == ["ready\n"] * 2
            yield
        finally:
            for server in servers:
                with server:
                    server.kill()


@pytest.fixture(params=["gs", "s3"])
def url(request, emulators):
    """A new prefix in a bucket. Using it must leave nothing in the working directory."""
    here = Path.cwd()
    yield f"{request.param}://{BUCKET}/{secrets.token_hex(4)}"
    assert not list(here.iterdir())
