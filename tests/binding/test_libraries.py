"""The annotations of torch, JAX and jaxtyping, and torch modules as functions."""

import functools
import sys
from typing import Any

import numpy as np
import pytest

import packcall
from packcall import BadArgument


@pytest.fixture
def jax():
    return pytest.importorskip("jax")


@pytest.fixture
def jaxtyping():
    return pytest.importorskip("jaxtyping")


def test_a_typed_tensor_class_takes_any_precision_and_guides_lists(passed, torch):
    for dtype in (torch.float32, torch.bfloat16, torch.int64):
        assert passed(torch.FloatTensor, torch.ones(2, dtype=dtype)).dtype == dtype
    assert isinstance(passed(torch.FloatTensor, [1, 2]), torch.FloatTensor)
    assert isinstance(passed(torch.IntTensor | None, [1, 2]), torch.IntTensor)
    assert passed(tuple[tuple[torch.cuda.LongTensor, ...], ...], [[np.arange(2)]])[0][0].tolist() == [0, 1]
    with pytest.raises(BadArgument, match="expected torch.FloatTensor, got str"):
        passed(torch.FloatTensor, "a")


def test_the_other_classes_of_torch(passed, torch):
    class Mask(torch.Tensor):
        pass

    assert type(passed(Mask, np.ones(2))) is Mask
    assert [passed(torch.nn.Parameter, np.ones(2, dtype)).requires_grad for dtype in "fi"] == [True, False]
    assert type(passed(torch.tensor, np.ones(2))) is torch.Tensor
    assert repr(passed(torch.Size, torch.ones(2, 3).shape)) == "torch.Size([2, 3])"
    assert [passed(torch.dtype, each) for each in (torch.bfloat16, "torch.int8")] == [torch.bfloat16, torch.int8]
    assert [passed(torch.device, name) for name in ("cpu", "cuda:1")] == [torch.device("cpu"), torch.device("cuda:1")]
    assert type(passed(np.ma.MaskedArray, np.ones(2))) is np.ma.MaskedArray


def test_torch_need_not_be_imported_where_the_annotation_is_written(app, client, torch):
    module = {"__name__": "lazy"}
    exec("def f(x: 'list[torch.Tensor]'): return x[0].relu()", module)
    app.function(module["f"])
    assert client.call("f", [np.array([-1.0, 2.0])]).tolist() == [0, 2]


@pytest.mark.slow
def test_jax_arrays_are_made_only_where_nothing_is_lost(app, client, passed, jax):
    for sent in (jax.numpy.ones(3, "bfloat16"), np.arange(3), np.ones(3), [0.5, 1], 2.0):
        got = passed(jax.Array, sent)
        assert isinstance(got, jax.Array) and np.array_equal(got, sent)
    for sent in (np.array([0.1]), np.array([2**40])):
        assert repr(passed(jax.Array, sent)) == repr(sent)
    assert passed(jax.typing.ArrayLike, np.ones(2)).tolist() == [1, 1]

    @app.function(batch=4)
    @jax.jit
    def double(x: jax.Array) -> jax.Array:
        return 2 * x

    assert [each.tolist() for each in client.function("double").map([[1], [2], [3]])] == [[2], [4], [6]]


@pytest.mark.slow
def test_jaxtyping_converts_and_then_judges(passed, torch, jax, jaxtyping):
    Float, Int, PyTree = jaxtyping.Float, jaxtyping.Int, jaxtyping.PyTree
    matrix = Float[torch.Tensor, "rows 3"]
    assert type(passed(matrix, np.ones((2, 3)))) is torch.Tensor
    assert passed(matrix | None, [[1, 2, 3]]).dtype == torch.float32
    assert passed(Float[np.ndarray, "..."], [1]).dtype == np.float64
    assert type(passed(Float[torch.Tensor, "n+1"], np.ones(2))) is torch.Tensor
    assert isinstance(passed(Int[jaxtyping.Array, ""], 3), jax.Array)
    assert passed(Float[jaxtyping.Array, "n"], np.array([0.1]))[0] == 0.1
    assert isinstance(passed(jaxtyping.PRNGKeyArray, jax.random.PRNGKey(0)), jax.Array)
    tree = passed(PyTree[Float[jaxtyping.Array, "..."]], {"layers": [np.ones(2, "f4"), None]})
    assert isinstance(tree["layers"][0], jax.Array)
    for wrong, text in [(np.ones((2, 4)), r"float64\[2, 4\]"), (np.ones((2, 3), int), r"int64\[2, 3\]")]:
        with pytest.raises(BadArgument, match=rf"expected Float\[torch.Tensor, 'rows 3'\], got {text} at args\[0\]"):
            passed(matrix, wrong)


