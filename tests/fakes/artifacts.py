"""Workflow runs and their artifacts, for the GitHub look-alike."""

import hashlib
import io
import zipfile

from tests.fakes.github import REPO, Answer, FakeGitHub

REPOSITORY_ID = 7
FORK_ID = 8


def zipped(files):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return content.getvalue()


class FakeArtifacts:
    """Adds its routes to ``github``. Downloads redirect to ``storage``, a server of its own."""

    def __init__(self, github, default_branch="main"):
        self.default_branch = default_branch
        self.artifacts = {}
        self.runs = {}
        self.contents = {}
        self.storage = FakeGitHub()
        self.storage.routes = [("GET", r"/blobs/(\d+)", self._blob)]
        self._github = github
        github.routes += [
            ("GET", f"/repos/{REPO}", self._repository),
            ("GET", f"/repos/{REPO}/actions/artifacts", self._list),
            ("GET", rf"/repos/{REPO}/actions/artifacts/(\d+)/zip", self._redirect),
            ("GET", rf"/repos/{REPO}/actions/runs/(\d+)", self._run),
        ]

    def __enter__(self):
        self.storage.__enter__()
        return self

    def __exit__(self, *exception):
        self.storage.__exit__(*exception)
        assert not any("Authorization" in each.headers for each in self.storage.requests)

    def add(
        self,
        name,
        files,
        *,
        branch=None,
        event="push",
        fork=False,
        workflow="ci.yml",
        run=None,
        **fields,
    ):
        """Upload ``files``, a dict of names and bytes, from a new run unless ``run`` names one."""
        number = len(self.artifacts) + 1
        run = run or 9000 + number
        self.runs[run] = {"id": run, "event": event, "path": f".github/workflows/{workflow}"}
        self.contents[number] = zipped(files)
        self.artifacts[number] = {
            "id": number,
            "name": name,
            "expired": False,
            "digest": f"sha256:{hashlib.sha256(self.contents[number]).hexdigest()}",
            "workflow_run": {
                "id": run,
                "head_branch": branch or self.default_branch,
                "head_sha": f"{run:040x}",
                "repository_id": REPOSITORY_ID,
                "head_repository_id": FORK_ID if fork else REPOSITORY_ID,
            },
            **fields,
        }
        return number

    def _repository(self, request):
        return Answer(200, {"id": REPOSITORY_ID, "default_branch": self.default_branch})

    def _list(self, request):
        found = [
            a for a in self.artifacts.values() if request.query.get("name") in (None, a["name"])
        ]
        items, headers = self._github.page(request, found)
        return Answer(200, {"total_count": len(found), "artifacts": items}, headers)

    def _run(self, request, number):
        return Answer(200, self.runs[number])

    def _redirect(self, request, number):
        if "Authorization" not in request.headers:
            return Answer(401, {"message": "Requires authentication"})
        if self.artifacts[number]["expired"] or number not in self.contents:
            return Answer(410, {"message": "Artifact has expired"})
        return Answer(302, b"", {"Location": f"{self.storage.url}/blobs/{number}?sig=signed"})

    def _blob(self, request, number):
        return Answer(200, self.contents[number])
