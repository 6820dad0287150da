"""The folder that holds the peers: a virtual environment for those in Python, and Graphile Worker's package."""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv-bench"
PYTHON = VENV / "bin" / "python"
REQUIREMENTS = ROOT / "benchmarks" / "requirements.txt"
NODE_PACKAGES = VENV / "node"
GRAPHILE_VERSION = "0.18.0"
OLDEST_NODE = (22, 18)


def enter(python: str | None) -> None:
    """Restart this command inside the environment, building it if it is missing or out of date."""
    if Path(sys.prefix).resolve() == VENV.resolve():
        return
    if not _version(PYTHON) or (python and _version(python) != _version(PYTHON)):
        _run(_find_python(python), "-m", "venv", "--clear", VENV)
    stamp = VENV / "installed"
    wanted = hashlib.sha256(REQUIREMENTS.read_bytes() + (ROOT / "pyproject.toml").read_bytes()).hexdigest()
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"Installing the contenders in {VENV.name}", file=sys.stderr, flush=True)
        _run(PYTHON, "-m", "pip", "install", "--quiet", "-r", REQUIREMENTS, "-e", f"{ROOT}[embedded]")
        stamp.write_text(wanted)
    os.execv(PYTHON, [PYTHON, "-m", "benchmarks", *sys.argv[1:]])


def node_version() -> tuple[int, ...]:
    """That of `node` on PATH, or an empty tuple if it does not run."""
    return _printed_version("node", "--print", "process.versions.node.replaceAll('.', ' ')")


def install_graphile() -> bool:
    """Install Graphile Worker if it is missing. Where it cannot run, say why and return False."""
    found = node_version()
    if found < OLDEST_NODE or not shutil.which("npm"):
        problem = (
            "there is no `npm`" if found >= OLDEST_NODE else f"it is {dotted(found)}" if found else "there is none"
        )
        print(
            f"Graphile Worker is left out. It needs Node {dotted(OLDEST_NODE)} or later on PATH, and {problem}.",
            file=sys.stderr,
        )
        return False
    stamp = NODE_PACKAGES / f"installed-{GRAPHILE_VERSION}"
    if not stamp.exists():
        print(f"Installing Graphile Worker in {VENV.name}", file=sys.stderr, flush=True)
        options = "--no-save", "--no-package-lock", "--ignore-scripts", "--no-audit", "--no-fund"
        _run("npm", "install", "--prefix", NODE_PACKAGES, *options, f"graphile-worker@{GRAPHILE_VERSION}")
        stamp.touch()
    return True


def dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


def _find_python(chosen: str | None) -> str:
    # A pyenv shim is on PATH even when its version is not selected, and then fails to run.
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    folders = [*os.get_exec_path(), *pyenv.glob("versions/*/bin")]
    found = [shutil.which(name, path=folder) for name in ("python3.13", "python3.12") for folder in folders]
    for candidate in [chosen] if chosen else [*found, sys.executable]:
        if candidate and _version(candidate) >= (3, 12):
            return candidate
    problem = f"{chosen} is not one" if chosen else "no python3.13 or python3.12 on PATH runs"
    sys.exit(f"The peers need Python 3.12 or later, and {problem}. Name one with --python PATH.")


def _version(python: str | Path) -> tuple[int, ...]:
    """The interpreter's version, or an empty tuple if it does not run."""
    return _printed_version(python, "-c", "import sys; print(*sys.version_info[:3])")


def _printed_version(*command: str | Path) -> tuple[int, ...]:
    try:
        return tuple(map(int, subprocess.check_output(command, stderr=subprocess.DEVNULL).split()))
    except (OSError, ValueError, subprocess.CalledProcessError):
        return ()


def _run(*command: str | Path) -> None:
    # Standard output is kept for the report.
    if subprocess.run(command, stdout=sys.stderr).returncode:
        sys.exit(f"Could not build {VENV.name}: `{' '.join(map(str, command))}` failed.")
