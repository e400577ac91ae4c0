"""Play a GitHub workflow on this machine: as much of Actions as our examples use."""

import itertools
import json
import os
import re
import shlex
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from tests.fakes.github import REPO, TOKEN
from tests.fakes.guard import write_program
from tests.fakes.remote import run_script, write_pip

ROOT = Path(__file__).parents[2]
OURS = re.compile(r"OWNER/pytest-gpushard/([\w/]+)@main")
"""How the examples name this repository's composite actions."""

_RUNNER_USER = 1001
_WORD = re.compile(r"'[^']*'|&&|\|\||[=!]=|!|[A-Za-z_][\w.-]*\(?|\S")
_OPERATORS = {"&&": "and", "||": "or", "!": "not"}
_FUNCTIONS = {"always": lambda: True, "fromJSON": json.loads, "contains": lambda a, b: b in a}


def evaluate(expression, context, all_is_well=True):
    def look_up(path):
        value = context
        for key in path.split("."):
            value = value.get(key, "") if isinstance(value, dict) else ""
        return value

    words = [
        repr(look_up(word)) if re.fullmatch(r"[a-z][\w.-]*", word) else _OPERATORS.get(word, word)
        for word in _WORD.findall(expression)
    ]
    status = {"success": lambda: all_is_well, "failure": lambda: not all_is_well}
    return eval(" ".join(words), _FUNCTIONS | status)


def expand(value, context):
    if isinstance(value, dict):
        return {key: expand(each, context) for key, each in value.items()}
    if not isinstance(value, str):
        return value
    if whole := re.fullmatch(r"\$\{\{([^}]*)\}\}", value):
        return evaluate(whole[1], context)
    return re.sub(r"\$\{\{(.*?)\}\}", lambda match: str(evaluate(match[1], context)), value)


def _text(value):
    return json.dumps(value) if isinstance(value, bool) else str(value)


def _is_due(part, context, all_is_well):
    condition = part.get("if", "1")
    asks_for_status = re.search(r"(always|success|failure)\(\)", condition)
    return (all_is_well or asks_for_status) and evaluate(condition, context, all_is_well)


def _rows_of(matrix):
    if "include" in matrix:
        return matrix["include"]
    return [dict(zip(matrix, row, strict=True)) for row in itertools.product(*matrix.values())]


def _glob(workspace, pattern):
    """Return the matching files, and all files in the matching folders."""
    found = workspace.glob(os.path.relpath(workspace / pattern, workspace))
    return {file for each in found for file in (each, *each.rglob("*")) if file.is_file()}


@dataclass
class Job:
    name: str
    row: dict
    runner: object
    folder: Path
    may_fail: bool
    may_push: bool
    is_container: bool
    passed: bool = True
    log: str = ""
    outputs: dict = field(default_factory=dict)

    @property
    def workspace(self):
        return self.folder / "workspace"

    @property
    def summary(self):
        return (self.folder / "summary").read_text(encoding="utf-8")


