"""A program written against the first release: python calls.py ADDRESS. It prints where its client came from."""

import asyncio
import sys
import time

import numpy as np

import packcall

array = np.arange(3 << 20, dtype=np.float32)


def raises(error_class, work):
    try:
        work()
    except error_class as error:
        return error
    raise AssertionError(f"no {error_class.__name__}")


for shared_memory in (True, False):
    with packcall.connect(sys.argv[1], token="sesame", timeout=60, shared_memory=shared_memory) as client:
        echo = client.function("echo")
        nested = {"a": [1, 2.5, None, ("é", b"x")], 3: {"list": list(range(100_000))}}
        assert echo(nested) == nested
        first, second = echo([array, array])
        assert np.array_equal(first, array) and np.array_equal(second, array) and not np.shares_memory(first, second)
        tied = client.call("tied")
        assert np.array_equal(tied["a"], tied["b"]) and not np.shares_memory(tied["a"], tied["b"])
        assert list(echo.map(range(3000))) == list(range(3000))
        assert [len(each) for each in echo.map([array] * 4)] == [len(array)] * 4
        assert [item[0] for item in client.call("arrays", 40, 2 << 20)] == list(range(40))
        assert np.array_equal(client.call("apply", np.negative, array), -array)
        assert client.call("multiplier", 3)(5) == 15
        assert client.function("double").submit(np.ones(2)).result().tolist() == [2, 2]
        assert len(echo.timer(3)(1).results) == 3
        assert len(raises(KeyError, lambda: client.call("fail", "x" * 100_000)).message) == 100_002
        raises(packcall.FunctionNotFound, lambda: client.call("missing"))
        raises(packcall.BadArgument, lambda: client.call("fail", 1))
        assert "fail" in [function.name for function in client.functions()] and client.info().runtime == "packcall"
        with client.call("Log") as log, client.put(array) as ref:
            for future in [log.add.submit(0) for _ in range(5)]:
                future.result()
            time.sleep(3)  # Past the lease.
            assert log.add(1) == [0] * 5 + [1] and np.array_equal(ref.fetch(), array)
        assert client.status().refs <= 1


async def main():
    async with packcall.aio.connect(sys.argv[1], token="sesame", timeout=60) as client:
        assert await asyncio.gather(*(client.call("echo", number) for number in range(20))) == list(range(20))


asyncio.run(main())
print(packcall.__file__)
