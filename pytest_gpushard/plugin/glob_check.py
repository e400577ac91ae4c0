"""A glob that matches nothing would silently let its tests run beside the others."""

from pytest_gpushard.keys import Globs, split_key
from pytest_gpushard.model import Manifest
from pytest_gpushard.workers.run import Run


def warn_of_idle_globs(run: Run, manifest: Manifest) -> None:
    settings = run.settings
    for name in ("serial", "regression", "together"):
        for pattern in Globs(settings.values.get(name, ())).patterns:
            path = split_key(pattern)[0]
            if any(map(Globs([path]).covers, (file.path for file in manifest.files))):
                continue
            # The table also speaks of files that this run was not asked for.
            is_elsewhere = "/" not in path or _exists(run, path)
            if not (is_elsewhere and settings.origins[name].startswith("[")):
                run.warn(
                    f"the {name} glob {pattern!r} matches no file of this run. "
                    f"Globs start at the rootdir, {settings.root}."
                )


def _exists(run: Run, path: str) -> bool:
    try:
        return any(run.settings.root.glob(path))
    except (ValueError, NotImplementedError):
        return False
