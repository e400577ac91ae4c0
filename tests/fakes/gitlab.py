"""Play a GitLab pipeline on this machine: as much of GitLab CI as our examples use."""

import re
import shutil
import string
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import yaml

from tests.fakes.remote import run_script, write_pip

_KEYWORDS = {
    *("artifacts", "before_script", "cache", "extends", "needs", "parallel", "rules", "script"),
    *("image", "interruptible", "tags", "timeout", "variables", "when"),
}


def _listed(value):
    return value if isinstance(value, list) else [value]


def _overlay(base, top):
    """Merge as ``extends`` does: mappings key by key, and anything else is replaced."""
    if not (isinstance(base, dict) and isinstance(top, dict)):
        return top
    return base | {key: _overlay(base.get(key), value) for key, value in top.items()}


def _keep(section, job, target):
    """Copy out the files that a job's ``cache`` or ``artifacts`` names."""
    paths = section.get("paths", []) if job.passed or section.get("when") == "always" else []
    for path in [*paths, *section.get("reports", {}).values()]:
        source = job.workspace / path
        for file in filter(Path.is_file, [source, *source.rglob("*")]):
            copy = target / file.relative_to(job.workspace)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, copy)


@dataclass
class Job:
    group: str
    workspace: Path
    artifacts: Path
    passed: bool = False
    log: str = ""


class Pipeline:
    """Each job has a checkout of its own, its cache, and the artifacts of the jobs it needs."""

    def __init__(self, remote, folder, source):
        self._remote, self._folder = remote, Path(tempfile.mkdtemp(dir=folder))
        self._caches = folder / "caches"
        self.jobs = {}
        """The latest try at each job. GitLab passes on no artifact of an earlier one."""
        content = self._load(".gitlab-ci.yml")
        for path in _listed(content.pop("include", [])):
            content |= self._load(path)
        self._variables = content.pop("variables", {}) | {
            "GITLAB_CI": "true",
            "CI_COMMIT_BRANCH": "main",
            "CI_COMMIT_REF_NAME": "main",
            "CI_COMMIT_REF_SLUG": "main",
            "CI_COMMIT_SHA": remote.commit(),
            "CI_DEFAULT_BRANCH": "main",
            "CI_PIPELINE_ID": 900 + len(list(folder.iterdir())),
            "CI_PIPELINE_SOURCE": source,
        }
        self._variables["PLUGIN"] = Path(__file__).parents[2]  # A variable of the project wins.
        assert self._is_included(content.pop("workflow", {})), "no pipeline starts"
        default = content.pop("default", {})
        self.specs = {}
        for name, own in content.items():
            assert set(own) <= _KEYWORDS, f"{name} has a keyword that is not played"
            spec = {}
            for part in [*(content[each] for each in _listed(own.get("extends", []))), own]:
                spec = _overlay(spec, part)
            if not name.startswith(".") and self._is_included(spec):
                self.specs[name] = default | spec
        write_pip(self._folder)

    def play(self, **variables):
        """Played again, it retries the failed jobs. Returns whether the pipeline is green."""
        for group, spec in self.specs.items():
            assert set(spec.get("needs", [])) <= set(self.specs)
            needed = [job for job in self.jobs.values() if job.group in spec.get("needs", [])]
            if spec.get("when") == "always" or all(job.passed for job in needed):
                self._play_group(group, spec, needed, variables)
        return all(job.passed for job in self.jobs.values())

    @property
    def log(self):
        return "\n".join(f"== {name}\n{job.log}" for name, job in self.jobs.items())

    def _load(self, path):
        return yaml.safe_load((self._remote.project / path).read_text(encoding="utf-8"))

    def _is_included(self, spec):
        def holds(condition):
            left, *right = (
                self._variables.get(word[1:]) if word[0] == "$" else word.strip('"')
                for word in condition.split(" == ")
            )
            return left == right[0] if right else bool(left)

        return "rules" not in spec or any(holds(rule["if"]) for rule in spec["rules"])

    def _play_group(self, group, spec, needed, variables):
        total = spec.get("parallel")
        nodes = {group: {"CI_NODE_TOTAL": 1}}
        if total:
            nodes = {
                f"{group} {index}/{total}": {"CI_NODE_INDEX": index, "CI_NODE_TOTAL": total}
                for index in range(1, total + 1)
            }
        due = [name for name in nodes if name not in self.jobs or not self.jobs[name].passed]

        def play(name):
            ours = {"CI_JOB_NAME": name, "CI_JOB_NAME_SLUG": re.sub(r"[^a-z0-9]", "-", name)}
            return self._play_job(group, spec, needed, variables | nodes[name] | ours)

        with ThreadPoolExecutor(2) as pool:
            self.jobs.update(zip(due, pool.map(play, due), strict=True))

    def _places_of(self, cache, variables):
        """Return where a cache is saved, and then where else it is looked for."""
        values = defaultdict(str, variables)
        keys = [cache["key"], *cache.get("fallback_keys", [])]
        return [self._caches / string.Template(key).substitute(values) for key in keys]

    def _play_job(self, group, spec, needed, variables):
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        job = Job(group, folder / "workspace", folder / "artifacts")
        variables = self._variables | spec.get("variables", {}) | variables
        variables["CI_JOB_ID"] = folder.stat().st_ino
        caches = [
            (each, self._places_of(each, variables)) for each in _listed(spec.get("cache", []))
        ]
        restored = [next(filter(Path.exists, places), places[0]) for _, places in caches]
        self._remote.check_out(variables["CI_COMMIT_SHA"], job.workspace)
        for source in filter(Path.exists, [*restored, *(each.artifacts for each in needed)]):
            shutil.copytree(source, job.workspace, dirs_exist_ok=True)
        script = "\n".join([*_listed(spec.get("before_script", [])), *_listed(spec["script"])])
        # The runners of GitLab.com start a job that names no image in one for Ruby.
        assert "image" in spec or "tags" in spec or "pip " not in script, f"{group} has no pip"
        process = run_script(script, job.workspace, self._folder, variables, may_push=True)
        job.passed, job.log = process.returncode == 0, process.stdout
        for cache, places in caches:
            _keep(cache, job, places[0])
        _keep(spec.get("artifacts", {}), job, job.artifacts)
        return job
