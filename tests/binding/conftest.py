import pytest


@pytest.fixture
def passed(app, client):
    """What a function with this annotation gets."""

    def call(annotation, value, **options):
        received = []

        def f(x: annotation):
            received.append(x)

        app.function("f", override=True, **options)(f)
        client.call("f", value)
        return received[0]

    return call


@pytest.fixture
def torch():
    return pytest.importorskip("torch")
