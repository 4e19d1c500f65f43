from pathlib import Path

import pytest

from dtensor_lower.cli.opt import main


@pytest.fixture
def opt(tmp_path, monkeypatch, capfd):
    """Runs dtensor-opt on `in.mlir` with this content; gives the exit status, the output and the diagnostics."""
    monkeypatch.chdir(tmp_path)

    def run(content, *flags):
        Path("in.mlir").write_bytes(content if isinstance(content, bytes) else content.encode())
        return main([*flags, "in.mlir"]), *capfd.readouterr()

    return run
