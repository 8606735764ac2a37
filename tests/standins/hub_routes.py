"""What the Hub stand-in answers. A route's name is its function's name."""

import base64
import json
import re
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from urllib.parse import parse_qs

import yaml

from tests.standins.hub_repo import is_large, sha256

ROUTES = []
LICENSES = ["apache-2.0", "mit", "llama3.2", "other"]
NAME = "([^/]+/[^/]+)"
API = f"/api/models/{NAME}"


@dataclass
class Request:
    path: str
    query: dict
    headers: dict
    body: bytes

    def json(self):
        return json.loads(self.body)


@dataclass
class Reply:
    body: object
    status: int = 200
    headers: dict = field(default_factory=dict)


class Refusal(Exception):
    def __init__(self, status, message, code=None):
        headers = {"X-Error-Message": message} | ({"X-Error-Code": code} if code else {})
        self.reply = Reply({"error": message}, status, headers)


def route(methods, pattern):
    def register(function):
        function.methods, function.pattern = methods.split(), pattern
        ROUTES.append(function)
        return function

    return register


def find(hub, name, revision=None):
    """The repository and the commit id."""
    if name not in hub.repos:
        raise Refusal(404, "Repository not found", "RepoNotFound")
    repo, revision = hub.repos[name], revision or "main"
    commit = repo.refs.get(revision, revision)
    found = [
        each for each in repo.commits if each == commit or (hub.resolves_prefixes and each.startswith(commit))
    ]
    if len(found) != 1:
        raise Refusal(404, "Invalid rev id", "RevisionNotFound")
    return repo, found[0]


def authorize(hub, request):
    if request.headers.get("Authorization") != f"Bearer {hub.token}":
        raise Refusal(401, "Invalid credentials in Authorization header")


def page(hub, request, items):
    start = int(request.query.get("cursor", [0])[0])
    end = start + hub.page_size
    link = {"Link": f'<{hub.url}{request.path}?recursive=true&cursor={end}>; rel="next"'}
    return Reply(items[start:end], headers=link if end < len(items) else {})


@route("GET", API + "(?:/revision/([^/]+))?")
def revision(hub, request, name, rev):
    repo, commit = find(hub, name, rev)
    return Reply(
        {"id": name, "sha": commit, "siblings": [{"rfilename": path} for path in repo.files(commit)]}
    )


@route("GET", API + "/tree/([^/]+)")
def tree(hub, request, name, rev):
    repo, commit = find(hub, name, rev)
    files = repo.files(commit)
    folders = {str(parent) for path in files for parent in PurePosixPath(path).parents} - {"."}
    items = [{"type": "directory", "path": path, "oid": "0" * 40, "size": 0} for path in sorted(folders)]
    items += [repo.describe(path, data) for path, data in sorted(files.items())]
    recursive = request.query.get("recursive", [""])[0].lower() == "true"
    return page(hub, request, [item for item in items if recursive or "/" not in item["path"]])


@route("GET", API + "/commits/([^/]+)")
def commits(hub, request, name, rev):
    repo, commit = find(hub, name, rev)
    rest = {"authors": [], "date": "2026-01-01T00:00:00.000Z"}
    return page(
        hub,
        request,
        [
            {"id": each, "title": repo.titles[each], "message": repo.messages.get(each, ""), **rest}
            for each in repo.history(commit)
        ],
    )


@route("POST", API + "/paths-info/([^/]+)")
def paths_info(hub, request, name, rev):
    repo, commit = find(hub, name, rev)
    files = repo.files(commit)
    wanted = parse_qs(request.body.decode()).get("paths", [])
    return Reply([repo.describe(path, files[path]) for path in wanted if path in files])


@route("GET HEAD", f"/{NAME}/resolve/([^/]+)/(.+)")
def resolve(hub, request, name, rev, path):
    repo, commit = find(hub, name, rev)
    if (data := repo.files(commit).get(path)) is None:
        raise Refusal(404, "Entry not found", "EntryNotFound")
    etag = sha256(data) if is_large(path, len(data)) else repo.blob_id(data)
    headers = {"X-Repo-Commit": commit, "ETag": f'"{etag}"'}
    if hub.honours_ranges and (wanted := re.fullmatch(r"bytes=(\d+)-", request.headers.get("Range", ""))):
        headers["Content-Range"] = f"bytes {wanted[1]}-{len(data) - 1}/{len(data)}"
        return Reply(data[int(wanted[1]) :], 206, headers)
    return Reply(data, headers=headers)


