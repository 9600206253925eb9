"""Build the sdist, build the wheel from it, check what the wheel holds, and run the demo from it.

Needs git, `build`, and dpgrad's dependencies in the current environment.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# Each top-level folder of source, and where it must be installed.
PACKAGES = {"dpgrad": "dpgrad", "accountants": "dpgrad/accountants", "grad_samplers": "dpgrad/grad_samplers"}


def copy_source(target: Path) -> list[Path]:
    """Copy the files that git does not ignore, so that stale build metadata cannot hide an omission.

    Symlinks are left out, as in a checkout on Windows: the build must not need them.
    """
    listing = subprocess.check_output(["git", "ls-files", "-zco", "--exclude-standard"], cwd=ROOT, text=True)
    files = [Path(name) for name in listing.split("\0") if (ROOT / name).is_file()]
    for file in files:
        (target / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / file, target / file)
    return files


def check_contents(wheel: Path, files: list[Path]) -> None:
    """Exit unless the wheel installs exactly those of `files` that lie in the folders of PACKAGES."""
    expected = set()
    for file in files:
        top_folder, *rest = file.parts
        if top_folder in PACKAGES:
            expected.add("/".join([PACKAGES[top_folder], *rest]))
    with zipfile.ZipFile(wheel) as archive:
        installed = {name for name in archive.namelist() if not name.partition("/")[0].endswith(".dist-info")}
    missing = expected - installed
    if missing:
        sys.exit(f"The wheel lacks {sorted(missing)}. List their package or data in pyproject.toml.")
    stray = installed - expected
    if stray:
        sys.exit(f"The wheel would also install {sorted(stray)}. Only the dpgrad package belongs in it.")


def run_demo(wheel: Path, scratch: Path) -> None:
    """Install the wheel under `scratch`, and exit unless its `dpgrad demo` reports an accuracy and an ε."""
    site = scratch / "site"
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, wheel], check=True)
    # PYTHONPATH comes before an editable install of the checkout, if there is one.
    environment = os.environ | {"PYTHONPATH": str(site), "PYTHONUTF8": "1"}

    def output(*command: str | Path) -> str:
        return subprocess.check_output(command, cwd=scratch, env=environment, encoding="utf-8")

    origin = output(sys.executable, "-c", "import dpgrad; print(dpgrad.__file__)").strip()
    if not Path(origin).is_relative_to(site):
        sys.exit(f"dpgrad was imported from {origin}, and not from the wheel.")
    report = output(site / "bin" / "dpgrad", "demo")
    print(report, end="")
    if "Test accuracy" not in report or "ε = " not in report:
        sys.exit("The demo did not report its accuracy and ε.")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        files = copy_source(scratch / "source")
        command = [sys.executable, "-m", "build", "--outdir", "dist", "source"]
        build = subprocess.run(command, cwd=scratch, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        if build.returncode:
            sys.exit(f"{build.stdout}\nThe build failed.")
        (wheel,) = scratch.glob("dist/*.whl")
        check_contents(wheel, files)
        run_demo(wheel, scratch)
        print(f"{wheel.name} is complete and runs.")


if __name__ == "__main__":
    main()
