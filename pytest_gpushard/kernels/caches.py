"""The variables that point each compiler at a cache, or turn its cache off."""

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
    """Make a folder for each compiler under ``folder``. Returns the variables that name them."""
    # JAX has no disk cache until its variable is set, and it is not ours to turn one on.
    names = _FOLDERS | ({_JAX_FOLDER: "jax"} if environ.get(_JAX_FOLDER) else {})
    for name in names.values():
        (folder / name).mkdir(parents=True)
    return {variable: str(folder / name) for variable, name in names.items()}
