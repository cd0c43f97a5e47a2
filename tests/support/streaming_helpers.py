"""A file server on loopback that fails at seeded moments, and a reader that needs no torch."""

import fcntl
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np

from vlfast.data.reader import Split
from vlfast.data.remote.address import locate

FAULTS = ("drop", "cut", "cut unannounced", 503)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        name, _, query = self.path[1:].partition("?")
        with server.lock:
            server.requests[name] += 1
            server.credentials.add((self.headers["Authorization"], query))
            fault = server.fault(name, server.requests[name])
            server.faults[fault] += 1
            server.watch()
        path = server.root / name
        if isinstance(fault, str) and fault.startswith("/"):
            self.send_response(302)
            self.send_header("Location", fault)
            return self.end_headers()
        if fault == "stall":
            time.sleep(0.3)
        if fault == "hang":
            server.closing.wait()
        if fault in ("drop", "stall", "hang"):
            return
        if isinstance(fault, int) or not path.is_file():
            return self.send_error(fault if isinstance(fault, int) else 404)
        body = path.read_bytes()
        self.send_response(200)
        if fault != "cut unannounced":
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if fault else body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def flaky(seed):
    """Each file's first request fails, as do half of the next three."""

    def fault(name, count):
        chance = random.Random(f"{seed} {name} {count}")
        return chance.choice(FAULTS) if count == 1 or chance.random() < 0.5 * (count < 5) else None

    return fault


@contextmanager
def serve(root, fault=lambda name, count: None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket.listen(64)
        server.root, server.fault, server.watch = root, fault, lambda: None
        server.requests, server.faults, server.credentials = Counter(), Counter(), set()
        server.lock, server.url = threading.Lock(), f"http://127.0.0.1:{server.server_port}"
        server.closing = threading.Event()
        with running(server):
            try:
                yield server
            finally:
                server.closing.set()


@contextmanager
def running(server):
    thread = threading.Thread(target=server.serve_forever, args=(0.01,))
    thread.start()
    try:
        yield
    finally:
        server.shutdown()
        thread.join()


def cached_bytes(cache):
    with (cache / "shards" / ".lock").open("a") as guard:
        fcntl.flock(guard, fcntl.LOCK_EX)
        files = [path for path in (cache / "shards").iterdir() if path.suffix in ("", ".part")]
        return sum(path.stat().st_size for path in files)


def read_at_random(url, root, cache, gib, seed, together):
    local, remote = Split(root, "train"), Split(locate(url, cache, gib), "train")
    count = local.manifest.samples

    def check(sample):
        assert remote.read(sample, "tokens").tolist() == local.read(sample, "tokens").tolist()
        assert cached_bytes(cache) <= gib * 2**30

    together.wait(60)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(check, np.random.default_rng(seed).permutation(4 * count) % count))
