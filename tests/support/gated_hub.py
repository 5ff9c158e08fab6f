"""A hub on loopback that serves one model's folder, and only to those who send its token."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

NAME = "our/gated"
COMMIT = "c0ffee" + "0" * 34


@contextmanager
def gated_hub(folder, token):
    """Yields its URL, and a list that it fills with the names of the files that it sends."""
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    hashes = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
    tree = [{"type": "file", "path": x, "size": len(files[x]), "oid": hashes[x]} for x in files]
    info = {"id": NAME, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
    sent = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = urlsplit(self.path).path
            name = path.rpartition("/")[2]
            if self.headers["Authorization"] != f"Bearer {token}":
                self.reply(401, b"", {"X-Error-Code": "GatedRepo"})
            elif path.startswith(f"/api/models/{NAME}"):
                self.reply(200, json.dumps(tree if "/tree/" in path else info).encode(), {})
            elif name in files:
                sent.extend([name] if self.command == "GET" else [])
                self.reply(200, files[name], {"ETag": hashes[name], "X-Repo-Commit": COMMIT})
            else:
                self.reply(404, b"", {"X-Error-Code": "EntryNotFound"})

        def do_HEAD(self):
            self.do_GET()

        def reply(self, status, body, headers):
            self.send_response(status)
            for key, value in {**headers, "Content-Length": len(body)}.items():
                self.send_header(key, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", sent
        finally:
            server.shutdown()
