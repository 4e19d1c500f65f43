"""The memory that this host allows."""

import pytest

from dtensor_passes.machine import this_host


@pytest.mark.parametrize(
    ("line", "folder", "name"),
    [("0::/job/step", "", "memory.max"), ("4:memory:/job/step", "memory", "memory.limit_in_bytes")],
)
def test_the_limit_of_an_outer_control_group_counts(line, folder, name, tmp_path, monkeypatch):
    monkeypatch.setattr(this_host, "_GROUPS", tmp_path)
    monkeypatch.setattr(this_host, "_OWN_GROUPS", tmp_path / "own")
    assert this_host.memory_of_this_host() > 1 << 28
    (step := tmp_path / folder / "job" / "step").mkdir(parents=True)
    for path, text in ((tmp_path / "own", line), (step / name, "max"), (step.parent / name, 4096)):
        path.write_text(f"{text}\n")
    assert this_host.memory_of_this_host() == 4096
