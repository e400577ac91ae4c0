"""Run a scenario with real pytest processes, and judge the merge from the suite's own log."""

import gzip
import json
import lzma
import os
import random
import shutil
import subprocess
import sys
import time
import zipfile
from collections import Counter, defaultdict
from dataclasses import asdict
from pathlib import Path

import pytest
from click.testing import CliRunner

from pytest_gpushard.cli import main
from tests.fakes import FAKE_TORCH, TUNED_KERNEL
from tests.fakes.gpus import FakeMachine, build_nvml
from tests.fakes.toolkit import build_toolkit, install_toolkit
from tests.git import git
from tests.loop.gpu_use import judge_memory, judge_tuning
from tests.loop.night import NIGHT_TRIES, judge_night
from tests.loop.scenario import (
    DEADLY,
    PROCESS_POINTS,
    RESUMES,
    TRIES,
    UNSTABLE_ORDERS,
    Fault,
    measured_source,
    source_of,
)
from tests.suite import is_running

TIMEOUT = 3
PATIENCE = 90
"""A run that takes longer counts as hung. A drawn hang, or a stray child, lasts 100 s."""
FAILURES = ("fail", "dead", "victim", "stop", "kill controller", *DEADLY)
TOKEN = "hf_q7Zr41xWm9Kd82Lp"
"""The value of a secret variable. Each drawn failure quotes it, and so do some tests' ids."""


