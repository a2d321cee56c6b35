"""A Hugging Face Hub on loopback: the routes that `huggingface_hub` and `kernels` use for kernels."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

TOKEN = "hf_stand_in"  # can write to the repositories of `org` and `team`


class Refusal(Exception):
    """A status, a message, and the Hub's `X-Error-Code` if it has one."""


class Reply(NamedTuple):
    body: bytes
    headers: dict
    status: int = 200


def blob_id(content):
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()


class Repository:
    def __init__(self):
        self.commits = {}
        self.history = {}  # each branch's heads, the present one last
        self.commit("main", {".gitattributes": b"*.so filter=lfs diff=lfs merge=lfs -text\n"})

    def commit(self, branch, files):
        sha = hashlib.sha1(f"commit {len(self.commits)}".encode()).hexdigest()
        self.commits[sha] = files
        self.history.setdefault(branch, []).append(sha)
        return sha

    def resolve(self, revision):
        if revision not in self.history and revision not in self.commits:
            raise Refusal(404, f"no revision {revision}", "RevisionNotFound")
        return self.history.get(revision, [revision])[-1]

    def files(self, revision):
        return self.commits[self.resolve(revision)]


class Hub(ThreadingHTTPServer):
    """The mock server, as a context manager. Requests whose "METHOD path" matches `cut` are disconnected."""

    request_queue_size = 64  # the client downloads on many threads

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Request)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}
        self.trusted = set()
        self.requests = []
        self.cut = None

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


_ROUTES = []
_REPO = r"(?P<repo>[^/]+/[^/]+)"
_AT = r"(?P<revision>[^/]+)"


def _route(pattern):
    def register(answer):
        _ROUTES.append((re.compile(pattern), answer))
        return answer

    return register


