"""Keep the run's receipt."""

import os
import sys
import uuid
from collections.abc import Generator
from contextlib import suppress

import pytest

from pytest_gpushard import clock
from pytest_gpushard.environment import ci_job, detect_origin
from pytest_gpushard.model import Attempt, Closing, Header, Manifest, StopReason
from pytest_gpushard.receipts import ReceiptWriter
from pytest_gpushard.receipts.codec import Listing, Record
from pytest_gpushard.workers.feature import Feature
from pytest_gpushard.workers.run import Run


class ReceiptKeeper(Feature):
    def __init__(self, run: Run) -> None:
        self._run = run
        self._writer: ReceiptWriter | None = None
        self._collection_failed = False
        run.collected.listen(self._record_manifest)
        run.attempted.listen(self._record_attempt)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        settings = self._run.settings
        try:
            is_new = not settings.state_dir.exists()
            self._writer = ReceiptWriter(settings.runs_dir, self._header())
            if is_new:
                (settings.state_dir / ".gitignore").write_text("*\n")
        except OSError as error:
            self._give_up(error)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None]:
        """As the outermost wrapper, this sees the exit status that other plugins settled on."""
        reason: StopReason = "error"
        status = int(pytest.ExitCode.INTERNAL_ERROR)
        try:
            yield
            reason, status = self._reason(session), int(session.exitstatus)
        finally:
            self._record(Closing(reason, status, round(clock.now(), 3)))
            if self._writer:
                self._writer.close()

    def _header(self) -> Header:
        run = self._run
        models = dict.fromkeys(device.model for device in run.devices if device.model)
        return Header(
            id=uuid.uuid4().hex[:16],
            started=round(run.started, 3),
            shard=run.shard,
            group=run.group,
            origin=detect_origin(run.config.rootpath, os.environ),
            job=ci_job(os.environ),
            workers=run.worker_count,
            device=", ".join(models),
            platform=f"{sys.platform} py{sys.version_info.major}.{sys.version_info.minor}",
        )

    def _record_manifest(self, manifest: Manifest) -> None:
        self._collection_failed = any(file.status == "error" for file in manifest.files)
        self._record(manifest.plan, *manifest.files)
        if manifest.listed:
            self._record(Listing(tuple(manifest.listed)))

    def _reason(self, session: pytest.Session) -> StopReason:
        status, maxfail = session.exitstatus, session.config.getoption("maxfail")
        if status in (pytest.ExitCode.INTERNAL_ERROR, pytest.ExitCode.USAGE_ERROR):
            return "error"
        if session.shouldfail or (maxfail and session.testsfailed >= maxfail):
            return "maxfail"
        if status == pytest.ExitCode.INTERRUPTED:
            return "collection-error" if self._collection_failed else "interrupted"
        return "finished"

    def _record_attempt(self, attempt: Attempt) -> None:
        if self._writer:
            try:
                self._writer.write_attempt(attempt)
            except OSError as error:
                self._give_up(error)

    def _record(self, *records: Record) -> None:
        if self._writer:
            try:
                self._writer.write_all(records)
            except OSError as error:
                self._give_up(error)

    def _give_up(self, error: OSError) -> None:
        if self._writer:
            with suppress(OSError):
                self._writer.close()
        self._writer = None
        self._run.warn(
            f"cannot write a receipt in {self._run.settings.runs_dir}: {error.strerror}. The tests "
            "run, but `gpushard merge` will miss this shard. Set --gpushard-dir=FOLDER."
        )
