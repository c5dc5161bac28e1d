"""One process of clients, each a thread with its own connection. It reports as lines of JSON.

Each client checks every result. Which errors were called for is for the supervisor to say, since it made the faults.
"""

import collections
import concurrent.futures
import contextlib
import http.client
import itertools
import json
import os
import random
import secrets
import sys
import threading
import time
import traceback
import warnings

import numpy as np
import websockets.sync.client

import packcall
from packcall._io.keeper import KEEPER
from packcall.v1.exchange_pb2 import ExchangeRequest, ExchangeResponse
from tests.support.keyboard import Keyboard

HANG_SECONDS = 90
# The most bytes in a tensor, and how often.
SIZES = {100: 500, 10_000: 300, 600_000: 180, 4 << 20: 19, 32 << 20: 1}
NOISE = np.random.default_rng(0).integers(0, 256, max(SIZES) + 4096, np.uint8)
FAULTS = packcall.Unavailable, packcall.OutcomeUnknown, packcall.StaleRef, packcall.Cancelled, packcall.PartlyDone

_printing = threading.Lock()


def report(kind, **fields):
    with _printing:
        print(json.dumps({"kind": kind, **fields}), flush=True)


class Worker:
    def __init__(self, addresses, seed, pause):
        self.random = random.Random(seed)
        self.done = collections.Counter()
        self.bytes = 0
        self.doing = None
        self.has_stopped = False
        self._addresses = addresses
        self._pause = pause

    def run(self, stopping):
        operations = self.operations()
        while not stopping.is_set():
            # Clients come and go too, and no call has a timeout that could hide a hang.
            self.is_direct, shares_memory = self.random.random() < 0.7, self.random.random() < 0.5
            with packcall.connect(self._addresses, direct=self.is_direct, shared_memory=shares_memory) as client:
                for _ in range(self.random.randrange(100, 400)):
                    if stopping.wait(self.random.uniform(0, 2 * self._pause)):
                        break
                    self._attempt(self.random.choice(operations), client)
                self.doing = "close", time.time()
            self.doing = None
        self.has_stopped = True

    def operations(self):
        return [getattr(self, name) for name in dir(self) if name.startswith("try_")]

    def _attempt(self, operation, client):
        name, began = self.doing = operation.__name__.removeprefix("try_"), time.time()
        try:
            operation(client)
            self.done[name] += 1
        except FAULTS as error:
            report("error", error=type(error).__name__, text=f"{name}: {error}", began=began, ended=time.time())
        except BaseException:
            report("wrong", text=traceback.format_exc())
        self.doing = None

    def array(self, most=NOISE.size):
        size = self.random.randint(1, min(most, *self.random.choices(list(SIZES), list(SIZES.values()))))
        return NOISE[self.random.randrange(4096) :][:size]

    def check(self, got, expected):
        assert got.dtype == expected.dtype and np.array_equal(got, expected), f"{expected.size} wrong elements"
        self.bytes += got.nbytes

    def try_small_calls(self, client):
        for _ in range(5):
            a, b = self.random.getrandbits(60), self.random.getrandbits(60)
            assert client.function("add").options(on_stats=self.note_link)(a, b=b) == a + b

    def note_link(self, stats):
        self.done[f"on {stats.transport}"] += 1

    def try_tensor(self, client):
        array = self.array()
        self.check(client.call("invert", array), ~array)

    def try_tree(self, client):
        arrays, label = [self.array(1 << 20) for _ in range(3)], secrets.token_hex(self.random.randrange(5000))
        got = client.call("echo", {"label": label, "arrays": [(array,) for array in arrays]})
        assert got["label"] == label
        for (echoed,), array in zip(got["arrays"], arrays, strict=True):
            self.check(echoed, array)

    def try_batch(self, client):
        rows = np.full((self.random.randint(1, 4), 8), self.random.random())
        self.check(client.call("negate", rows), -rows)

    def try_map(self, client):
        numbers = range(start := self.random.getrandbits(40), start + 20)
        assert list(client.function("add").map(numbers, numbers)) == [2 * number for number in numbers]

    def try_refs(self, client):
        array = self.array()
        # The second is left to the collector.
        with client.put(array) as ref:
            self.check(client.function("invert").options(keep=True)(ref).fetch(), ~array)

    def try_object(self, client):
        with client.call("Total") as total:
            assert [total.add(amount) for amount in (1, 2, 3)] == [1, 3, 6]

    def try_generator(self, client):
        array, wanted = self.array(1 << 20), self.random.randint(1, 6)
        keep = self.random.random() < 0.3
        with client.function("shifts").options(keep=keep)(array, 4) as items:
            taken = [item.fetch() if keep else item for _, item in zip(range(wanted), items, strict=False)]
        assert len(taken) == min(wanted, 4)
        for shift, item in enumerate(taken):
            self.check(item, array + np.uint8(shift))

    def try_stream(self, client):
        """Its source reuses one buffer, and may wait for each result."""
        arrays, results = [self.array(4 << 20) for _ in range(self.random.randrange(6))], threading.Semaphore(0)
        waits = self.random.random() < 0.5

        def source():
            buffer = np.empty(max((array.size for array in arrays), default=0), np.uint8)
            for array in arrays:
                buffer[: array.size] = array
                yield buffer[: array.size]
                if waits:
                    results.acquire()

        try:
            with client.call("invert_each", source()) as items:
                for array, item in zip(arrays, items, strict=True):
                    results.release()
                    self.check(item, ~array)
        finally:
            results.release()

    def try_small_stream(self, client):
        numbers = range(start := self.random.getrandbits(40), start + self.random.randrange(200))
        assert client.call("total", iter(numbers)) == sum(numbers)

    def try_unread_stream(self, client):
        array = self.array(1 << 20)
        self.check(client.call("first", itertools.repeat(array)), array)

    def try_broken_stream(self, client):
        def source():
            yield from range(count)
            raise KeyError(name)

        name, count = secrets.token_hex(8), self.random.randrange(100)
        report("once", name=name, runs=0)
        try:
            client.call("endless", source(), name)
        except KeyError as error:
            assert error.args == (name,)
        else:
            raise AssertionError("no error")

    def try_nested_call(self, client):
        """The last hop may be given a stream, which each of the others passes on."""
        array, hops = self.array(1 << 20), self.random.randrange(3)
        call = ("first", iter([array])) if self.random.random() < 0.3 else ("echo", array)
        result, failure = client.call("forward", self._addresses, hops, *call)
        if failure is not None:
            raise getattr(packcall, failure[0])(failure[1])
        self.check(result, array)

    def try_nested_timeout(self, client):
        """The inner call ends only by the outer one's end, and a server that still runs it fails the soak."""
        forward = client.function("forward").options(timeout=self.random.uniform(0.01, 0.1))
        with contextlib.suppress(packcall.DeadlineExceeded):
            _, failure = forward(self._addresses, self.random.randrange(2), "linger", None)
            raise getattr(packcall, failure[0])(failure[1])

    def try_callback(self, client):
        array = self.array(4 << 20)
        self.check(client.call("apply", lambda sent: sent + np.uint8(1), array), ~(array + np.uint8(1)))

    def try_error(self, client):
        text = secrets.token_hex(8)
        try:
            client.call("fail", text)
        except KeyError as error:
            assert text in str(error)
        else:
            raise AssertionError("no error")

    def try_cancel(self, client):
        future = client.function("linger").submit(self.array())
        try:
            future.result(self.random.uniform(0, 0.1))
        except concurrent.futures.TimeoutError:
            future.cancel()
        else:
            raise AssertionError("a call that never ends returned")

    def try_timeout(self, client):
        array = self.array()
        try:
            ref = client.function("invert").options(timeout=self.random.uniform(0.001, 0.03), keep=True)(array)
        except packcall.DeadlineExceeded:
            return
        self.check(ref.fetch(), ~array)

    def try_once(self, client):
        name = secrets.token_hex(8)
        try:
            client.call("once", name)
        except packcall.Unavailable:
            report("once", name=name, runs=0)
            raise
        report("once", name=name, runs=1)

    def try_key(self, client):
        name = secrets.token_hex(8)
        for _ in range(2):
            client.function("once").options(key=name)(name)
        report("once", name=name, runs=1)

    def try_job(self, client):
        array = self.array(100_000)
        self.check(client.job(client.function("invert").spawn(array).id).result(), ~array)

    def try_publish(self, client):
        """Others publish under the same names. Whichever version is read, it must be one publisher's whole."""
        if self.random.random() < 0.2:
            name, mark = client.named(f"soak/{self.random.randrange(8)}"), self.random.getrandbits(60)
            mine = name.publish({"first": np.full(10_000, mark), "second": np.full(20_000, mark)}, delta=True)
            seen = []
            marks = client.function("marks").options(on_stats=seen.append)(name)
            number = seen[0].versions[name.name]
            assert len(marks) == 1 and number >= mine.number and (marks == [mark]) == (number == mine.number)
            assert len(np.unique(np.concatenate(list(name.fetch(delta=True).values())))) == 1
            self.done["published"] += 1

    def try_http(self, client):
        """To the server that is never ended, and around its relay, so any error is wrong."""
        array = self.array(1000)
        with contextlib.closing(http.client.HTTPConnection(os.environ["SOAK_HTTP"])) as connection:
            connection.request("POST", "/call/echo", json.dumps([array.tolist()]))
            self.check(np.array(json.load(connection.getresponse()), np.uint8), array)

    def try_websocket(self, client):
        """As with HTTP, any error is wrong. It may hang up inside its stream."""

        def send(**frame):
            socket.send(ExchangeRequest(**frame).SerializeToString())

        def receive(kind):
            while (frame := ExchangeResponse.FromString(socket.recv())).HasField("heartbeat"):
                pass
            assert frame.HasField(kind), frame
            return getattr(frame, kind)

        url, data, name = f"ws://{os.environ['SOAK_HTTP']}/ws", self.array(200_000).tobytes(), secrets.token_hex(8)
        with websockets.sync.client.connect(url, subprotocols=["packcall.v1"], proxy=None, open_timeout=None) as socket:
            receive("hello")
            send(call={"function": "first", "arguments": {"values": [{"stream": {"id": 1}}]}})
            receive("stream_credit")
            send(stream_items={"stream": 1, "payload": {"values": [{"binary": data}]}})
            payload = receive("result").payload
            assert (receive("chunk").data if payload.body_size else payload.values[0].binary) == data
            if self.random.random() < 0.3:
                report("once", name=name, runs=0)
                send(call={"function": "endless", "arguments": {"values": [{"stream": {"id": 1}}, {"text": name}]}})
                receive("stream_credit")