class _Request(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        url = urlsplit(self.path)
        line, size = f"{self.command} {url.path}", int(self.headers.get("Content-Length", 0))
        self.server.requests.append(line)
        if self.server.cut and re.fullmatch(self.server.cut, line):
            self.rfile.read(size // 2)
            self.close_connection = True
            return
        self.query, self.body = parse_qs(url.query), self.rfile.read(size)
        reply = self.reply_to(line)
        self.send_response(reply.status)
        for name, value in {**reply.headers, "Content-Length": len(reply.body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(reply.body)

    do_GET = do_HEAD = do_POST = do_DELETE = serve

    def log_message(self, *_):
        pass

    def reply_to(self, line):
        status, headers = 200, {"Content-Type": "application/json"}
        try:
            answer = self.dispatch(line)
        except Refusal as refusal:
            status, message, *code = refusal.args
            answer = {"error": message}
            headers.update(zip(["X-Error-Code"], code))
        return answer if isinstance(answer, Reply) else Reply(json.dumps(answer).encode(), headers, status)

    def dispatch(self, line):
        for pattern, answer in _ROUTES:
            if found := pattern.fullmatch(line):
                arguments = {name: unquote(value or "") for name, value in found.groupdict().items()}
                if "repo" in arguments:
                    if arguments["repo"] not in self.server.repositories:
                        raise Refusal(404, "no such repository", "RepoNotFound")
                    if self.command in ("POST", "DELETE"):
                        self.authorise(arguments["repo"])
                    arguments["repo"] = self.server.repositories[arguments["repo"]]
                return answer(self, **arguments)
        raise Refusal(404, f"no route for {line}")

    def authorise(self, repo_id):
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            raise Refusal(401, "invalid credentials")
        if not repo_id.startswith(("org/", "team/")):
            raise Refusal(403, "not allowed to write here")

    @_route(r"GET /api/organizations/(?P<name>[^/]+)/overview")
    def organisation(self, name):
        return {"name": name, "trustedKernelPublisher": name in self.server.trusted}

    @_route(rf"GET /api/kernels/{_REPO}/refs")
    def refs(self, repo):
        branches = [
            {"name": name, "ref": f"refs/heads/{name}", "targetCommit": repo.resolve(name)}
            for name in repo.history
        ]
        return {"branches": branches, "tags": [], "converts": []}

    @_route(rf"GET /api/kernels/{_REPO}(?:/revision/{_AT})?")
    def info(self, repo, revision):
        (repo_id,) = (name for name, other in self.server.repositories.items() if other is repo)
        return {"id": repo_id, "sha": repo.resolve(revision or "main")}

    @_route(rf"GET /api/kernels/{_REPO}/tree/{_AT}(?:/(?P<folder>.+))?")
    def tree(self, repo, revision, folder):
        prefix = f"{folder}/" if folder else ""
        entries = {}
        for path, content in repo.files(revision).items():
            entries[path] = {"type": "file", "oid": blob_id(content), "size": len(content)}
            for slash in re.finditer("/", path):
                entries[path[: slash.start()]] = {"type": "directory", "oid": blob_id(b"")}
        recursive = self.query.get("recursive", [""])[0].lower() == "true"
        listed = [
            {"path": path, **entry}
            for path, entry in sorted(entries.items())
            if path.startswith(prefix) and (recursive or "/" not in path.removeprefix(prefix))
        ]
        if not listed:
            raise Refusal(404, f"no folder {folder}", "EntryNotFound")
        return listed

    @_route(rf"(?:GET|HEAD) /kernels/{_REPO}/resolve/{_AT}/(?P<path>.+)")
    def download(self, repo, revision, path):
        if (content := repo.files(revision).get(path)) is None:
            raise Refusal(404, f"no file {path}", "EntryNotFound")
        return Reply(content, {"ETag": f'"{blob_id(content)}"', "X-Repo-Commit": repo.resolve(revision)})

    @_route("POST /api/repos/create")
    def create(self):
        asked = json.loads(self.body)
        repo_id = f"{asked['organization']}/{asked['name']}"
        self.authorise(repo_id)
        if asked.get("type") != "kernel":
            raise Refusal(400, "this Hub holds only kernels")
        answer = {"url": f"{self.server.url}/kernels/{repo_id}"}
        if repo_id in self.server.repositories:
            return Reply(json.dumps({**answer, "error": "the repository exists"}).encode(), {}, 409)
        self.server.repositories[repo_id] = Repository()
        return answer

    @_route(rf"POST /api/kernels/{_REPO}/branch/{_AT}")
    def create_branch(self, repo, revision):
        if revision in repo.history:
            raise Refusal(409, "the branch exists")
        repo.history[revision] = [repo.resolve(json.loads(self.body).get("startingPoint", "main"))]
        return {}

    @_route(rf"DELETE /api/kernels/{_REPO}/branch/{_AT}")
    def delete_branch(self, repo, revision):
        repo.resolve(revision)
        del repo.history[revision]
        return {}

    @_route("POST /api/validate-yaml")
    def validate_card(self):
        return {}

    @_route(rf"POST /api/kernels/{_REPO}/preupload/{_AT}")
    def preupload(self, repo, revision):
        present = {path: blob_id(content) for path, content in repo.files(revision).items()}
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        return {
            "files": [
                {"path": path, "uploadMode": "regular", "shouldIgnore": False, "oid": present.get(path)}
                for path in paths
            ]
        }

    @_route(rf"POST /api/kernels/{_REPO}/commit/{_AT}")
    def commit(self, repo, revision):
        header, *operations = map(json.loads, self.body.splitlines())
        if header["value"].get("parentCommit") not in (None, repo.resolve(revision)):
            raise Refusal(412, "the branch has moved")
        files = dict(repo.files(revision))
        for operation in operations:
            key, path = operation["key"], operation["value"]["path"]
            if key == "file":
                files[path] = base64.b64decode(operation["value"]["content"])
            elif key != "deletedFile" or files.pop(path, None) is None:
                raise Refusal(400, f"cannot apply {key} to {path}")
        sha = repo.commit(revision, files)
        url = self.server.url + self.path.removeprefix("/api").partition("/commit/")[0]
        return {"commitUrl": f"{url}/commit/{sha}", "commitOid": sha}