class Run:
    """One run of a workflow. Each job has a checkout of its own, and shares only artifacts."""

    def __init__(self, remote, folder, event_name, event, *, variables=(), source=ROOT):
        self._source = source
        """The copy of this repository that holds the actions."""
        self.remote, self.folder = remote, Path(tempfile.mkdtemp(dir=folder))
        self.artifacts = self.folder / "artifacts"
        self.caches = folder / "caches"
        """The repository's saved caches, with a folder for each ref. They outlast the run."""
        self.jobs = {}
        """The latest attempt at each job, by its name and the index of its row."""
        self._variables = dict(variables)
        self._inputs = event.get("inputs", {})
        request = event.get("pull_request")
        head = (request or {}).get("head", {}).get("repo", {})
        self._is_from_fork = head.get("full_name", REPO) != REPO
        if event_name != "pull_request":  # Such as pull_request_target, which runs as main.
            request = None
        self._github = {
            "event_name": event_name,
            "event_path": self.folder / "event.json",
            "ref": f"refs/pull/{request['number']}/merge" if request else "refs/heads/main",
            "ref_name": f"{request['number']}/merge" if request else "main",
            "head_ref": "topic" if request else "",
            "repository": REPO,
            "run_id": 900 + len(list(folder.iterdir())),
            "run_attempt": 0,
            "sha": remote.commit(),
        }
        repository = {"full_name": REPO, "default_branch": "main"}
        self._github["event_path"].write_text(json.dumps(event | {"repository": repository}))
        self.artifacts.mkdir()
        write_pip(self.folder)
        # No pull request is open, and each call that would open one is noted.
        write_program(
            self.folder / "gh",
            'test -n "$GH_TOKEN" || exit 4',
            f'case "$2" in list) echo 0;; *) echo "$*" >> {self.folder}/gh.log;; esac',
        )

    def play(self, name):
        """Played again, it is "Re-run failed jobs". Returns whether the run is green."""
        self._github["run_attempt"] += 1
        workflow = self._load(f".github/workflows/{name}")
        self._github["workflow"] = workflow.get("name", name)
        return self._play(workflow, self._inputs, "")

    def play_all_again(self, name):
        """Play "Re-run all jobs", which cannot download the artifacts of earlier attempts."""
        self.jobs.clear()
        shutil.rmtree(self.artifacts)
        self.artifacts.mkdir()
        return self.play(name)

    def named(self, name):
        return [job for _, job in sorted(self.jobs.items()) if job.name == name]

    @property
    def log(self):
        return "\n".join(f"== {job.name} {job.row}\n{job.log}" for job in self.jobs.values())

    def _load(self, path):
        return yaml.safe_load((self.remote.project / path).read_text(encoding="utf-8"))

    def _play(self, workflow, inputs, caller):
        done = {}
        for name, job in workflow["jobs"].items():
            needs = job.get("needs", [])
            needs = {each: done[each] for each in ([needs] if isinstance(needs, str) else needs)}
            github = self._github | {"job": name, "token": TOKEN}
            context = {"github": github, "inputs": inputs, "vars": self._variables, "needs": needs}
            if not _is_due(job, context, all(n["result"] == "success" for n in needs.values())):
                done[name] = {"result": "skipped"}
            elif "uses" in job:
                passed = self._play(self._load(job["uses"]), job["with"], f"{name}/")
                done[name] = {"result": "success" if passed else "failure"}
            else:
                job["env"] = workflow.get("env", {}) | job.get("env", {})
                job.setdefault("permissions", workflow.get("permissions", {}))
                done[name] = self._play_matrix(caller + name, job, context)
        return all(each["result"] != "failure" for each in done.values())

    def _play_matrix(self, name, job, context):
        matrix = expand(job.get("strategy", {}).get("matrix", {"include": [{}]}), context)
        rows = _rows_of(matrix)
        assert rows, "an empty matrix is an error"
        is_stale = any(each.get("ran") for each in context["needs"].values())
        due = [
            index
            for index in range(len(rows))
            if is_stale or (name, index) not in self.jobs or not self.jobs[name, index].passed
        ]

        def play(index):
            strategy = {"job-index": index, "job-total": len(rows)}
            ours = context | {"matrix": rows[index], "strategy": strategy, "steps": {}}
            self.jobs[name, index] = self._play_job(name, job, ours)

        with ThreadPoolExecutor(2) as pool:
            list(pool.map(play, due))
        jobs = self.named(name)
        result = "success" if all(each.passed or each.may_fail for each in jobs) else "failure"
        return {"result": result, "outputs": jobs[-1].outputs, "ran": bool(due)}

    def _play_job(self, name, spec, context):
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        runner, may_fail = (expand(spec.get(k), context) for k in ("runs-on", "continue-on-error"))
        may_push = spec["permissions"].get("contents") == "write" and not self._is_from_fork
        job = Job(name, context["matrix"], runner, folder, may_fail, may_push, "container" in spec)
        context["github"] = context["github"] | {"workspace": str(job.workspace)}
        job.passed = self._play_steps(job, spec["steps"], expand(spec["env"], context), context)
        job.outputs = expand(spec.get("outputs", {}), context)
        return job

    def _play_steps(self, job, steps, inherited, context):
        """Play the steps of a job or of a composite action. Returns whether they passed."""
        passed = True
        for step in steps:
            if not _is_due(step, context, passed):
                continue
            variables = inherited | expand(step.get("env", {}), context)
            options = expand(step.get("with", {}), context)
            if "run" in step:
                outcome = self._shell(job, step, variables, context)
                context["steps"][step.get("id")] = outcome
                passed &= outcome["outcome"] == "success" or step.get("continue-on-error", False)
            elif ours := OURS.fullmatch(step["uses"]):
                passed &= self._composite(job, self._source / ours[1], options, variables, context)
            else:
                action = re.sub(r"\W", "_", step["uses"].removeprefix("actions/").split("@")[0])
                outputs = getattr(self, f"_{action}")(job, options)
                context["steps"][step.get("id")] = {"outputs": outputs}
        return passed

    def _composite(self, job, folder, options, variables, context):
        action = yaml.safe_load((folder / "action.yml").read_text(encoding="utf-8"))
        # An action sees neither needs nor vars, and GitHub does not enforce "required".
        inner = {key: context[key] for key in ("github", "matrix", "strategy")} | {"steps": {}}
        inner["inputs"] = {
            name: _text(options.get(name, expand(declared.get("default", ""), inner)))
            for name, declared in action["inputs"].items()
        }
        variables = variables | {"GITHUB_ACTION_PATH": folder}
        return self._play_steps(job, action["runs"]["steps"], variables, inner)

    def _shell(self, job, step, variables, context):
        script, outputs, paths = step["run"], job.folder / "outputs", job.folder / "paths"
        paths.touch()
        outputs.write_text("")
        variables = {
            **{f"GITHUB_{k.upper()}": v for k, v in context["github"].items() if k != "token"},
            "GITHUB_ACTIONS": "true",
            "GITHUB_BASE_REF": "main" if context["github"]["head_ref"] else "",
            "GITHUB_OUTPUT": outputs,
            "GITHUB_PATH": paths,
            "GITHUB_STEP_SUMMARY": job.folder / "summary",
            "RUNNER_NAME": job.folder.name,
            "RUNNER_TEMP": job.folder,
            **variables,
        }
        # A composite action's steps get nothing from the job's "defaults".
        lines = [f"cd {shlex.quote(expand(step.get('working-directory', '.'), context))}"]
        lines += [f"PATH={shlex.quote(each)}:$PATH" for each in paths.read_text().splitlines()]
        lines.append(expand(script, context))
        process = run_script(
            "\n".join(lines), job.workspace, self.folder, variables, may_push=job.may_push
        )
        job.log += f"$ {script}\n{process.stdout}"
        return {
            "outcome": "failure" if process.returncode else "success",
            "outputs": dict(line.split("=", 1) for line in outputs.read_text().splitlines()),
        }

    def _checkout(self, job, options):
        self.remote.check_out(self._github["sha"], job.workspace)
        if job.is_container:
            # The steps run as root, and checkout's own safe.directory ends with its step.
            for path in (job.workspace, *job.workspace.rglob("*")):
                os.lchown(path, _RUNNER_USER, -1)

    def _cache_restore(self, job, options):
        """Restore the newest entry of the first key that has any, in this ref and then in main."""
        for ref in (self._github["ref"], "refs/heads/main"):
            for prefix in (options["key"], *options["restore-keys"].split()):
                if found := list((self.caches / ref).glob(f"{prefix}*")):
                    newest = max(found, key=lambda entry: entry.stat().st_ctime_ns)
                    shutil.copytree(newest, job.workspace / options["path"], dirs_exist_ok=True)
                    return

    def _cache_save(self, job, options):
        """An entry never changes, so a key that is taken is an error."""
        entry = self.caches / self._github["ref"] / options["key"]
        shutil.copytree(job.workspace / options["path"], entry)

    def _upload_artifact(self, job, options):
        workspace, artifact = job.workspace, self.artifacts / options["name"]
        patterns = [each for each in options["path"].split() if not each.startswith("!")]
        files = set().union(*(_glob(workspace, pattern) for pattern in patterns))
        for pattern in set(options["path"].split()) - set(patterns):
            files -= _glob(workspace, pattern[1:])
        if not options.get("include-hidden-files"):
            files = {file for file in files if "/." not in f"/{file.relative_to(workspace)}"}
        if not files:  # That is only a warning.
            return {}
        assert options.get("overwrite") or not artifact.exists(), f"{artifact.name} is taken"
        shutil.rmtree(artifact, ignore_errors=True)
        fixed = [(workspace / re.sub(r"[^/]*\*.*", "", pattern)) for pattern in patterns]
        root = Path(os.path.commonpath(fixed))
        root = root.parent if root.is_file() else root
        for file in files:
            (artifact / file.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, artifact / file.relative_to(root))
        return {"artifact-id": artifact.stat().st_ino}

    def _download_artifact(self, job, options):
        target = job.workspace / options.get("path", "")
        if "name" in options:
            shutil.copytree(self.artifacts / options["name"], target, dirs_exist_ok=True)
        else:
            found = list(self.artifacts.glob(options["pattern"]))
            for artifact in found:
                # A lone match gets no folder of its own.
                is_merged = len(found) == 1 or options.get("merge-multiple")
                folder = target if is_merged else target / artifact.name
                shutil.copytree(artifact, folder, dirs_exist_ok=True)