class Play:
    def __init__(self, scenario, folder):
        self.scenario = scenario
        self.project, self.state = folder / "project", folder / "state"
        self.runs = self.project / ".gpushard" / "runs"
        self.transcript = [repr(scenario)]
        self.statuses = {}
        """The exit status of each job that the merge should go by."""
        self.replaced = []
        self.resumed = []
        """The jobs that a later job resumed, oldest first."""
        self.bisected = []
        """The polluters that ``gpushard bisect`` named."""
        self._chance = random.Random(scenario.seed)
        self._jobs = 0
        self._site = self.state / "site-packages"
        paths = filter(None, [os.environ.get("PYTHONPATH"), str(self._site)])
        self._variables = {"LOOP_STATE": str(self.state), "PYTHONPATH": os.pathsep.join(paths)}
        self._variables["LOOP_TOKEN"] = TOKEN

    def run(self):
        """Return the complaints, which are none if the product did right."""
        self._write_project()
        with pytest.MonkeyPatch.context() as patch:
            if self.scenario.uses_memory:
                FakeMachine(self.state / "gpu", patch, lambda: build_nvml(self.state)).nvidia(1)
            if self.scenario.night == "sanitize":
                install_toolkit(build_toolkit(self.state), patch)
            return self._play()

    def _play(self):
        scenario = self.scenario
        if scenario.has_timings or scenario.mishap == "stale":
            self._earlier_round()
        if scenario.new:
            self._write_tests(scenario.functions)
        if scenario.moved:
            git("init", "-q", cwd=self.project)  # Moves are followed only in a repository.
            (self.project / "moved").mkdir()
            (self.project / scenario.moved).rename(self.project / "moved" / scenario.moved)
        self._set_faults(scenario.faults + self._faults_of_mishap(), scenario.needs)
        self._shards()
        self._merge()
        if scenario.selects:
            return [*self._leftovers(), *self._against_selection(), *self._leaked_secrets()]
        if scenario.night:
            verdict = judge_night(scenario, self.log(), self.verdict)
            return [*self._leftovers(), *verdict, *self._leaked_secrets()]
        return [
            *self._leftovers(),
            *(self._against_green() if self.is_green else self._against_red()),
            *self._against_coverage(),
            *judge_memory(scenario, self.log(), self.runs.glob("*.jsonl")),
            *judge_tuning(scenario, self.log(), self.verdict),
            *(self._against_plain_pytest() if self.is_green else ()),
            *self._against_bisect(),
            *self._leaked_secrets(),
        ]

    def log(self, with_replays=False):
        """Return the events that the suite has logged."""
        log = self.state / "log"
        events = map(json.loads, log.read_text().splitlines() if log.exists() else [])
        return [each for each in events if with_replays or each["job"] != "replay"]

    def _write_project(self):
        self.project.mkdir()
        self.state.mkdir()
        functions = self.scenario.functions
        self._write_tests([each for each in functions if each.name != self.scenario.new])
        shutil.copy(Path(__file__).with_name("witness.py"), self.project / "conftest.py")
        shutil.copy(FAKE_TORCH, self.project / "torch.py")
        shutil.copy(TUNED_KERNEL, self.project)
        (self.project / "pytest.ini").write_text("[pytest]\n")
        listed = [
            {"test": each.key, "action": "quarantine"} for each in functions if each.quarantined
        ]
        (self.project / "disabled.json").write_text(json.dumps({"version": 1, "tests": listed}))
        if self.scenario.coverage:
            (self.project / "measured").mkdir()
            (self.project / "measured/lines.py").write_text(measured_source(self.scenario))
        self._site.mkdir()
        self._set_world("old")

    def _set_world(self, value):
        kind = self.scenario.world
        self._variables["LOOP_WORLD"] = value if kind == "variable" else ""
        if kind == "data":
            (self.project / "world.txt").write_text(value)
        elif kind == "code":
            (self.project / "world_of_code.py").write_text(f"VALUE = {value!r}")
        elif kind == "package":
            shutil.rmtree(self._site)
            (self._site / f"world_of_package-{len(value)}.dist-info").mkdir(parents=True)
            (self._site / "world_of_package.py").write_text(f"VALUE = {value!r}")

    def _write_tests(self, functions):
        for file in {each.file for each in functions}:
            (self.project / file).write_text(source_of(file, functions))

    def _set_faults(self, faults, needs=(), *, in_main_process=False):
        workers = 0 if in_main_process else self.scenario.workers
        facts = {"faults": list(map(asdict, faults)), "workers": workers, "needs": dict(needs)}
        facts |= {"world": self.scenario.world, "coverage": self.scenario.coverage}
        facts["gib"] = {each.name: each.gib for each in self.scenario.functions}
        facts["autotune"] = self.scenario.autotune
        (self.state / "faults.json").write_text(json.dumps(facts))

    def _faults_of_mishap(self):
        if not self.scenario.mishap.startswith("kill controller"):
            return []
        return [Fault("call", self.scenario.unlucky_test, ["kill controller", ""])]

    def _earlier_round(self):
        """A round without faults, whose receipts stay where they are."""
        self._set_faults([], self.scenario.needs if self.scenario.selects else ())
        is_stale = self.scenario.mishap == "stale"
        for shard in range(1, self.scenario.shards + 1) if is_stale else ():
            self._pytest(f"--shard={shard}/{self.scenario.shards}", "-n0", run="1")
        if not is_stale:
            self._pytest("--gpushard", "-n0", *self._selecting(), run="1")
            store = [each for each in self.scenario.options if each.startswith("--gpushard-store")]
            self._gpushard(
                "merge", *store, "--push" if store else "--update-timings", "--run=newest"
            )
            shutil.rmtree(self.runs)
        (self.state / "log").unlink()

    def _selecting(self):
        return ["--gpushard-select=affected"] * self.scenario.selects

    def _shards(self):
        scenario = self.scenario
        if scenario.selects:
            self._set_world("newer")
        shards = range(1, scenario.shards + 1)
        again = []
        if scenario.mishap in ("rerun", *RESUMES):
            is_all = scenario.mishap in RESUMES and scenario.resumes_all
            again = shards if is_all else [scenario.unlucky_shard]
        for shard in shards:
            if shard in again:
                self._superseded(shard, "1")
            else:
                self._only_attempt(shard)
        self._set_world("newer")
        for shard in again:
            if (scenario.mishap, shard) == ("resume twice", scenario.unlucky_shard):
                self._superseded(shard, "2")
            self._counted(*self._arguments(shard), GITHUB_RUN_ATTEMPT="3")

    def _arguments(self, shard):
        scenario = self.scenario
        arguments = [f"--shard={shard}/{scenario.shards}", f"-n{scenario.workers}"]
        arguments += [*scenario.options, *self._selecting()]
        if scenario.workers and not scenario.selects:  # The record has no timeout.
            arguments.append(f"--gpushard-timeout={TIMEOUT}")
        if scenario.coverage:
            arguments += ["-ppytest_cov", "--cov=measured", "--cov-fail-under=100"]
        if scenario.autotune:
            arguments.append(f"--gpushard-autotune={scenario.autotune}")
        if scenario.night:
            arguments += [f"--gpushard-mode={scenario.night}", f"--gpushard-repeats={NIGHT_TRIES}"]
        if scenario.mishap in RESUMES:
            arguments.append("--gpushard-resume")
        return arguments

    def _superseded(self, shard, attempt):
        job, _ = self._pytest(*self._arguments(shard), GITHUB_RUN_ATTEMPT=attempt)
        (self.resumed if self.scenario.mishap in RESUMES else self.replaced).append(job)

    def _only_attempt(self, shard):
        scenario, arguments = self.scenario, self._arguments(shard)
        mishap = scenario.mishap if shard == scenario.unlucky_shard else ""
        before = set(self.runs.glob("*"))
        if scenario.mishap == "second command":
            for device in ("cuda", "cpu"):
                self._counted(*arguments, f"--device={device}")
        elif mishap == "stale":
            self._counted(*arguments, LOOP_BROKEN="1")
        else:
            self._counted(*arguments)
        for receipt in set(self.runs.glob("*")) - before:
            if mishap == "lost":
                receipt.unlink()
            elif mishap == "cut":
                text = receipt.read_bytes()
                # What follows the closing record comes only as Python exits.
                end = text.index(b"\n", text.rindex(b'"closing"')) if b'"closing"' in text else -1
                os.truncate(receipt, self._chance.randrange(len(text[:end]) - 1))

    def _counted(self, *arguments, **variables):
        job, status = self._pytest(*arguments, **variables)
        self.statuses[job] = status

    def _pytest(self, *arguments, **variables):
        job, process = self._start(arguments, **variables)
        return job, self._finish(job, process)

    def _start(self, arguments, run="2", **variables):
        self._jobs += 1
        job = str(self._jobs)
        environ = os.environ | self._variables | {"GITHUB_LOOP": job}
        if self.scenario.varies_hash_seeds:
            environ.pop("PYTHONHASHSEED", None)
        if self.scenario.in_ci:
            environ |= {"GITHUB_RUN_ID": run, "GITHUB_RUN_ATTEMPT": "1"} | variables
        else:
            environ |= {name: variables[name] for name in variables if name.startswith("LOOP_")}
        command = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", "-q", "--tb=short"]
        command += ["-pxdist", "-prerunfailures", "-pgpushard", "-pno:unraisableexception"]
        command += ["--assert=plain", "--gpushard-disabled=disabled.json", *arguments]
        with (self.state / f"output-{job}").open("w") as output:
            return job, subprocess.Popen(
                command, cwd=self.project, env=environ, stdout=output, stderr=output
            )

    def _finish(self, job, process):
        try:
            status = process.wait(PATIENCE)
        finally:
            process.kill()
        output = (self.state / f"output-{job}").read_text()
        self.transcript.append(f"== job {job}: {process.args[10:]} exits {status}\n{output}")
        return status

    def _merge(self):
        """Merge twice: for the JSON that is judged, and for the reports that people read."""
        command = ["merge", *(["--run=2"] if self.scenario.in_ci else [])]
        self.verdict = json.loads(self._gpushard(*command, "--json").stdout)
        result = self._gpushard(*command, "--junit=merged.xml", "--html=merged.html")
        (self.project / "merged.txt").write_text(json.dumps(self.verdict) + result.output)
        assert result.exit_code == self.verdict["exit_code"], "\n".join(self.transcript)
        self.is_green = result.exit_code == 0
        for group in self.verdict["groups"]:  # Whatever died, no part is unknown or negative.
            assert min(group["time_spent"]["parts"].values()) >= 0
        parts = [self.verdict, *self.verdict["groups"]]
        self.problems = {problem["kind"] for part in parts for problem in part["problems"]}

    def _gpushard(self, *arguments):
        previous = os.getcwd()
        os.chdir(self.project)
        try:
            result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        finally:
            os.chdir(previous)
        self.transcript.append(f"== {arguments} exits {result.exit_code}\n{result.output}")
        return result

    def _leftovers(self):
        pids = {e["target"] if e["point"] == "child" else e["pid"] for e in self.log(True)}
        deadline = time.monotonic() + 5
        while (alive := list(filter(is_running, pids))) and time.monotonic() < deadline:
            time.sleep(0.05)
        if alive:
            yield f"processes outlived the run: {alive}"
        for text in self.transcript:
            lines = [line for line in text.splitlines() if line.startswith("INTERNALERROR>   File")]
            if lines and "pytest_gpushard" in lines[-1]:
                yield "the plugin itself raised an error"

    def _leaked_secrets(self):
        """Search all that gpushard has written. pytest's own cache and output are not masked."""
        for file in (*self.project.rglob("*"), *self.project.parent.glob("store/**/*")):
            is_ours = ".pytest_cache" not in file.parts
            if is_ours and file.is_file() and TOKEN.encode() in _unpacked(file):
                yield f"{file.name} holds the secret"

    def _lines_run(self, jobs):
        """Return the labels of the tests whose line of the measured module these jobs have run."""
        return {e["target"] for e in self.log() if e["point"] == "call" and e["job"] in jobs}

    def _has_lost_a_process(self):
        """A process that dies takes its coverage data with it."""
        return any(e["event"] in (*DEADLY, "dead", "stop", "kill controller") for e in self.log())

    def _may_lack_coverage(self):
        scenario = self.scenario
        return bool(scenario.coverage) and (
            scenario.coverage == "short"
            or self._has_lost_a_process()
            or self._lines_run(self.statuses) != set(scenario.labels)
        )

    def _against_coverage(self):
        """The total may never claim a line that did not run, nor lose one without a reason."""
        scenario = self.scenario
        if not scenario.coverage:
            return
        # A re-run with a queue reuses results, as a resumed run does.
        jobs = [*self.statuses, *self.resumed, *(self.replaced if scenario.has_queue else ())]
        functions = len(scenario.labels) + (scenario.coverage == "short")
        called = len(self._lines_run(jobs))
        really = 100 * (functions + called) / (2 * functions) if called else 0
        totals = [
            each["coverage"]["percent"] for each in self.verdict["groups"] if each["coverage"]
        ]
        if self.is_green and (really < 100 or not totals):
            yield f"green though {really:.1f}% were covered, and the merge found {totals}"
        is_exact = not scenario.mishap and not self._has_lost_a_process()
        for total in totals:
            if total > really + 0.5 or (is_exact and total < really - 0.5):
                yield f"the merge found {total}% covered, and the log {really:.1f}%"

    def _victims(self, is_excused):
        """Return the events of the tests that the polluter has failed."""
        functions = filter(is_excused, self.scenario.functions)
        excused = {label for each in functions for label in each.labels}
        failures = [e for e in self.log() if e["event"] == "fail" and e["test"] not in excused]
        return [each for each in failures if each["polluter"]]

    def _against_plain_pytest(self):
        """After a green merge, a fresh run without the plugin passes in the world as it is now.

        The planted flakes are left out. So is a polluter that the shards had kept from its victims.
        """
        has_victims = self._victims(lambda each: each.mark == "xfail" or each.quarantined)
        faults = self.scenario.faults if has_victims else []
        self._set_faults(faults, self.scenario.needs, in_main_process=True)
        plain = subprocess.run(
            [sys.executable, "-m", "pytest", "--disable-plugin-autoload", "-q", "--assert=plain"],
            cwd=self.project,
            env=os.environ | self._variables | {"GITHUB_LOOP": "replay"},
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
        self.transcript.append(f"== plain pytest exits {plain.returncode}\n{plain.stdout}")
        if plain.returncode:
            yield "green though a fresh plain run fails"

    def _against_selection(self):
        """Each test that reads the world has run, and a green merge means that all tests pass."""
        scenario, ran = self.scenario, self._lines_run(self.statuses)
        is_stable = {x.parameters for x in scenario.functions}.isdisjoint({"set", *UNSTABLE_ORDERS})
        if is_stable and not any(self.statuses.values()) and not self.is_green:
            yield "every shard is green, and the merge is red"
        if self.is_green:
            if left_out := scenario.needs.keys() - ran:
                yield f"green though {left_out} read the new {scenario.world}, and did not run"
            yield from self._against_plain_pytest()

    def _against_bisect(self):
        """From the run's receipts, the search must name the polluter that was planted."""
        if victims := self._victims(lambda each: each.mark == "xfail"):
            self._set_faults(self.scenario.faults, in_main_process=True)  # A trial has no workers.
            victim = self._chance.choice(victims)
            # Users take the id from the merge's report, where it is masked.
            test, polluter = (victim[x].replace(TOKEN, "***LOOP_TOKEN") for x in ("id", "polluter"))
            command = [sys.executable, "-m", "pytest_gpushard", "bisect", test, "--json"]
            search = subprocess.run(
                command,
                cwd=self.project,
                env=os.environ | self._variables,
                capture_output=True,
                text=True,
                timeout=PATIENCE,
            )
            self.transcript.append(f"== {command[3:]}\n{search.stderr}{search.stdout}")
            if not search.returncode:
                self.bisected = json.loads(search.stdout)["polluters"]
            if self.bisected != [polluter]:
                yield f"bisect did not find that {polluter} fails {test}"

    def _against_red(self):
        scenario = self.scenario
        has_reason = (
            (scenario.mishap and scenario.mishap not in RESUMES)
            or self.problems & {"failed-then-skipped", "lost-values"}
            or (self.problems & {"low-coverage", "unknown-coverage"} and self._may_lack_coverage())
            or any(self.statuses.values())
            or (scenario.world and not scenario.resumes_all and scenario.shards > 1)
            or (not scenario.workers and any(e["event"] == "exit" for e in self.log()))
        )
        if scenario.must_be_green:
            yield "a run without faults is red"
        elif not has_reason:
            yield "every shard is green, and the merge is red"

    def _against_green(self):
        scenario, log = self.scenario, self.log()
        if scenario.mishap in ("lost", "cut", "stale"):
            yield f"green though a receipt is {scenario.mishap}"
        for job, status in self.statuses.items():
            if status:
                yield f"green though job {job} exited with {status}"
        if scenario.mishap == "second command":
            rounds = [list(self.statuses)[first::2] for first in (0, 1)]
        else:
            rounds = [list(self.statuses)]
        if self.resumed:
            yield from self._judge_resumed(log)
            return
        for jobs in rounds:
            events = [each for each in log if each["job"] in jobs]
            yield from judge_processes(scenario, events)
            yield from judge_tests(scenario, events, [e for e in log if e["job"] in self.replaced])

    def _judge_resumed(self, log):
        """Each test counts with the last job that ran it, and each fixture with its last use."""
        scenario = self.scenario
        last_job = {each["test"]: each["job"] for each in log if each["test"]}
        counted = [each for each in log if each["job"] == last_job.get(each["test"])]
        replaced = [each for each in log if each["job"] != last_job.get(each["test"])]
        # What ends the main process leaves no verdict, so that test counts as never run.
        unrecorded = ("stop", "kill controller", *(() if scenario.workers else DEADLY))
        failures = [e | {"event": "ok"} if e["event"] in unrecorded else e for e in replaced]
        yield from judge_tests(scenario, counted, failures)
        ends = [e for e in log if e["job"] in self.statuses or e["point"] not in PROCESS_POINTS]
        yield from judge_processes(scenario, ends)
        if scenario.must_be_green and any(each["test"] for each in replaced):
            yield "a resumed job ran a test that had passed"


def _unpacked(file):
    if zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            return b"".join(map(archive.read, archive.namelist()))
    unpack = {".gz": gzip.decompress, ".xz": lzma.decompress}.get(file.suffix, bytes)
    return unpack(file.read_bytes())


def judge_processes(scenario, events):
    """A worker may die as it starts and be replaced. Nothing may go wrong as a process ends."""
    for each in events:
        is_late = each["point"] in PROCESS_POINTS[2:] and each["event"] != "ok"
        has_dead_context = any(e["pid"] == each["pid"] and e["event"] == "dead" for e in events)
        if is_late and not has_dead_context:
            yield f"green though a process met {each['event']} at {each['point']}"
    # Only a fixture's set-up and teardown in a later attempt make up for its failure.
    last = {(e["point"], e["target"]): e for e in events if e["point"].startswith("shared")}
    for each in last.values():
        is_covered = each["point"] == "shared-setup" and each["event"] == "fail"
        is_after_death = any(
            e["pid"] == each["pid"] and e["event"] == "dead" for e in events[: events.index(each)]
        )
        if each["event"] != "ok" and not is_covered and not is_after_death:
            yield f"green though the {each['target']} fixture met {each['event']}"


def _attempts(events):
    """Return, for each test, the events of each of its attempts."""
    attempts = defaultdict(list)
    opened = set()
    for each in (e for e in events if e["test"] and e["point"] not in ("child", *PROCESS_POINTS)):
        test, key = each["test"], (each["pid"], each["test"])
        if each["point"] == "before" or (each["point"] == "attempt" and key not in opened):
            attempts[test].append([])
        opened.discard(key)
        if each["point"] == "before":
            opened.add(key)
        attempts[test][-1].append(each)
    return attempts


def _judge_tries(function, label, tries):
    """A new test has all its tries, and none may fail."""
    if all(set(each) == {"ok"} for each in tries) and len(tries) != TRIES:
        yield f"green though the new {label} ran {len(tries)} times"
    failures = DEADLY if function.mark == "xfail" else FAILURES
    if not function.quarantined and any(each[kind] for each in tries for kind in failures):
        yield f"green though the new {label} failed a try"


def judge_tests(scenario, events, replaced):
    attempts, earlier = _attempts(events), _attempts(replaced)
    for function in scenario.functions:
        for label in function.labels:
            if not attempts[label]:
                yield f"green though {label} never ran"
                continue
            *before, last = (Counter(e["event"] for e in each) for each in attempts[label])
            if function.name == scenario.new:
                yield from _judge_tries(function, label, [*before, last])
            elif any(not set(each) - {"ok"} for each in before):
                yield f"green though {label} ran again after it had passed"
            if function.quarantined:
                continue
            # An xfail mark covers an exception, but no death.
            failures = DEADLY if function.mark == "xfail" else FAILURES
            tries = [*before, *(Counter(e["event"] for e in each) for each in earlier[label])]
            if any(last[kind] for kind in failures):
                yield f"green though {label} failed in the end"
            elif set(last) != {"ok"} and any(each[kind] for each in tries for kind in failures):
                yield f"green though {label} failed and never passed"
