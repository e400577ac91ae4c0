"""A stand-in for compute-sanitizer, which writes what ``sanitized_cuda.c`` tells it.

Like the real one it is a process of its own, writes a little later, follows child processes, and
falls silent at its print limit. Its records have the form of those of CUDA 13.0 on an H200.
"""

import os
import subprocess
import sys
import threading
import time

ACCESS = """\
Invalid __global__ {0} of size 4 bytes
    at {1}+0x120{2}
    by thread (96,0,0) in block (7,0,0)
    Access to 0x7f4b2c000fa0 is out of bounds
    and is 1 bytes after the nearest allocation at 0x7f4b2c000000 of size 4,000 bytes
"""
FAILED_CALL = (
    'Program hit CUDA_ERROR_INVALID_DEVICE (error 101) due to "invalid device ordinal" '
    "on CUDA API call to {}.\n"
)


def record(line):
    """The text for ``read KERNEL [FILE:LINE]``, ``write ...``, ``api CALL`` or ``say TEXT``."""
    kind, _, rest = line.strip().partition(" ")
    if kind in ("read", "write"):
        kernel, _, place = rest.partition(" ")
        return ACCESS.format(kind, kernel, place and f" in {place}")
    return FAILED_CALL.format(rest) if kind == "api" else f"{rest}\n"


def main():
    count = next(at for at, word in enumerate(sys.argv[1:]) if not word.startswith("--"))
    options = dict(word[2:].split("=", 1) for word in sys.argv[1 : count + 1])
    limit, errors = int(options.get("print-limit", 100)), 0
    is_blind = "FAKE_SANITIZER_IS_BLIND" in os.environ or not int(options.get("padding", 0))
    pipe = options["log-file"] + ".pipe"
    os.mkfifo(pipe)
    ours = os.open(pipe, os.O_RDWR)

    def run():
        environ = {**os.environ, "FAKE_SANITIZER_PIPE": pipe}
        lives, life = os.pipe()
        statuses.append(subprocess.call(sys.argv[count + 1 :], env=environ, pass_fds=[life]))
        os.close(life)
        os.read(lives, 1)  # It waits for the processes that are left, too.
        os.write(ours, b"end\n")

    def say(text):
        log.writelines(f"========= {line}\n" for line in text.split("\n"))
        log.flush()

    statuses, previous = [], ""
    with open(options["log-file"], "w") as log, open(ours, closefd=False) as told:
        say("COMPUTE-SANITIZER")
        threading.Thread(target=run).start()
        for line in iter(told.readline, "end\n"):
            if not line.startswith("api") and is_blind:
                continue
            if line != previous:
                time.sleep(0.002)
            previous = line
            errors += 1
            if not limit or errors <= limit:
                say(record(line))
        say(f"ERROR SUMMARY: {errors} errors")
    return statuses[0] % 256


if __name__ == "__main__":
    sys.exit(main())
