"""A stand-in for the Hugging Face hub on loopback, with the routes that the real client uses to upload."""

import base64
import json
import re

from tests.inference.servers import JsonServer

TOKEN = "hf_" + "w" * 34


class Hub(JsonServer):
    def __init__(self):
        self.repositories = {}  # each one's `private` and `files`, by name
        self.is_down = False
        super().__init__()

    def parse(self, body, headers):
        is_lines = headers.get("Content-Type") == "application/x-ndjson"
        return list(map(json.loads, body.splitlines())) if is_lines else super().parse(body, headers)

    def answer(self, route, query, body, headers):
        if self.is_down:
            return 503, {"error": "Down for maintenance"}
        if headers.get("Authorization") != f"Bearer {TOKEN}":
            return 401, {"error": "Invalid credentials"}
        if route == "/api/validate-yaml":
            return 200, {}
        if route == "/api/repos/create":
            name = f"{body['organization'] or 'me'}/{body['name']}"
            if not name.startswith("me/"):
                return 403, {"error": "You cannot create a repository there"}
            status = 409 if name in self.repositories else 200
            self.repositories.setdefault(name, {"private": body["visibility"] == "private", "files": {}})
            return status, {"url": f"{self.url}/{name}"}
        name, action = re.fullmatch(r"/api/models/([^/]+/[^/]+)/?([\w-]*).*", route).groups()
        if name not in self.repositories:
            return 404, {"error": "Repository not found"}
        repository = self.repositories[name]
        files = repository["files"]
        if action == "auth-check":
            return (200, {}) if name.startswith("me/") else (403, {"error": "You may only read"})
        if action == "tree":
            return 200, [{"type": "file", "path": path, "size": 1, "oid": "0"} for path in files]
        if action == "preupload":
            return 200, {"files": [file | {"uploadMode": "regular", "shouldIgnore": False} for file in body["files"]]}
        if action == "commit":
            for line in body:
                if line["key"] == "file":
                    files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del files[line["value"]["path"]]
            return 200, {"commitUrl": f"{self.url}/{name}/commit/{'0' * 40}", "commitOid": "0" * 40}
        return 200, {"id": name, "private": repository["private"], "sha": "0" * 40}
