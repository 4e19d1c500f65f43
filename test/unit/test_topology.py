import json

import pytest

from dtensor_dialect import axes as ax
from dtensor_dialect.errors import Error
from dtensor_dialect.mesh import Mesh
from dtensor_passes.planners.cost import Transfer
from dtensor_passes.planners.topology import MAX_FILE_BYTES, TimeModel, Topology

GOOD = {"version": 1, "flops": 1e12, "latency": 1, "bandwidth": 100, "axes": {"slow": {"bandwidth": 10}}}


def load(tmp_path, text):
    (tmp_path / "t.json").write_bytes(text.encode())
    return Topology.load(tmp_path / "t.json")


def test_a_collective_goes_at_the_pace_of_its_slowest_axis(tmp_path):
    topology = load(tmp_path, "\ufeff" + json.dumps(GOOD, indent=2).replace("\n", "\r\n"))
    model = TimeModel(topology=topology, mesh=Mesh.of({"slow": 2, "fast": 4}))
    assert model.seconds(Transfer("all_gather", ax.strided(8, 4), 100)) == 2 + 300 / 100
    assert model.seconds(Transfer("all_reduce", ax.strided(8, 2, 4), 100)) == 2 + 100 / 10
    assert model.seconds(Transfer("reduce_scatter", ax.strided(8, 8), 80)) == 3 + 70 / 10


def test_presets_ignore_letter_case():
    assert Topology.load("TPU-v5e").flops == 197e12
    with pytest.raises(Error, match=r"no preset .*h100.* and no file"):
        Topology.load("abacus")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"version": 1,,}', r"t.json:2:14: error: the topology is not JSON"),
        ("[]", "must be a JSON object"),
        (json.dumps(GOOD | {"version": 2}), 'expected "version": 1'),
        (json.dumps(GOOD | {"bandwith": 1}), "unknown key 'bandwith'"),
        (json.dumps(GOOD | {"bandwidth": 0}), '"bandwidth" is .0'),
        (json.dumps(GOOD | {"flops": float("nan")}), '"flops" is .NaN'),
        (json.dumps(GOOD | {"axes": {"x": 3}}), "axis 'x' must be a JSON object"),
        ('{"version": 1, "flops": 1, "bandwidth": 1}', '"latency" is missing'),
        (" " * (MAX_FILE_BYTES + 1), "larger than the limit"),
    ],
    ids=range(9),
)
def test_bad_files_are_refused(tmp_path, text, message):
    with pytest.raises(Error, match=message):
        load(tmp_path, text)