class Notebook(Worker):
    """On the main thread, where Ctrl-C comes at any moment, and where programs fork."""

    def operations(self):
        return [self.try_ctrl_c] * 9 + [self.try_fork]

    def try_ctrl_c(self, client):
        work = [
            self.try_small_calls,
            self.try_tensor,
            self.try_map,
            self.try_refs,
            self.try_generator,
            self.try_callback,
            self.try_small_stream,
            self.try_unread_stream,
        ]
        try:
            self.keyboard.press_in(self.random.uniform(1e-5, 0.01))
            try:
                self.random.choice(work)(client)
            finally:
                self.keyboard.is_armed = False
        except KeyboardInterrupt:
            self.done["interrupted"] += 1

    def try_fork(self, client):
        array = self.array(1 << 20)
        with client.put(array) as ref:
            if not self.is_direct or (child := os.fork()) != 0:
                status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) if self.is_direct else 0
            else:
                status = 1
                try:
                    self.check(client.call("invert", ref), ~array)
                    status = 0
                except FAULTS:
                    status = 2
                except BaseException:
                    traceback.print_exc()
                finally:
                    os._exit(status)
            if status == 2:
                raise packcall.Unavailable("a forked child's call failed")
            assert status == 0, f"a forked child exited with {status}"
            self.check(ref.fetch(), array)


