"""Archive the part of a cache that a comparison reads."""

import gzip
import io
import tarfile
from pathlib import Path

from pytest_gpushard.errors import GpushardError, Warn
from pytest_gpushard.kernels.archives import entries
from pytest_gpushard.kernels.variants import read_variants
from pytest_gpushard.sources import replacing


def pack(cache: Path, output: Path, warn: Warn) -> int:
    """Write a gzipped tar that holds no time, owner or mode. Returns the number of variants."""
    if not cache.is_dir():
        raise GpushardError(f"{cache} is not a folder. Name the one that Triton compiled into.")
    variants = read_variants(cache, (), warn)
    needed = {
        f"{each.stem}.{suffix}" for each in variants for suffix in ("json", "ttir", each.suffix)
    }
    with (
        replacing(output) as file,
        gzip.GzipFile("", "wb", compresslevel=6, fileobj=file, mtime=0) as packed,
        tarfile.TarFile(mode="w", fileobj=packed, format=tarfile.GNU_FORMAT) as archive,
    ):
        for path, read in entries(cache):
            if path in needed:
                content = read()
                header = tarfile.TarInfo(path)
                header.size = len(content)
                archive.addfile(header, io.BytesIO(content))
    return len(variants)
