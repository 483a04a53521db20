"""The Dockerfile's image without Docker: a read-only copy of the packages, precompiled, and run without privileges."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from moodwire_cli.main import EXTRA_BY_PACKAGE

ROOT = Path(__file__).parents[3]
ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine]
DOCKERFILE = (ROOT / "Dockerfile").read_text().replace("${TARGETARCH}", ARCHITECTURE)
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PACKAGES = PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
CACHE_WARNING = "Cannot cache compiled"

# Without its capabilities, root is bound by file modes as any user is.
UNPRIVILEGED = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.geteuid() == 0 else []

# The build and later processes can import only the extras that their target installs.
HIDE_MISSING_MODULES = """
import os, sys


class MissingModuleFinder:
    def find_spec(name, path, target=None):
        if name in os.environ["MISSING_MODULES"].split():
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)


sys.meta_path.insert(0, MissingModuleFinder)
"""
# After the build, processes detect another CPU.
REPLACE_CPU = """
import llvmlite.binding as llvm

llvm.get_host_cpu_name = lambda: "another"
llvm.get_host_cpu_features = lambda: llvm.targets.FeatureMap(another=True)
"""


def read_dockerfile_stage(target):
    """Return a stage's instructions, preceded by those of its parent stages."""
    parent, instructions = re.search(rf"^FROM (\S+) AS {target}\n(.*?)(?=^FROM|\Z)", DOCKERFILE, re.M | re.S).groups()
    return ("" if ":" in parent else read_dockerfile_stage(parent)) + instructions


class SimulatedImage:
    def __init__(self, directory):
        self.directory = directory
        for package in PACKAGES:
            shutil.copytree(
                ROOT / package, directory / Path(package).name, ignore=shutil.ignore_patterns("__pycache__")
            )
        (directory / "sitecustomize.py").write_text(HIDE_MISSING_MODULES)
        for target in ("worker", "trainer"):
            script = re.findall(r"python /src/(\S+)", read_dockerfile_stage(target))[-1]
            env = self.build_environment(target)
            subprocess.run([sys.executable, ROOT / script], env=env, cwd=directory, check=True)
        for source in directory.rglob("*.py"):
            os.utime(source, (1, 1))  # Image layers do not preserve modification times.
        (directory / "sitecustomize.py").write_text(HIDE_MISSING_MODULES + REPLACE_CPU)
        subprocess.run(["chmod", "-R", "a-w", directory], check=True)

    def make_writable(self):
        subprocess.run(["chmod", "-R", "u+w", self.directory], check=True)

    def build_environment(self, target):
        missing_modules = [
            name for name, extra in EXTRA_BY_PACKAGE.items() if f"[{extra}]" not in read_dockerfile_stage(target)
        ]
        return dict(re.findall(r'^ENV (\w+)="?([^\s"]*)', read_dockerfile_stage(target), re.M)) | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(self.directory),
            "HOME": str(self.directory),
            "MISSING_MODULES": " ".join(missing_modules),
        }

    def start_command(self, target, command, env=None, **options):
        env = self.build_environment(target) | (env or {})
        return subprocess.Popen([*UNPRIVILEGED, *command], env=env, cwd=self.directory, text=True, **options)

    def run_command(self, target, command, env=None, stdin=""):
        """Return the exit status, and the combined standard output and error."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        process = self.start_command(target, command, env, **pipes)
        output, _ = process.communicate(stdin)
        return process.returncode, output
