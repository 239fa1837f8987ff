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


def files(top):
    return {
        os.path.relpath(os.path.join(folder, name), top)
        for folder, _, names in os.walk(top, followlinks=True)
        for name in names
        if not name.endswith(".pyc")
    }


def test_the_wheel_holds_every_source_under_one_name(installed, pytestconfig):
    names = [path.name for path in installed.iterdir() if path.suffix != ".dist-info"]
    assert names == ["torch_tilescale"]
    assert files(installed / "torch_tilescale") == files(pytestconfig.rootpath / "torch_tilescale")


def test_a_git_url_installs_what_the_wheel_holds(installed, pytestconfig, tmp_path):
    (source := tmp_path / "source").mkdir()
    copy_sources(pytestconfig.rootpath, source)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    alone = {"PATH": os.environ["PATH"]}  # Without the user's own settings and hooks.
    for command in (["init"], ["add", "."], ["commit", "-m", "All"]):
        subprocess.run([*git, *command], cwd=source, env=alone, check=True, capture_output=True)
    offline = "--no-index", "--no-deps", "--no-build-isolation", "--no-compile", "--no-cache-dir"
    url = f"git+{source.as_uri()}"
    done = python("-m", "pip", "install", *offline, "--target", "site", url, folder=tmp_path)
    assert done.returncode == 0, done.stderr
    needed = files(installed / "torch_tilescale")
    assert files(tmp_path / "site/torch_tilescale") == needed
    (points,) = tmp_path.glob("site/*.dist-info/entry_points.txt")
    assert points.read_text() == next(installed.glob("*.dist-info/entry_points.txt")).read_text()


def test_the_installed_demo_runs(installed, tmp_path):
    settings = {"PYTHONPATH": search_path(installed), "CUDA_VISIBLE_DEVICES": ""}
    done = python("-m", "torch_tilescale", "demo", folder=tmp_path, **settings)
    assert "The result matches eager." in done.stdout and not done.returncode, done.stderr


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
