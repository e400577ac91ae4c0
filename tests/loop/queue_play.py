"""Play a scenario whose shards share a queue. They run side by side, apart from a late last one."""

import signal
import subprocess
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from tests.fakes.valkey import ValkeyServer
from tests.loop.play import PATIENCE, Play, judge_processes, judge_tests
from tests.loop.scenario import Fault

STOPS_THE_CONTROLLER = {
    "killed": "kill controller",
    "paused": "pause controller",
    "restarted server": "pause controller",  # That is the signal to restart it.
}


def play_for(scenario, folder):
    return (QueuePlay if scenario.has_queue else Play)(scenario, folder)


class QueuePlay(Play):
    def _faults_of_mishap(self):
        if not (kind := STOPS_THE_CONTROLLER.get(self.scenario.mishap)):
            return []
        return [Fault("call", self.scenario.unlucky_test, [kind, ""])]

    def _shards(self):
        scenario, self.lost = self.scenario, []
        *early, late = range(1, scenario.shards + 1)
        with ValkeyServer(self.state) as self._server:
            jobs = self._side_by_side(early, late)
            if scenario.mishap == "rerun":
                self.replaced.append(jobs[scenario.unlucky_shard])
                self._set_world("newer")
                self._side_by_side([], scenario.unlucky_shard, GITHUB_RUN_ATTEMPT="2")
        if scenario.mishap == "lost":
            self.lost.append(jobs[scenario.unlucky_shard])
            for receipt in self.runs.glob(f"*-{scenario.unlucky_shard}-of-*"):
                receipt.unlink()

    def _side_by_side(self, early, late, **variables):
        """The late shard starts when the others have ended or paused. Then the paused go on."""
        started = {shard: self._start_shard(shard, variables) for shard in early}
        self._wait(started.values())
        started[late] = self._start_shard(late, variables)
        self._wait(started.values())
        for job, process in started.values():
            process.send_signal(signal.SIGCONT)
            self.statuses[job] = self._finish(job, process)
        return {shard: job for shard, (job, _) in started.items()}

    def _start_shard(self, shard, variables):
        options = [*self._arguments(shard), f"--gpushard-queue={self._server.url}"]
        return self._start(options, **variables)

    def _wait(self, started):
        deadline = time.monotonic() + PATIENCE
        for _, process in started:
            while process.poll() is None and not _is_paused(process.pid):
                if time.monotonic() > deadline:
                    raise subprocess.TimeoutExpired(process.args, PATIENCE)
                time.sleep(0.05)
            if process.poll() is None and self.scenario.mishap == "restarted server":
                self._server.restart()
                process.send_signal(signal.SIGCONT)
                process.wait(PATIENCE)

    def _against_red(self):
        scenario = self.scenario
        # A shard that is killed, or loses its queue, needs a later one to finish its work.
        *early, last = self.statuses.values()
        is_covered = last == 0 and set(early) <= {0, 2, -signal.SIGKILL}
        if scenario.world:  # A test may fail in either world, and the other shards are outdated.
            return
        if not scenario.faults and is_covered and not self.lost and not self._may_lack_coverage():
            yield "every test has passed somewhere, and the merge is red"
        if not scenario.faults and scenario.mishap in ("", "rerun") and any(self.statuses.values()):
            yield "a shard without faults is red"

    def _against_green(self):
        scenario, by_job = self.scenario, defaultdict(list)
        for each in self.log():
            if each["job"] not in self.lost:
                by_job[each["job"]].append(each)
        ran = {job: {each["test"] for each in events} for job, events in by_job.items()}
        for label in scenario.labels:
            if not (jobs := [job for job in ran if label in ran[job]]):
                yield f"green though {label} never ran"
            elif len(jobs) > 1 and not scenario.mishap and not any(self.statuses.values()):
                yield f"green though {label} ran in jobs {jobs}"
        last_job = str(self._jobs)
        for job, events in by_job.items():
            status = self.statuses[job]
            if status == -signal.SIGKILL:
                continue  # Its controller may not have heard of its last results.
            if job in self.replaced:
                # pytest.exit leaves no verdict, so another job must have run that test.
                again = {each["test"] for each in events if each["event"] == "stop"}
                again.update(ran.get(last_job, ()))
                events = [each for each in events if each["test"] and each["test"] not in again]
            elif status and (status, scenario.mishap) != (2, "restarted server"):
                yield f"green though job {job} exited with {status}"
            own = {each["test"] for each in events}
            functions = [
                replace(f, values=[v for v in f.values if f"{f.name}:{v}" in own])
                for f in scenario.functions
            ]
            yield from judge_processes(scenario, events)
            for complaint in judge_tests(replace(scenario, functions=functions), events, []):
                # A shard may claim a test anew after its own lease has expired.
                if not (scenario.mishap == "paused" and " ran " in complaint):
                    yield complaint


def _is_paused(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "T"
