"""Conversions that are stopped midway."""

import contextlib
import os
import signal
import subprocess
import time

from support import cli
from support.file_systems import preloaded

JOURNAL = ".orbax-checkpoint-tmp-journal"


def attempts_of(output):
    return output.with_name(output.name + ".orbax-checkpoint-tmp")


def journal_of(output):
    (journal,) = attempts_of(output).glob(f"*/{JOURNAL}")
    return journal


def pages(output):
    return len(list(attempts_of(output).glob(f"*/{JOURNAL}/*")))


@contextlib.contextmanager
def converting(*words, program=(cli.PROGRAM,), **options):
    # A shell's background job, as a test run may be, inherits an ignored SIGINT.
    command = ["env", "--default-signal=INT", *program, "convert", *map(str, words)]
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    with subprocess.Popen(command, **pipes, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def creeping(*words, **options):
    """Starts a conversion that stops itself after each few MiB, for `creep` to drive."""
    return converting(*words, program=(*preloaded(FS_CREEPS=1), cli.PROGRAM), **options)


def creep(process, until):
    """Continues `process` from one stop to the next, and leaves it stopped once `until()` holds."""
    while True:
        state = os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        assert state.si_code == os.CLD_STOPPED, process.communicate()
        time.sleep(0.03)  # The journal's pages are due by the clock.
        if until():
            return
        process.send_signal(signal.SIGCONT)


def let_end(process):
    """Continues `process` to its end, and returns what it has printed to stderr."""
    while True:
        process.send_signal(signal.SIGCONT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            return process.communicate(timeout=0.01)[1]


def stopped(source, output, *flags, by=signal.SIGKILL, until=None, **options):
    """Stops a conversion once its journal has a whole page more. Returns what it printed."""
    enough = max(pages(output), 1) + 2 if until is None else None
    with creeping(source, output, "--threads", 1, *flags, **options) as process:
        creep(process, until or (lambda: pages(output) >= enough))
        process.send_signal(by)
        return let_end(process)


def resumed_share(report):
    """How much of the output a conversion found written."""
    (note,) = [note for note in report["notes"] if note.startswith("resumed with")]
    amount, unit = note.split()[2:4]
    return float(amount) * 1024 ** "BKMG".index(unit[0]) / report["bytes"]
