"""Starting real processes, watching them and ending them."""

import gc
import multiprocessing
import os
import signal
import subprocess
import time
from contextlib import suppress

import psutil
from blank_plots import save_blank

PATIENCE = 180
# A new interpreter spends seconds importing these, so most nucfl processes fork from one that has.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    [
        "nucfl.cli",
        "nucfl.client.site",
        "nucfl.deploy.node",
        "nucfl.deploy.link",
        "nucfl.report.pages",
        "pytest",
    ]
)


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"never saw {what}"
        time.sleep(0.05)


class Process(psutil.Process):
    def __init__(self, pid, poll, log):
        super().__init__(pid)
        self.poll, self.log = poll, log

    @property
    def output(self):
        return self.log.read_text()

    def says(self, words):
        wait_until(lambda: words in self.output or self.poll() is not None, repr(words))
        assert words in self.output, self.output

    def exits_with(self, status):
        wait_until(lambda: self.poll() is not None, "the process end")
        assert self.poll() == status and "Traceback" not in self.output, self.output

    def listening(self):
        return {c.laddr.port for c in self.net_connections() if c.status == psutil.CONN_LISTEN}

    def end(self):
        """SIGKILL, with any children."""
        with suppress(psutil.NoSuchProcess):
            for member in [self, *self.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
        wait_until(lambda: self.poll() is not None, "the process end")


def executed(command, folder, environment, log):
    with log.open("w") as file:
        child = subprocess.Popen(command, cwd=folder, env=environment, stdout=file, stderr=file)
    return Process(child.pid, child.poll, log)


def forked(arguments, folder, environment, log):
    log.touch()
    child = FORKS.Process(target=_nucfl, args=(arguments, folder, environment, log))
    child.start()
    return Process(child.pid, lambda: child.exitcode, log)


def _nucfl(arguments, folder, environment, log):
    gc.freeze()  # a collection would copy every page that this process shares with its parent
    import torch
    from matplotlib.figure import Figure

    from nucfl.cli import main

    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
    torch.set_num_threads(1)
    Figure.savefig = save_blank
    main(arguments)
