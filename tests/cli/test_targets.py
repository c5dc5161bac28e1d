import sys
from pathlib import Path

import pytest

from packcall_server._loaders.targets import TargetError, load

IMPORT = "from packcall_server import Registry\n"
APP = IMPORT + "app = Registry()\n"


@pytest.fixture(autouse=True)
def forget_imports(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", sys.path[:])
    before = set(sys.modules)
    yield
    for name in set(sys.modules) - before:
        if str(tmp_path) in repr(sys.modules[name]):
            del sys.modules[name]


def write(name, text):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path.absolute()


def module_of(registry):
    [module] = [each for each in list(sys.modules.values()) if getattr(each, "__dict__", {}).get("app") is registry]
    return module


def test_a_file_is_a_module_that_can_import_its_neighbours():
    write("some folder/neighbour.py", "VALUE = 3")
    path = write("some folder/served.py", APP + "import neighbour\nassert __name__ != '__main__'")
    registry = load("some folder/served.py", isolate=False)
    assert sys.modules["served"].app is registry
    assert sys.modules["served"].__file__ == str(path)
    assert load(f"{path}:app", isolate=False) is registry


@pytest.mark.parametrize("stem", ["served", "json", "v1.2"])
def test_files_with_one_stem_replace_neither_each_other_nor_an_imported_module(stem):
    json_module = sys.modules["json"]
    paths = [write(f"{folder}/{stem}.py", APP) for folder in "ab"]
    registries = [load(str(path), isolate=False) for path in paths]
    assert [module_of(registry).__file__ for registry in registries] == list(map(str, paths))
    assert [load(str(path), isolate=False) for path in paths] == registries
    assert sys.modules["json"] is json_module


def test_a_module_is_found_in_the_current_folder():
    write("shop/__init__.py", "")
    write("shop/base.py", APP)
    write("shop/api.py", IMPORT + "from .base import app\nadmin = Registry()")
    assert load("shop.api", isolate=False) is sys.modules["shop.base"].app
    assert load("shop.api:admin", isolate=False) is sys.modules["shop.api"].admin


def test_the_only_registry_may_have_any_name():
    write("served.py", IMPORT + "api = alias = Registry()")
    assert load("served.py", isolate=False) is sys.modules["served"].api


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ("", "absent.py", "cannot serve absent.py: no such file"),
        ("", "absent.so", "cannot serve absent.so: no such file"),
        ("", "absent.onnx", "cannot serve absent.onnx: no such file"),
        ("", "absent.module", "cannot serve absent.module: no such module"),
        ("", "folder/notes.txt", "a target is app.py or package.module"),
        ("", "", "a target is app.py or package.module"),
        ("", "served.py", "served.py has no Registry; add `app = packcall_server.Registry()`"),
        (IMPORT + "a = Registry()\nb = Registry()", "served.py", "several registries; try served.py:a or served.py:b"),
        (APP, "served.py:ap", "served.py has no attribute ap; try served.py:app"),
        (APP + "x = 1", "served:x", "served:x is of type int, not a Registry"),
        ("import absent_dependency", "served", "No module named 'absent_dependency'"),
        ("def f(:", "served.py", "SyntaxError"),
        ("\n1 / 0", "served.py", 'served.py", line 2, in <module>'),
        ("raise SystemExit(0)", "served.py", "SystemExit"),
    ],
)
def test_what_cannot_be_served_is_explained(source, target, message):
    write("served.py", source)
    with pytest.raises(TargetError) as raised:
        load(target, isolate=False)
    assert message in str(raised.value)
    assert "importlib" not in str(raised.value)
    assert "targets.py" not in str(raised.value)