def main(count, seed, pause, *addresses):
    stopping = threading.Event()
    notebook = Notebook(addresses, seed, float(pause))
    workers = [Worker(addresses, f"{seed}/{n}", float(pause)) for n in range(1, int(count))]
    threads = [threading.Thread(target=worker.run, args=[stopping], daemon=True) for worker in workers]
    for thread in threads:
        thread.start()
    threading.Thread(target=lambda: (os.read(0, 1), stopping.set()), daemon=True).start()
    watcher = threading.Thread(target=watch, args=[[notebook, *workers], [threading.main_thread(), *threads]])
    watcher.start()
    notebook.keyboard = Keyboard()
    warnings.filterwarnings("ignore", ".*multi-threaded.*fork")
    notebook.run(stopping)
    watcher.join()


def awaited_by(task):
    work, names = task.get_coro(), []
    while hasattr(work, "cr_await"):
        work, names = work.cr_await, [*names, work.__qualname__]
    return "the keeper is in " + " > ".join(names)


def watch(workers, threads):
    while True:
        is_last = all(worker.has_stopped for worker in workers)
        done = sum((collections.Counter(dict(worker.done)) for worker in workers), collections.Counter())
        report("progress", done=done, bytes=sum(worker.bytes for worker in workers))
        if is_last:
            return
        for worker, thread in zip(workers, threads, strict=True):
            if (doing := worker.doing) and time.time() - doing[1] > HANG_SECONDS:
                report("wrong", text=f"{doing[0]} has hung for {HANG_SECONDS} s")
                traceback.print_stack(sys._current_frames().get(thread.ident))
                print(*map(awaited_by, KEEPER._tasks.copy()), sep="\n", file=sys.stderr)
                os._exit(1)
        time.sleep(0.5)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
