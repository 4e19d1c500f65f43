"""The CMake targets run the tests that `tools/dev test` runs."""

import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
def test_cmake_targets_and_ctest_run_what_dev_test_runs(tmp_path):
    """On a copy of the project whose `tools/dev` only records its arguments."""
    source, build, log = tmp_path / "the source", tmp_path / "build", tmp_path / "log"
    (source / "tools").mkdir(parents=True)
    shutil.copy(ROOT / "CMakeLists.txt", source)
    (source / "tools/dev").write_text(f'#!/bin/sh\necho "$(basename "$PWD"): $*" >> "{log}"\n')
    (source / "tools/dev").chmod(0o755)
    subprocess.run(["cmake", "-S", source, "-B", build], check=True, capture_output=True)
    for target in ("check-dtensor-lit", "check-dtensor"):
        subprocess.run(["cmake", "--build", build, "--target", target], check=True, capture_output=True)
    subprocess.run(["ctest", "--test-dir", build], check=True, capture_output=True)
    testpaths = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["pytest"]["ini_options"]["testpaths"]
    commands = ["lit --verbose test/lit", "test", "lit --verbose test/lit", *(f"pytest {path}" for path in testpaths)]
    assert log.read_text().splitlines() == [f"the source: {command}" for command in commands]
