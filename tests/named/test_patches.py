"""Patches are exact to the bit, and a bad one changes nothing."""

import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import packcall
from packcall._values import patches


def patch_of(width, count, body):
    packer = zlib.compressobj(wbits=-15)
    return struct.pack("<BI", width, count) + packer.compress(body) + packer.flush()


def apply(patch, block):
    patches.Patch(patch, len(block)).apply(block)


@settings(max_examples=60)
@given(st.sampled_from([1, 2, 4, 8]), st.sets(st.integers(0, 2999), max_size=40), st.integers(0, 2**32 - 1))
def test_a_patch_makes_the_block_and_undoes_it(width, positions, seed):
    random = np.random.default_rng(seed)
    base = random.integers(0, 256, 3000 * width, np.uint8)
    block = base.copy()
    block.reshape(-1, width)[list(positions)] = random.integers(0, 256, (len(positions), width), np.uint8)
    patch, patched = patches.between(base, block, width), base.copy()
    apply(patch, patched)
    assert np.array_equal(patched, block)
    apply(patch, patched)
    assert np.array_equal(patched, base)


def test_the_format_is_the_one_specified():
    block = np.zeros(1200, np.uint8)
    apply(patch_of(2, 3, bytes([1, 2, 3, 10, 20, 30, 0, 255, 0, 255, 44])), block)
    changed = block.view("<u2")
    assert {at: changed[at] for at in np.flatnonzero(changed)} == {0: 0x0A01, 256: 0x1402, 556: 0x1E03}


def test_a_patch_that_would_not_pay_is_not_made():
    random = np.random.default_rng(0)
    assert patches.between(*random.integers(0, 256, (2, 4096), np.uint8), 2) is None


@pytest.mark.parametrize(
    ("patch", "message"),
    [
        (b"", "elements of 0 bytes"),
        (patch_of(3, 0, b""), "elements of 3 bytes"),
        (patch_of(8, 0, b""), "elements of 8 bytes, for a block of 20"),
        (patch_of(2, 2**32 - 1, b""), "4294967295 elements, for a block of 10"),
        (patch_of(2, 1, bytes([1, 1, 10])), "points outside its tensor, at element 10 of 10"),
        (patch_of(2, 1, bytes(5_000_000)), "unfolds past its declared size"),
        (patch_of(2, 2, bytes([1, 1, 1])), "does not hold the 2 elements"),
        (patch_of(2, 1, bytes([1, 1, 255])), "does not hold the 1 elements"),
        (patch_of(2, 1, bytes([1, 1, 0]))[:-1], "cut short"),
        (patch_of(2, 1, bytes([1, 1, 0])) + b"!", "left over"),
        (struct.pack("<BI", 2, 1) + b"\xff\xff", "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_patch(patch, message):
    block = np.zeros(20, np.uint8)
    with pytest.raises(packcall.BadArgument, match=message):
        apply(patch, block)
    assert not block.any()
