"""Time `gpushard kernels diff` on two caches of 5,000 kernels, beside only reading them.

python benchmarks/kernel_diff.py CACHE

CACHE is a real Triton cache, as a folder. Its variants are copied under new names, and one
kernel in a hundred gets another instruction in the second cache.

The plain pass only reads the same input, with ``diff -r`` for folders and ``tar tzf`` for archives.
The published figures come from four small elementwise variants, and larger kernels take longer.
"""

import sys
import tempfile
from pathlib import Path

from common import check_targets, measure, print_table, run_gpushard

KERNELS = 5000
CHANGED_EVERY = 100


def write_cache(seed: Path, folder: Path, *, edited: bool) -> None:
    variants = [
        (ptx.stem, {file.name: file.read_bytes() for file in ptx.parent.iterdir()})
        for ptx in sorted(seed.rglob("*.ptx"))
    ]
    if not variants:
        sys.exit(f"{seed} holds no PTX")
    for index in range(KERNELS):
        name, files = variants[index % len(variants)]
        new_name = f"{name}_{index}"
        variant = folder / f"{index:052d}"
        variant.mkdir(parents=True)
        for file, original in files.items():
            content = original.replace(name.encode(), new_name.encode())
            if edited and index % CHANGED_EVERY == 0 and file.endswith(".ptx"):
                content = content.replace(b"\tret;", b"\tbar.sync 0;\n\tret;")
            (variant / file.replace(name, new_name)).write_bytes(content)


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    rows, targets = [], {}
    with tempfile.TemporaryDirectory(prefix="gpushard-benchmark-") as name:
        folder = Path(name)
        for side in "ab":
            write_cache(Path(sys.argv[1]), folder / side, edited=side == "b")
            run_gpushard(folder, "kernels", "pack", side, f"--output={side}.packed")
            measure(["tar", "czf", f"{side}.tgz", side], folder)
        for form, suffix, peer in (
            ("folders", "", "diff -r a b"),
            ("`kernels pack` archives", ".packed", "tar tzf a.packed; tar tzf b.packed"),
            ("whole caches as tar.gz", ".tgz", "tar tzf a.tgz; tar tzf b.tgz"),
        ):
            command = ["-m", "pytest_gpushard", "kernels", "diff", f"a{suffix}", f"b{suffix}"]
            ours = measure([sys.executable, *command], folder, accept=[1])
            plain = measure(["sh", "-c", f"({peer}) >/dev/null"], folder, accept=[0, 1])
            changed = KERNELS // CHANGED_EVERY
            verdict = f"{changed} variants changed, {KERNELS - changed:,} the same"
            figures = (ours.wall_seconds, ours.cpu_seconds, ours.peak_mib, plain.wall_seconds)
            ratio = ours.wall_seconds / plain.wall_seconds
            rows.append([form, *(f"{each:.1f}" for each in (*figures, ratio))])
            targets[f"{form}: {verdict}"] = verdict in ours.output
            targets[f"{form}: under 10 s and 200 MiB"] = (
                ours.wall_seconds < 10 and ours.peak_mib < 200
            )
    print_table(["input", "seconds", "CPU seconds", "MiB", "plain pass, seconds", "ratio"], rows)
    check_targets(targets)


if __name__ == "__main__":
    main()
