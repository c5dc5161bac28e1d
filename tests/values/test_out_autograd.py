import pytest

torch = pytest.importorskip("torch")


def test_a_backward_pass_that_needs_what_out_held_fails(app, client):
    app.function("twos")(lambda: torch.full((3,), 2.0))
    weight, out = torch.ones(3, requires_grad=True), torch.ones(3)
    loss = (weight * out).sum()
    client.function("twos").options(out=out)()
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
