"""Conversions that are stopped midway."""

import contextlib
import signal
import subprocess
import time

from support import cli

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


def creep(process, until):
    """Lets `process` run only for moments, so that it is held when `until()` holds, and far from done."""
    while True:
        time.sleep(0.0003)
        process.send_signal(signal.SIGSTOP)
        time.sleep(0.03)
        assert process.poll() is None, process.communicate()
        if until():
            return
        process.send_signal(signal.SIGCONT)


def stopped(source, output, *flags, by=signal.SIGKILL, until=None, **options):
    """Stops a conversion once its journal has a whole page more. Returns what it printed."""
    enough = max(pages(output), 1) + 2 if until is None else None
    with converting(source, output, "--threads", 1, *flags, **options) as process:
        creep(process, until or (lambda: pages(output) >= enough))
        process.send_signal(by)
        process.send_signal(signal.SIGCONT)
        return process.communicate()[1]


def resumed_share(report):
    """How much of the output a conversion found written."""
    (note,) = [note for note in report["notes"] if note.startswith("resumed with")]
    amount, unit = note.split()[2:4]
    return float(amount) * 1024 ** "BKMG".index(unit[0]) / report["bytes"]
