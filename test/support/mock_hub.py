"""The Hugging Face Hub behind its real client, without a socket."""

import hashlib
import re

import httpx2
import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.utils import _http

COMMIT = "c0" * 20
ROUTE = re.compile(
    r"(/api/models)?/(?P<id>[^/]+/[^/]+)(/(?P<verb>revision|tree|resolve)/[^/]+/?(?P<file>.*))?"
)


class MockHub:
    def __init__(self):
        self.folders, self.gated, self.downloads, self.online = {}, set(), [], True
        self.beyond_token = set()  # what a fine-grained token has no permission for

    def install(self, patch, cache):
        patch.setattr(constants, "HF_HUB_CACHE", str(cache))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        huggingface_hub.close_session()
        patch.setattr(_http, "_GLOBAL_CLIENT", httpx2.Client(transport=self.transport()))
        patch.setattr(_http, "_GLOBAL_CLIENT_FACTORY", lambda: _http._GLOBAL_CLIENT)
        return self

    def transport(self):
        return httpx2.MockTransport(self.answer)

    def answer(self, request):
        if not self.online:
            raise httpx2.ConnectError("no network")
        route = ROUTE.fullmatch(request.url.path)
        if route is None or route["id"] not in self.folders:
            return httpx2.Response(404, headers={"X-Error-Code": "RepoNotFound"})
        folder = self.folders[route["id"]]
        if route["id"] in self.beyond_token and route["verb"] == "resolve":
            reason = "Please enable access to public gated repositories in your token settings."
            return httpx2.Response(403, headers={"X-Error-Message": reason})
        if route["verb"] == "tree":
            files = [path for path in folder.rglob("*") if path.is_file()]
            return httpx2.Response(200, json=[self.entry(path, folder) for path in files])
        if route["verb"] != "resolve":
            return httpx2.Response(200, json={"id": route["id"], "sha": COMMIT})
        if route["id"] in self.gated:  # its listing is public, and its files are not
            return httpx2.Response(403, headers={"X-Error-Code": "GatedRepo"})
        entry = self.entry(folder / route["file"], folder)
        headers = {"X-Repo-Commit": COMMIT, "ETag": entry["oid"]}
        if request.method == "HEAD":
            return httpx2.Response(200, headers=headers | {"Content-Length": str(entry["size"])})
        self.downloads.append(f"{route['id']}/{route['file']}")
        return httpx2.Response(200, headers=headers, content=(folder / route["file"]).read_bytes())

    def entry(self, path, folder):
        content, name = path.read_bytes(), str(path.relative_to(folder))
        oid = hashlib.sha1(content).hexdigest()
        return {"type": "file", "path": name, "size": len(content), "oid": oid}
