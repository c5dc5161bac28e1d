"""One way to walk a value, and one to compare values."""

import collections
import dataclasses
import types

import numpy as np
import pytest

from packcall_server._binding import contents, trees

ARRAY = np.arange(3)


class Steps(list):
    pass


class Row(tuple):
    pass


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    item: object


@pytest.mark.parametrize(
    "value",
    [
        collections.Counter(a=ARRAY),
        collections.OrderedDict(a=ARRAY),
        collections.defaultdict(list, a=ARRAY),
        collections.UserDict(a=ARRAY),
        collections.deque([ARRAY], 5),
        collections.namedtuple("Pair", "a")(ARRAY),
        Steps([ARRAY]),
        Row([ARRAY]),
        Frozen(ARRAY),
    ],
)
def test_a_copy_keeps_its_class(value):
    duplicate = trees.copy_arrays(value)
    assert (type(duplicate), repr(duplicate)) == (type(value), repr(value))
    assert [leaf is ARRAY for leaf in (*trees.leaves(duplicate), *trees.leaves(value))] == [False, True]


def test_a_mapping_that_cannot_be_written_to_is_copied_as_a_dict():
    assert trees.copy_arrays(types.MappingProxyType({"a": 1})) == {"a": 1}


def test_a_copy_of_a_model_has_the_same_fields_set():
    pydantic = pytest.importorskip("pydantic", "2")

    class Model(pydantic.BaseModel, frozen=True, extra="allow"):
        items: tuple = ()

    model = Model(more=[1])
    duplicate = trees.copy_arrays(model)
    assert (duplicate, duplicate.model_fields_set) == (model, {"more"})
    assert duplicate.more is not model.more


def test_values_are_equal_however_they_lie_in_memory():
    pa, pd = pytest.importorskip("pyarrow"), pytest.importorskip("pandas")
    table = pa.table({"n": [1, None, 3], "text": ["a", "b", None]})
    frame = pd.DataFrame({"n": pd.array([1, None, 3]), "text": pd.array(["a", "b", None], "string[pyarrow]")})
    square = np.arange(4.0).reshape(2, 2)
    pairs = [
        (square, np.asfortranarray(square).astype(">f8")),
        ({"a": 1, "b": {1, 9}}, {"b": {9, 1}, "a": 1}),
        (table, pa.concat_tables([table[:1], table[1:]])),
        (table[:2], pa.table({"n": pa.array(np.array([1, 7]), mask=np.array([False, True])), "text": ["a", "b"]})),
        (frame, pd.concat([frame[:1], frame[1:]], ignore_index=True)),
        (frame, frame.assign(n=pd.arrays.IntegerArray(np.array([1, 7, 3]), np.array([False, True, False])))),
        (frame[:2], frame[:2].assign(text=pd.array(["a", "b"], "string[pyarrow]"))),
    ]
    prints = [{contents.fingerprint(value) for value in pair} for pair in pairs]
    assert [len(each) for each in prints] == [1] * len(pairs)
    assert len(set.union(*prints)) == len(pairs) - 1


def test_fingerprints_are_those_that_stores_hold():
    values = [
        ([1, "a", None], {"b": {2.5}, "a": (np.arange(3, dtype="<i4"), b"x")}),
        list(range(1000)),
        [{"a": number} for number in range(100)],
        np.arange(10**5, dtype=np.int64),
    ]
    assert [contents.fingerprint(value).hex()[:8] for value in values] == [
        "f009de0c",
        "a278238e",
        "38a6ad18",
        "e2397405",
    ]


def test_a_list_that_holds_itself_twice_is_mapped_in_few_steps():
    ring = [1]
    ring += [ring, ring]
    assert trees.map_leaves(ring, lambda leaf: 2 if type(leaf) is int else leaf)[0] == 2
