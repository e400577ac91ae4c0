"""Remember the libraries to preload from one run to the next."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pytest_gpushard.errors import GpushardError, NewerVersionError
from pytest_gpushard.settings import Settings
from pytest_gpushard.support.decode import DecodeError, decode_as
from pytest_gpushard.support.files import check_version, parse_json, read_text, write_text
from pytest_gpushard.timings import load_table

_VERSION = 1


class _Memory(NamedTuple):
    libraries: tuple[str, ...] = ()


class _Stored(NamedTuple):
    configs: Mapping[str, _Memory]


def recall(settings: Settings) -> tuple[str, ...]:
    """Return what this checkout's last run found, or else what the timings say."""
    with suppress(GpushardError, KeyError):
        return _read(_path(settings))[settings.config].libraries
    with suppress(GpushardError):  # The plan reads the timings too, and reports their faults.
        return load_table(settings, lambda message: None).table.preload
    return ()


def remember(settings: Settings, libraries: Iterable[str]) -> None:
    """Keep what this run found. A damaged file is replaced, and a newer one is left alone."""
    path, configs, memory = _path(settings), {}, _Memory(tuple(libraries))
    try:
        configs = dict(_read(path))
    except NewerVersionError:
        return
    except GpushardError:
        pass
    if memory.libraries != recall(settings):
        configs[settings.config] = memory
        stored = {name: each._asdict() for name, each in configs.items()}
        with suppress(GpushardError):  # The receipt is in the same folder, and has the warning.
            write_text(path, json.dumps({"version": _VERSION, "configs": stored}, indent=2) + "\n")


def _path(settings: Settings) -> Path:
    return settings.state_dir / "preload.json"


def _read(path: Path) -> Mapping[str, _Memory]:
    document = parse_json(read_text(path), path, "Delete it.")
    check_version(document.get("version") if isinstance(document, dict) else None, _VERSION, path)
    try:
        return decode_as(_Stored, document).configs
    except DecodeError as error:
        raise GpushardError(f"{path}: {error}. Delete it.") from None
