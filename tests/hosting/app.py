"""`run` is served twice: as `server`, and as `worker` in a worker process."""

import contextlib
import ctypes
import logging
import logging.config
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

import packcall
from packcall_server import Registry
from packcall_server._hosting import output

ARGV = list(sys.argv)
app = Registry()
app.init("options")(lambda argv: argv.clear())
logging.config.dictConfig({"version": 1})


class Masking(logging.Formatter):
    def format(self, record):
        return record.getMessage().replace("hunter2", "***")


def own_logger(name, propagate=False):
    logger, handler = logging.getLogger(name), logging.StreamHandler()
    logger.propagate = propagate
    logger.addHandler(handler)
    return handler


own_logger("alone")
own_logger("filtered", propagate=True).addFilter(lambda record: "hunter2" not in record.getMessage())
own_logger("masked", propagate=True).setFormatter(Masking())


def square(number):
    return number * number


def forked_exit_codes(count):
    children = [multiprocessing.get_context("fork").Process(target=time.sleep, args=[0.05]) for _ in range(count)]
    for child in children:
        child.start()
        child.join()
    return [child.exitcode for child in children]


def log_as_grpc(*messages):
    from grpc._cython import cygrpc

    cygrpc._LOGGER.disabled = False  # By dictConfig, above.
    for message in messages:
        cygrpc._LOGGER.error(message)


def terminate_a_child():
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
    child.start()
    child.terminate()
    child.join(20)
    return child.exitcode


def in_a_pool(method):
    with multiprocessing.get_context(method).Pool(1) as pool:
        return pool.map(square, [2, 3])


def fork_and_leave(how):
    if not (pid := os.fork()):
        return {"exit": lambda: sys.exit(7), "raise": lambda: 1 / 0, "return": lambda: "the child's"}[how]()
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def say(text):
    print(text)
    ctypes.CDLL(None).puts(f"{text} from C".encode())


def say_and_crash(text):
    output._SECONDS_TO_SEND = 30  # `print` waits only a moment for its line to leave, and a loaded machine needs more.
    print(text)
    os.abort()


def log(text):
    logging.getLogger("model." + text).info("%s!", text, extra={"step": 3})
    logging.getLogger("alone." + text).warning("%s?", text)


def log_secrets(place):
    for name in ("filtered", "masked"):
        logging.getLogger(name).warning("%s in the %s: hunter2", name, place)


def fail():
    raise KeyError("after dictConfig")


def debug():
    breakpoint()


def take_a_signal():
    seen = []
    signal.signal(signal.SIGUSR1, lambda *_: seen.append(threading.current_thread().name))
    signal.raise_signal(signal.SIGUSR1)
    return seen


def run_a_subprocess(report, crash):
    child = subprocess.Popen(["sleep", "60"])
    with contextlib.suppress(packcall.Cancelled):  # The caller may cancel before its answer is here.
        report(child.pid)
    os.abort() if crash else child.wait()


def arguments():
    return ARGV


FUNCTIONS = {each.__name__: each for each in (
    forked_exit_codes, terminate_a_child, in_a_pool, fork_and_leave, say, log, log_secrets, fail, debug, take_a_signal,
    run_a_subprocess, arguments, say_and_crash, log_as_grpc,
)}  # fmt: skip


def run(name, *args):
    return FUNCTIONS[name](*args)


app.function("server")(run)
app.function("worker", process=True, concurrency=1)(run)
