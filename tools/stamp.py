"""Write the repository's address into each lesson's first cell and the README's badges.

python tools/stamp.py https://github.com/OWNER/NAME    set the address, then stamp
python tools/stamp.py                                  stamp the address in pyproject.toml
python tools/stamp.py ""                               go back to having no address
"""

import json
import re
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FIRST_LESSON = "notebooks/00_start_here.ipynb"
GITHUB = re.compile(r"https://github\.com/([\w-]+/[\w.-]+?)(?:\.git)?/?", re.ASCII)
BADGES = re.compile(r"(?<=<!-- badges -->).*?(?=<!-- /badges -->)", re.DOTALL)
SETTING = re.compile(r'^repository = ".*"$', re.MULTILINE)

FIRST_LINE = "# On Colab this cell installs the course. Anywhere else it does nothing."
CELL = f"""{FIRST_LINE}
import sys

if "google.colab" in sys.modules:
{{}}"""
# pip upgrades nothing that already meets a requirement, so Colab needs no restart.
FROM_WHEEL = """\
    from glob import glob
    from subprocess import check_call

    wheels = sorted(glob("gradclinic-*.whl"))
    assert wheels, "Upload the course's wheel in the Files pane. `pip wheel --no-deps .` builds it."
    check_call([sys.executable, "-m", "pip", "install", "-q", f"./{wheels[-1]}[lessons]"])"""
FROM_GIT = """\
    from subprocess import check_call

    url = "git+{}"
    check_call([sys.executable, "-m", "pip", "install", "-q", "gradclinic[lessons] @ " + url])"""
# NVIDIA's compiler is 110 MB, so only the lesson that uses it waits for it.
NEEDS_NVIDIA = "08_invalid_device_function.ipynb"
ADD_NVIDIA = """

    import torch

    if not torch.version.cuda:  # A GPU runtime has NVIDIA's compiler already.
        compiler = ["cuda-bindings>=13", "nvidia-cuda-nvrtc>=13", "nvidia-nvjitlink>=13"]
        check_call([sys.executable, "-m", "pip", "install", "-q", *compiler])"""


def first_cell(address: str, lesson: str = "") -> str:
    cell = CELL.format(FROM_GIT.format(address) if address else FROM_WHEEL)
    return cell + ADD_NVIDIA if lesson == NEEDS_NVIDIA else cell


def book_address(address: str) -> str:
    """Where GitHub Pages serves what .github/workflows/book.yml publishes."""
    owner, name = address.split("/")[-2:]
    host = f"{owner.lower()}.github.io"
    return f"https://{host}/" if name.lower() == host else f"https://{host}/{name}/"


def badges(address: str) -> str:
    if not address:
        return "\n"
    name = address.removeprefix("https://github.com/")
    binder = f"https://mybinder.org/v2/gh/{name}/HEAD?urlpath=lab/tree/{FIRST_LESSON}"
    colab = f"https://colab.research.google.com/github/{name}/blob/main/{FIRST_LESSON}"
    book = book_address(address)
    return (
        f"\n[![Read the book](https://img.shields.io/badge/read-the%20book-0072B2)]({book})\n"
        f"[![Open on Binder](https://mybinder.org/badge_logo.svg)]({binder})\n"
        f"[![Open in Colab](https://colab.research.google.com/assets/colab-badge.svg)]({colab})\n"
    )


def checked(address: str) -> str:
    if not address:
        return ""
    if not (found := GITHUB.fullmatch(address)):
        raise ValueError(f"{address!r} is not of the form https://github.com/OWNER/NAME.")
    return f"https://github.com/{found[1]}"


def stamped_lesson(path: Path, address: str) -> str:
    notebook = json.loads(path.read_text(encoding="utf-8"))
    cell = next((cell for cell in notebook["cells"] if cell["cell_type"] == "code"), None)
    if cell is None or not "".join(cell["source"]).startswith(FIRST_LINE):
        raise ValueError(f"The first code cell of {path.name} must start with: {FIRST_LINE}")
    cell["source"] = first_cell(address, path.name).splitlines(keepends=True)
    return json.dumps(notebook, indent=1, ensure_ascii=False) + "\n"


def stamped_files(root: Path, address: str | None = None) -> dict[Path, str]:
    """What each file should hold. Nothing is written, so that a mistake leaves all as it was."""
    readme, project = root / "README.md", root / "pyproject.toml"
    page, settings = readme.read_text(encoding="utf-8"), project.read_text(encoding="utf-8")
    if address is None:
        address = tomllib.loads(settings)["tool"]["gradclinic"]["repository"]
    address = checked(address)
    if not BADGES.search(page):
        raise ValueError("README.md has no <!-- badges --> and <!-- /badges --> lines.")
    return {
        project: SETTING.sub(f'repository = "{address}"', settings),
        readme: BADGES.sub(badges(address), page),
        **{path: stamped_lesson(path, address) for path in sorted(root.glob("notebooks/*.ipynb"))},
    }


def main() -> None:
    if sys.argv[2:] or sys.argv[1:] in (["-h"], ["--help"]):
        sys.exit(__doc__)
    try:
        files = stamped_files(ROOT, *sys.argv[1:])
    except ValueError as error:
        sys.exit(f"Nothing was changed. {error}")
    for path, text in files.items():
        if path.read_text(encoding="utf-8") != text:
            path.write_text(text, encoding="utf-8", newline="\n")
            print(f"stamped {path.relative_to(ROOT)}")


if __name__ == "__main__":
    main()
