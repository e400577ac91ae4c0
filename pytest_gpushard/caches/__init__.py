"""Give a run its compilers' caches, through the variables that each compiler reads."""

from collections.abc import Mapping
from pathlib import Path

_FOLDERS = {
    "TRITON_CACHE_DIR": "triton",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "HELION_CACHE_DIR": "helion",
    "WAVE_CACHE_DIR": "wave",
    "CUPY_CACHE_DIR": "cupy",
    "NUMBA_CACHE_DIR": "numba",
    "TORCH_EXTENSIONS_DIR": "torch-extensions",
    "CUDA_CACHE_PATH": "cuda",
}
_JAX_FOLDER = "JAX_COMPILATION_CACHE_DIR"

OUR_DEFAULTS = "_GPUSHARD_KEPT_CACHES"
"""The variable that lists those which we have set for the kept caches, with their values."""

CACHING_OFF = {
    "TRITON_ALWAYS_COMPILE": "1",
    "TORCHINDUCTOR_FORCE_DISABLE_CACHES": "1",
    "HELION_SKIP_CACHE": "1",
    "WAVE_CACHE_ON": "0",
    "CUPY_CACHE_IN_MEMORY": "1",
    "JAX_ENABLE_COMPILATION_CACHE": "false",
    "CUDA_CACHE_DISABLE": "1",
}


def empty_caches(folder: Path, environ: Mapping[str, str]) -> dict[str, str]:
    """Make a folder for each compiler under ``folder``, and return the variables that name them."""
    names = dict(_FOLDERS)
    # Setting JAX's variable turns its disk cache on, so only replace a value that the user set.
    if environ.get(_JAX_FOLDER):
        names[_JAX_FOLDER] = "jax"
    for name in names.values():
        (folder / name).mkdir(parents=True)
    return {variable: str(folder / name) for variable, name in names.items()}