@route("POST", API + "/branch/([^/]+)")
def branch(hub, request, name, new):
    authorize(hub, request)
    repo, commit = find(hub, name, request.json().get("startingPoint"))
    if new in repo.refs:
        raise Refusal(409, "Reference already exists")
    repo.refs[new] = commit
    return Reply({})


@route("POST", "/api/validate-yaml")
def validate_yaml(hub, request):
    front = re.match(r"---\n(.*?)\n---", request.json()["content"], re.DOTALL)
    try:
        if (yaml.safe_load(front[1] if front else "") or {}).get("license", "mit") not in LICENSES:
            raise yaml.YAMLError(f'"license" must be one of {LICENSES}')
    except yaml.YAMLError as error:
        return Reply({"errors": [{"message": str(error)}]}, 400)
    return Reply({"errors": [], "warnings": []})


@route("POST", API + "/preupload/([^/]+)")
def preupload(hub, request, name, rev):
    authorize(hub, request)
    repo, commit = find(hub, name, rev)
    answers = []
    for file in request.json()["files"]:
        path, large = file["path"], is_large(file["path"], file["size"])
        ignored = repo.ignores(path, commit, request.json().get("gitIgnore"))
        answers.append({"path": path, "uploadMode": "lfs" if large else "regular", "shouldIgnore": ignored})
        if (old := repo.files(commit).get(path)) is not None:
            answers[-1]["oid"] = sha256(old) if large else repo.blob_id(old)
    return Reply({"files": answers})


@route("POST", rf"/{NAME}\.git/info/lfs/objects/batch")
def batch(hub, request, name):
    authorize(hub, request)
    objects = request.json()["objects"]
    for item in objects:
        if item["oid"] not in find(hub, name)[0].uploads:
            address = f"{hub.url}/lfs/{name}/{item['oid']}"
            item["actions"] = {"upload": {"href": f"{address}?signature=secret"}, "verify": {"href": address}}
    return Reply({"transfer": "basic", "objects": objects})


@route("PUT", f"/lfs/{NAME}/([0-9a-f]+)")
def upload(hub, request, name, oid):
    if sha256(request.body) != oid:
        raise Refusal(400, "The content does not have this sha256")
    hub.repos[name].uploads[oid] = request.body
    return Reply({})


@route("POST", f"/lfs/{NAME}/([0-9a-f]+)")
def verify(hub, request, name, oid):
    if oid not in hub.repos[name].uploads:
        raise Refusal(404, "No such object")
    return Reply({})


@route("POST", API + "/commit/([^/]+)")
def commit(hub, request, name, rev):
    authorize(hub, request)
    repo, head = find(hub, name, rev)
    if rev not in repo.refs:
        raise Refusal(404, "Not a branch", "RevisionNotFound")
    header, *lines = map(json.loads, request.body.splitlines())
    if header["value"].get("parentCommit", head) != head:
        raise Refusal(412, "A commit has happened since. Please refresh and try again.")
    changes = {}
    for line in lines:
        kind, value = line["key"], line["value"]
        if kind == "file":
            changes[value["path"]] = base64.b64decode(value["content"])
        elif kind == "lfsFile" and value["algo"] == "xet":
            changes[value["path"]] = next(
                d for d in repo.uploads.values() if sha256(b"xet" + d) == value["oid"]
            )
        elif kind == "lfsFile" and value["oid"] in repo.uploads:
            changes[value["path"]] = repo.uploads[value["oid"]]
        elif kind == "deletedFile" and value["path"] in repo.files(head):
            changes[value["path"]] = None
        else:
            raise Refusal(404, "A file with this name doesn't exist", "EntryNotFound")
    new = repo.commit(changes, rev, title=header["value"]["summary"])
    repo.messages[new] = header["value"].get("description", "")
    return Reply({"commitOid": new, "commitUrl": f"{hub.url}/{name}/commit/{new}"})
