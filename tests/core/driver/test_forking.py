"""A child that is forked while another thread compiles or loads a kernel can do both itself."""

import pytest

FORK = """
    import os, signal, sys, threading, time
    from tilecore import forking

    def fork_during(work, started):
        thread = threading.Thread(target=work)
        thread.start()
        started.wait()
        if not (child := os.fork()):
            signal.alarm(20)
            work()
            os._exit(0)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


def test_a_fork_waits_for_an_import_that_a_first_call_has_begun(site):
    site.write("slow_import", "import __main__, time\n__main__.started.set()\ntime.sleep(0.3)")
    code = """
    started, toy.load = threading.Event(), lambda artifact: __import__("slow_import") and max
    kernel = tilecore.compile(toy.fill(), target="toy")
    fork_during(lambda: kernel(1, 2), started)
    """
    assert site.run(FORK + code) == "0"


@pytest.mark.parametrize("first_use", ["tilecore.compile", "tilecore.loading.explain", "tilecore.language"])
def test_a_fork_waits_for_a_module_that_is_loaded_on_first_use(site, first_use):
    code = f"""
    started = threading.Event()
    class Slow:
        def find_spec(self, name, *_):
            started.set()
            time.sleep(0.001)
    sys.meta_path.insert(0, Slow())
    fork_during(lambda: {first_use}, started)
    """
    assert site.run(FORK + code) == "0"


@pytest.mark.parametrize("stalled", ["toy.load", "toy.Echo.identity"])
def test_a_child_has_new_locks_if_the_other_thread_never_finishes(site, stalled):
    code = f"""
    started, forked, parent, real = threading.Event(), threading.Event(), os.getpid(), {stalled}
    def stall(argument):
        if os.getpid() == parent:
            started.set()
            forked.wait()
        return real(argument)
    {stalled}, forking._PATIENCE, kernels = stall, 0.05, []
    def work():
        kernels.append(tilecore.compile(toy.fill(), target="toy"))
        kernels[0](1, 2)
    fork_during(work, started)
    forked.set()
    """
    assert site.run(FORK + code) == "0"


def test_a_fork_waits_for_a_call_of_llvm(site):
    code = """
    from tilecore_native import jit
    started = threading.Event()
    def work():
        with jit.llvm.ffi.lib._lock:
            started.set()
            time.sleep(0.2)
    fork_during(work, started)
    """
    assert site.run(FORK + code) == "0"
