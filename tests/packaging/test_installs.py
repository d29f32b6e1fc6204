"""Install from a wheel and from a git URL, outside the checkout, and run a lesson.

By default the new environment borrows torch and the other dependencies from this one.
`make installs` sets GRADCLINIC_CLEAN_INSTALL=1, and pip then fetches all of them.
"""

import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from importlib.metadata import version
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LESSONS = sorted(path.name for path in ROOT.glob("notebooks/*.ipynb"))
CLEAN = os.environ.get("GRADCLINIC_CLEAN_INSTALL") == "1"
OFFLINE = {} if CLEAN else {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0"}  # sic: pip's "on"
first_cell = runpy.run_path(str(ROOT / "tools/stamp.py"))["first_cell"]


def run(*argv, cwd):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | OFFLINE
    done = subprocess.run(argv, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def address(repository):
    """The pip that comes with Python 3.11 refuses a URL with no host."""
    return repository.as_uri().replace("file://", "file://localhost")


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a git repository of its own, so that uncommitted work is tested too."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("helpers", "notebooks"):
        shutil.copytree(ROOT / name, folder / name)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    (folder / "notebooks/.ipynb_checkpoints").mkdir(exist_ok=True)
    (folder / "notebooks/.ipynb_checkpoints/00-checkpoint.ipynb").write_text("{}")
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", *author, "commit", "--no-gpg-sign", "-m", "Test", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", repository, cwd=folder)
    (built,) = folder.glob("*.whl")
    return built


def folders_of(environment):
    return sysconfig.get_paths("venv", {"base": environment, "platbase": environment})


@pytest.fixture
def python(tmp_path):
    folder = tmp_path / "environment"
    venv.create(folder, with_pip=CLEAN, symlinks=os.name != "nt")
    paths = folders_of(folder)
    python = Path(paths["scripts"], "python")
    if CLEAN:
        torch = f"torch=={version('torch').partition('+')[0]}"
        index = [f"--index-url={url}" for url in [os.environ.get("TORCH_INDEX")] if url]
        run(python, "-m", "pip", "install", torch, *index, cwd=tmp_path)
    else:
        borrowed = Path(paths["purelib"]).with_name("borrowed")
        borrowed.mkdir()
        for package in Path(sysconfig.get_path("purelib")).iterdir():
            if "gradclinic" not in package.name:
                (borrowed / package.name).symlink_to(package)
        line = f"import site; site.addsitedir({str(borrowed)!r})"
        Path(paths["purelib"], "borrowed.pth").write_text(line)
    yield python
    shutil.rmtree(folder)


def test_the_wheel_holds_the_lessons_and_nothing_stray(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert sorted(n for n in names if ".ipynb" in n) == [
        f"gradclinic/notebooks/{n}" for n in LESSONS
    ]
    assert all(name.startswith("gradclinic") for name in names)


def test_git_installs_the_files_of_the_wheel(wheel, repository, python, tmp_path):
    """So the lesson below need only run from the wheel."""
    source = f"gradclinic[lab] @ git+{address(repository)}"
    run(python, "-m", "pip", "install", source, cwd=tmp_path)
    installed = Path(folders_of(python.parents[1])["purelib"])
    with zipfile.ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if not name.endswith("/RECORD")]
        assert not [x for x in names if (installed / x).read_bytes() != archive.read(x)]


def test_an_installed_course_runs_a_lesson(wheel, python, tmp_path):
    run(python, "-m", "pip", "install", f"{wheel}[lab]", cwd=tmp_path)
    run(python.with_name("gradclinic"), "lessons", "mine", cwd=tmp_path)
    assert sorted(os.listdir(tmp_path / "mine")) == LESSONS

    (tmp_path / "mine/helpers.py").write_text("raise SystemExit('a learner has a helpers.py')")
    execute = f"""
import nbclient, nbformat
lesson = nbformat.read({LESSONS[0]!r}, 4)
lesson.cells.append(nbformat.v4.new_code_cell("import gradclinic; print(gradclinic.__file__)"))
nbclient.execute(lesson)
print(lesson.cells[-1].outputs[0].text)
"""
    assert str(python.parents[1]) in run(python, "-c", execute, cwd=tmp_path / "mine")


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_on_colab_the_first_cell_installs_with_no_restart(way, wheel, repository, python, tmp_path):
    shutil.copy(wheel, tmp_path)
    cell = first_cell("" if way == "wheel" else address(repository))
    session = (
        f"import sys; sys.modules['google.colab'] = sys\n{cell}\n"
        "import gradclinic; print(gradclinic.__file__)"
    )
    assert str(python.parents[1]) in run(python, "-c", session, cwd=tmp_path)
