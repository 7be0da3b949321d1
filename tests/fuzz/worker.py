"""A process that judges programs, and is replaced if one of them crashes it, hangs it or spoils its GPU context."""

import gc
import multiprocessing
import os

import tilecore

from .trial import Verdict, judge


def _serve(connection):
    os.environ.setdefault("TILECORE_VERIFY", "1")
    tilecore.disable_cache()
    gc.set_threshold(5_000, 20, 20)
    while True:
        try:
            question = connection.recv()
        except EOFError:
            return
        connection.send(judge(*question))


class Worker:
    def __init__(self, timeout):
        self.timeout, self.process = timeout, None

    def judge(self, source, setup):
        if self.process is None:
            context = multiprocessing.get_context("spawn")
            self.connection, theirs = context.Pipe()
            self.process = context.Process(target=_serve, args=(theirs,), daemon=True)
            self.process.start()
            theirs.close()
        try:
            self.connection.send((source, setup))
            if not self.connection.poll(self.timeout):
                self.stop()
                return Verdict("hang", f"no answer in {self.timeout} s")
            verdict = self.connection.recv()
        except (EOFError, OSError):
            self.process.join(self.timeout)
            return Verdict("crash", f"the process ended with status {self.stop()}")
        if verdict.kind in ("refused", "internal error") and setup.is_on_gpu:
            self.stop()
        return verdict

    def stop(self):
        """End the process, and return its status."""
        process, self.process = self.process, None
        if process is None:
            return None
        process.kill()
        process.join()
        return process.exitcode
