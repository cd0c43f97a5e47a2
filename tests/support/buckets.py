"""An S3 server and a GCS emulator on loopback, and a fence that keeps their clients to them."""

import os
import socket
from contextlib import contextmanager
from urllib.request import Request, urlopen

import fsspec.config
import pytest

from support.streaming_helpers import running

LOOPBACK = "127.0.0.1"
# Whatever could give a client real credentials, another endpoint or a proxy.
FOREIGN = "AWS_", "BOTO_", "GOOGLE_", "GCE_", "GCSFS_", "CLOUDSDK_", "FSSPEC_", "STORAGE_", "MOTO_"
NO_LOOK_UPS = {"AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true"}
NO_LOOK_UPS |= {"GCSFS_NO_TELEMETRY": "true", "no_proxy": "*"}
DUMMY_KEYS = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy"}
ANONYMOUS = {"token": "anon"}


class Fence:
    """Stops every connection and name look-up, but to the ports that a test has opened."""

    def __init__(self):
        self.ports, self.stopped = set(), []

    def admit(self, port):
        self.ports.add(port)
        return f"http://{LOOPBACK}:{port}"

    def stop(self, what, *_, **__):
        self.stopped.append(what)
        raise ConnectionRefusedError(f"{what} is not one of the test's servers")

    def around(self, call, address):
        def checked(*arguments, **options):
            target = address(*arguments, **options)
            if target[0] != LOOPBACK or target[1] not in self.ports:
                self.stop(target)
            return call(*arguments, **options)

        return checked


@contextmanager
def fenced(home):
    """Enter it before importing any client: some read their settings on import."""
    fence = Fence()
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(FOREIGN) or name.lower().endswith("_proxy"):
                patch.delenv(name)
        files = "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"
        settings = NO_LOOK_UPS | {"HOME": str(home)} | dict.fromkeys(files, str(home / "absent"))
        for name, value in settings.items():
            patch.setenv(name, value)
        for protocol, options in {"s3": {}, "s3a": {}, "gs": ANONYMOUS, "gcs": ANONYMOUS}.items():
            patch.setitem(fsspec.config.conf, protocol, options)

        for name in "connect", "connect_ex", "sendto":
            call = fence.around(getattr(socket.socket, name), lambda *arguments: arguments[-1])
            patch.setattr(socket.socket, name, call, raising=False)
        look_up = fence.around(socket.getaddrinfo, lambda host, port, *_, **__: (host, port))
        patch.setattr(socket, "getaddrinfo", look_up)
        patch.setattr(socket, "getfqdn", lambda name="": name)  # which servers call as they start
        patch.setattr(socket, "gethostbyname", fence.stop)

        import grpc  # gcsfs can use it, and its sockets are not Python's

        for module in grpc, grpc.aio:
            patch.setattr(module, "secure_channel", fence.stop)
            patch.setattr(module, "insecure_channel", fence.stop)
        yield fence


def files_of(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes()
        for split in ("train", "val")
        for path in (folder / split).iterdir()
    }


@contextmanager
def s3_server(fence, folder):
    """moto, with the folder in the buckets `private` and `public`."""
    import boto3
    from moto.moto_server.werkzeug_app import create_backend_app
    from werkzeug.serving import make_server

    with socket.create_server((LOOPBACK, 0)) as listener:
        port, app = listener.getsockname()[1], create_backend_app("s3")
        url = fence.admit(port)
        server = make_server(LOOPBACK, port, app, threaded=True, fd=listener.fileno())
        with running(server):
            keys = {name.lower(): value for name, value in DUMMY_KEYS.items()}
            client = boto3.Session(**keys).client("s3", "us-east-1", endpoint_url=url)
            for bucket, rule in ("private", "private"), ("public", "public-read"):
                client.create_bucket(Bucket=bucket, ACL=rule)
                for name, content in files_of(folder).items():
                    client.put_object(Bucket=bucket, Key=f"set/{name}", Body=content, ACL=rule)
            yield url


@contextmanager
def gcs_server(fence, folder):
    """gcp-storage-emulator, with the folder in the bucket `public`."""
    from gcp_storage_emulator.server import create_server

    with create_server(LOOPBACK, 0, in_memory=True, default_bucket="public") as server:
        url = fence.admit(server._api._httpd.server_port)
        for name, content in files_of(folder).items():
            upload = f"{url}/upload/storage/v1/b/public/o?uploadType=media&name=set/{name}"
            headers = {"Content-Type": "application/octet-stream"}
            urlopen(Request(upload, content, headers)).close()
        yield url