def test_a_module_goes_by_its_forward_and_keeps_its_hooks(app, client, torch):
    model = torch.nn.Linear(2, 1)
    model.register_forward_hook(lambda module, inputs, output: output + 100)
    app.function("model")(model)
    app.function("partial")(functools.partial(model))
    x = torch.ones(1, 2)
    assert client.call("model", x).tolist() == client.call("partial", input=x).tolist() == model(x).tolist()
    assert str(client.functions()[0].signature) == "(input: torch.Tensor) -> torch.Tensor"


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_scripted_module_has_no_annotations_to_read(app, client, torch):
    app.function("model", tensors="torch")(torch.jit.script(torch.nn.Linear(2, 1)))
    assert client.call("model", np.ones((1, 2), np.float32)).shape == (1, 1)
    assert len(client.functions()) == 1


def test_tensors_torch_covers_what_no_annotation_does(passed, torch):
    sent = {"x": [np.ones(2)], "words": np.array(["a"]), "n": 1}
    for annotation in (Any, dict, dict[str, Any], "Undefined"):
        got = passed(annotation, sent, tensors="torch")
        assert (type(got["x"][0]), type(got["words"]), got["n"]) == (torch.Tensor, np.ndarray, 1)
    assert type(passed(np.ndarray, np.ones(2), tensors="torch")) is np.ndarray


@pytest.mark.parametrize("batch", [None, 4])
def test_the_error_without_tensors_torch_says_so(app, client, torch, batch):
    model = torch.nn.Sequential(torch.nn.Linear(2, 1))
    app.function("model", batch=batch)(model)
    with pytest.raises(TypeError, match='tensors="torch"'):
        client.call("model", torch.ones(1, 2))
    app.function("model", batch=batch, tensors="torch")(model)
    assert client.call("model", torch.ones(1, 2)).shape == (1, 1)
    app.function("plain")(lambda x: x + None)
    with pytest.raises(packcall.RemoteError) as caught:
        client.call("plain", np.ones(1))
    assert "torch" not in caught.value.message


def test_a_bad_annotation_accepts_anything_and_breaks_no_listing(app, client, caplog):
    class Hostile:
        def __getattr__(self, name):
            raise RuntimeError("no")

        def __repr__(self):
            raise RuntimeError("no")

    def f(x: Hostile(), y: "\ud800" = Hostile()) -> Hostile():  # noqa: B008, F722
        return x

    f.__doc__ = 3
    app.function(f)
    assert client.call("f", 1) == 1
    assert [each.name for each in client.functions()] == ["f"]


DEFERRED = """
import dataclasses, functools, typing
import numpy as np

@dataclasses.dataclass
class Job:
    rate: float
    price: Decimal

class Options(typing.TypedDict):
    price: typing.NotRequired[Decimal]
    rate: float

def passing(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)
    return wrapper

@passing
def f(job: Job, options: Options, price: Decimal | None, odd: np.nothing, later: list[Later]) -> Missing:
    return job.rate, options["rate"], later

Later = float
"""


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are deferred from Python 3.14")
def test_a_deferred_annotation_that_does_not_resolve_leaves_the_others_in_force(app, client):
    module = {"__name__": __name__}
    exec(DEFERRED, module)
    app.function(module["f"])
    app.object(module["Job"])
    assert repr(client.call("f", {"rate": 1, "price": ""}, {"rate": 2}, "any", "any", [3])) == "(1.0, 2.0, [3.0])"
    assert [each.name for each in client.functions()] == ["Job", "f"]
    with pytest.raises(BadArgument, match="expected float, got str"):
        client.call("Job", "fast", 1)
