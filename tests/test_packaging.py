import os
import shutil
import subprocess
import sys
import zipfile

import pytest

import torch_tilescale

SOURCES = ("pyproject.toml", "setup.py", "README.md", "torch_tilescale", "lowering", "ops", "csrc")


def copy_sources(root, destination):
    for name in SOURCES:
        if (root / name).is_dir():
            ignore = shutil.ignore_patterns("__pycache__")
            shutil.copytree(root / name, destination / name, symlinks=True, ignore=ignore)
        else:
            shutil.copy(root / name, destination)


def python(*arguments, folder, **environment):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        env={**os.environ, **environment},
        capture_output=True,
        encoding="utf-8",
    )


@pytest.fixture(scope="module")
def installed(pytestconfig, tmp_path_factory):
    """A folder that holds the built wheel, unpacked."""
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    copy_sources(pytestconfig.rootpath, source)
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    done = python("-c", build, folder=source)
    assert done.returncode == 0, done.stderr
    (wheel,) = (source / "dist").iterdir()
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    return site


def test_the_wheel_holds_every_source_under_one_name(installed, pytestconfig):
    def files(top):
        return {
            os.path.relpath(os.path.join(folder, name), top)
            for folder, _, names in os.walk(top, followlinks=True)
            for name in names
            if not name.endswith(".pyc")
        }

    names = [path.name for path in installed.iterdir() if path.suffix != ".dist-info"]
    assert names == ["torch_tilescale"]
    assert files(installed / "torch_tilescale") == files(pytestconfig.rootpath / "torch_tilescale")


def test_torch_finds_the_installed_backend_with_no_import(installed, tmp_path):
    script = """
import sys, torch
x = torch.ones(64, 64, dtype=torch.bfloat16)
print(torch.compile(lambda x: x @ x, backend="tilescale")(x).unique().item())
print(sys.modules["torch_tilescale"].__file__)
"""
    done = python(
        "-c", script, folder=tmp_path, PYTHONPATH=search_path(installed), TILESCALE_EMULATE="1"
    )
    assert done.stdout.split() == ["64.0", str(installed / "torch_tilescale/__init__.py")], (
        done.stderr
    )
    assert "running GPU kernels on its emulator" in done.stderr


def test_the_import_registers_the_op_and_loads_no_compiler(installed, tmp_path):
    script = """
import sys, torch, torch_tilescale
print(torch.ops.tilescale.gemm.default)
print(*{"tvm", "cuda.bindings.nvrtc", "torch._dynamo", "torch._inductor"} & set(sys.modules))
"""
    done = python("-c", script, folder=tmp_path, PYTHONPATH=search_path(installed))
    assert done.stdout.split() == ["tilescale.gemm.default"], done.stderr


def search_path(first):
    return os.pathsep.join(filter(None, (str(first), os.environ.get("PYTHONPATH"))))


def test_a_checkout_without_links_is_refused(pytestconfig, tmp_path):
    copy_sources(pytestconfig.rootpath, tmp_path)
    link = tmp_path / "torch_tilescale/ops"
    link.unlink()
    link.write_text("../ops")  # What git leaves where it cannot make a link.
    done = python("setup.py", "--version", folder=tmp_path)
    assert done.returncode == 1
    assert "torch_tilescale/ops must be a symbolic link to ../ops" in done.stderr


def test_every_public_name_resolves():
    assert all(callable(getattr(torch_tilescale, name)) for name in torch_tilescale.__all__)
    assert set(torch_tilescale.__all__) <= set(dir(torch_tilescale))
    with pytest.raises(AttributeError, match="has no attribute 'explian'"):
        _ = torch_tilescale.explian
