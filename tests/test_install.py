"""Each way to install, in a venv of its own outside the checkout. It borrows the heavy libraries from this one."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCES = ["ds_peft_patch", "pytest_ds_peft_patch", "ds_peft_patch.pth", "setup.py", "setup.cfg", "pyproject.toml"]
SOURCES += ["ds_peft_patch_launcher", "MANIFEST.in", "README.md", "CHANGELOG.md", "LICENSE"]


def run(*command, cwd, **variables):
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | variables  # Cached bytecode must be uninstalled too.
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    for name in SOURCES:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, folder / name)
    run("git", "init", cwd=folder)
    run("git", "add", "--", ".", ":!*.pyc", cwd=folder)
    run("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "source", cwd=folder)
    run(sys.executable, "-m", "build", "--no-isolation", cwd=folder)
    return folder


@pytest.mark.parametrize("way", ["wheel", "sdist", "git", "editable"])
def test_install_use_and_uninstall(source, tmp_path, way):
    venv.create(tmp_path / "venv", symlinks=True)
    python, site = tmp_path / "venv/bin/python", next(tmp_path.glob("venv/lib/*/site-packages"))
    for library in Path(sysconfig.get_path("purelib")).iterdir():
        if "ds_peft_patch" not in library.name and library.name != "__pycache__":
            (site / library.name).symlink_to(library)

    def own_files():
        return {*site.glob("*"), *site.glob("__pycache__/*ds_peft_patch*"), *python.parent.glob("*")}

    before = own_files()
    target = {
        "wheel": [*source.glob("dist/*.whl")],
        "sdist": [*source.glob("dist/*.tar.gz")],
        "git": [f"git+{source.as_uri()}"],
        "editable": ["-e", source],
    }[way]
    run(python, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", *target, cwd=tmp_path)

    probe = [python, "-c", "import sys; print(getattr(sys.modules.get('ds_peft_patch'), '__file__', ''))"]
    assert not run(*probe, cwd=tmp_path).strip()
    package = Path(run(*probe, cwd=tmp_path, DS_PEFT_PATCH="1").strip()).parent
    assert package.parent == (source if way == "editable" else site)
    assert (package / "py.typed").exists()
    assert list(site.glob("ds_peft_patch-*.dist-info/**/LICENSE"))
    assert "doctor" in run(python.with_name("ds-peft-patch"), "--help", cwd=tmp_path)
    if way == "wheel":  # pip installs the sdist and the clone through a wheel too.
        demo = run(python.with_name("ds-peft-patch"), "demo", cwd=tmp_path)
        assert "'weight' must be 2-D" in demo
        assert "With the plugin, every step matches" in demo
    (tmp_path / "test_it.py").write_text(
        "import sys\ndef test_it(zero3_config):\n    assert 'ds_peft_patch' in sys.modules"
    )
    for options, switch in ((["--ds-peft-patch"], ""), ([], "1")):
        assert "1 passed" in run(python, "-m", "pytest", *options, "test_it.py", cwd=tmp_path, DS_PEFT_PATCH=switch)

    run(python, "-m", "pip", "uninstall", "-y", "ds_peft_patch", cwd=tmp_path)
    assert own_files() - {site / "__pycache__"} == before
    assert not run(*probe, cwd=tmp_path, DS_PEFT_PATCH="1").strip()
