"""Stand-ins on loopback for what cannot be run here: the Hub, and the services that hand out credentials."""

import hashlib
import json
import threading
import urllib.parse

import pytest

from benchmarks import servers


class Mock(servers.Server):
    """Answers with `answer(request, body)`: a status, a dict for JSON, or (status, bytes, headers)."""

    def __init__(self, answer):
        super().__init__(Answerer)
        self.answer, self.requests = answer, []


class Answerer(servers.Handler):
    def serve(self):
        request = servers.Request(self.command, self.path, {k.lower(): v for k, v in self.headers.items()})
        self.server.requests.append(request)
        answer = self.server.answer(request, b"".join(self.body()))
        if isinstance(answer, dict):
            answer = (200, json.dumps(answer).encode())
        self.reply(*answer) if isinstance(answer, tuple) else self.reply(answer)


def ranged(content, request):
    if request.method == "HEAD":
        return 200, content
    first, last = map(int, request.headers["range"].removeprefix("bytes=").split("-"))
    return 206, content[first : last + 1], {"Content-Range": f"bytes {first}-{last}/{len(content)}"}


class Hub:
    """Serves the folders in `revisions` as the model org/model. As on the real Hub, listings come in pages,
    and a file is redirected: a large one to another host, under a signature that `expire()` ends, and
    which is bound to the range that asked for it."""

    URL = "hf://org/model"
    PAGE = 3

    def __init__(self):
        self.revisions, self.commits, self.token, self.signature = {}, {}, None, 0
        self.api, self.cdn = Mock(self.answer), Mock(self.deliver)

    def expire(self):
        self.signature += 1

    def push_once_opened(self, old, new):
        """Serves the folder `old` as main for one request, and `new` from then on."""
        in_turn = threading.Lock()

        def answer_and_push(request, body):
            with in_turn:
                answer = self.answer(request, body)
                self.revisions["main"] = new
            return answer

        self.revisions["main"], self.api.answer = old, answer_and_push

    def commit(self, revision):
        folder = self.revisions[revision]
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        commit = hashlib.sha1(repr([(name, hash(content)) for name, content in files.items()]).encode())
        self.commits[commit.hexdigest()] = files
        return commit.hexdigest()

    def answer(self, request, _):
        if self.token and request.headers.get("authorization") != f"Bearer {self.token}":
            return 401, b"", {"X-Error-Message": "Access to model org/model is restricted."}
        path, _, query = request.path.partition("?")
        match [urllib.parse.unquote(part) for part in path.split("/")[1:]]:
            case ["api", "models", "org", "model", "revision", revision] if revision in self.revisions:
                return dict(sha=self.commit(revision))
            case ["api", "models", "org", "model", "revision", commit] if commit in self.commits:
                return dict(sha=commit)
            case ["api", "models", "org", "model", "tree", commit]:
                return self.page(commit, int(urllib.parse.parse_qs(query).get("cursor", [0])[0]), path)
            case ["org", "model", "resolve", _, *_] if path.endswith(".safetensors"):
                query = f"signature=secret-{self.signature}&{request.headers.get('range', '')}"
                return 302, b"", {"Location": f"{self.cdn.url}{path}?{query}"}
            case ["org", "model", "resolve", *_]:
                return 307, b"", {"Location": f"/cached{path}"}
            case ["cached", "org", "model", "resolve", commit, *name]:
                return ranged(self.commits[commit]["/".join(name)], request)
        return 404

    def page(self, commit, start, path):
        files = list(self.commits[commit].items())
        page = [
            dict(type="file", path=name, size=len(content), oid=hashlib.sha1(content).hexdigest())
            for name, content in files[start : start + self.PAGE]
        ]
        link = f'<{self.api.url}{path}?recursive=true&cursor={start + self.PAGE}>; rel="next"'
        return 200, json.dumps(page).encode(), dict(Link=link) if start + self.PAGE < len(files) else {}

    def deliver(self, request, _):
        path, _, query = request.path.partition("?")
        commit, _, name = path.removeprefix("/org/model/resolve/").partition("/")
        signature, _, bound = query.partition("&")
        is_signed = signature == f"signature=secret-{self.signature}" and bound in (
            "",
            request.headers["range"],
        )
        return ranged(self.commits[commit][urllib.parse.unquote(name)], request) if is_signed else 403


@pytest.fixture
def hub(monkeypatch, tmp_path):
    hub = Hub()
    with hub.api, hub.cdn:
        monkeypatch.setenv("HF_ENDPOINT", hub.api.url)
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub-cache"))
        for switch in ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "HF_HUB_DISABLE_IMPLICIT_TOKEN"):
            monkeypatch.delenv(switch, raising=False)
        yield hub
