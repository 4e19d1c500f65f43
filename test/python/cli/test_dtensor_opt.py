import os
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest

from dtensor_lower.cli.opt import main

EXAMPLES = Path(__file__).parents[3] / "docs/examples"
DUMP = (EXAMPLES / "matmul_dump.mlir").read_text()


@pytest.mark.parametrize(
    "saved",
    [
        DUMP.replace("\n", "\r\n"),
        "\ufeff" + DUMP,
        DUMP.rstrip(),
        DUMP.replace("  ", "\t"),
        '// größer ( " {\n' + DUMP,
        "// -----// IR Dump After CSE //----- //\n" + DUMP,
    ],
    ids=["crlf", "bom", "no last newline", "tabs", "comment", "dump heading"],
)
@pytest.mark.parametrize("flags", [[], ["--split-input-file"]])
def test_how_a_file_was_saved_changes_nothing(opt, saved, flags):
    status, output, _ = opt(DUMP, "--lower-collectives")
    assert (status, "tf.CollectiveReduceV2" in output) == (0, True)
    assert opt(saved, "--lower-collectives", *flags) == (0, output, "")


@pytest.mark.parametrize(
    ("content", "flag", "message"),
    [
        ("\n  func.func @f( {", "--cse", "in.mlir:2:16: error: expected"),
        (DUMP.encode("utf-16"), "--cse", "in.mlir: error: the input is neither UTF-8 text nor MLIR bytecode"),
        (b"ML\xefR\x01\x02", "--cse", "in.mlir"),
        ("\n#a = " + "[" * 200_000, "--cse", "in.mlir:2:1: error: brackets nest deeper than the limit of 512"),
        (DUMP, "--no-such-pass", "dtensor-opt: error: unrecognized arguments: --no-such-pass"),
        (DUMP, "--cse=x", "dtensor-opt: error: pass cse: no option 'x'"),
        ("// expected-error {{this}}", "--verify-diagnostics", 'in.mlir:1:4: error: expected error "this" was not'),
        ("// -----\n\nwhat", "--verify-diagnostics", "in.mlir:3:1: error: unexpected error: custom op 'what'"),
        ("module {}\n// -----\nwhat", "--split-input-file", "in.mlir:3:1: error: custom op 'what'"),
    ],
    ids=range(9),
)
def test_a_failure_is_one_diagnostic_and_leaves_the_output_alone(opt, content, flag, message):
    Path("out.mlir").write_text("old")
    status, output, diagnostics = opt(content, flag, "-o", "out.mlir")
    assert (status, output, diagnostics.count("\n")) == (1, "", 1)
    assert diagnostics.startswith(message)
    assert (Path("out.mlir").read_text(), sorted(os.listdir())) == ("old", ["in.mlir", "out.mlir"])


def test_the_output_may_be_the_input(opt):
    assert opt(DUMP, "--lower-collectives", "-o", "in.mlir") == (0, "", "")
    assert "tf.CollectiveReduceV2" in Path("in.mlir").read_text()


@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_an_interrupted_write_leaves_nothing(opt, monkeypatch, failure):
    def fail(*_):
        raise failure

    monkeypatch.setattr(Path, "replace", fail)
    assert opt(DUMP, "-o", "out.mlir")[0] in (1, 130)
    assert os.listdir() == ["in.mlir"]


def test_a_missing_file(capfd):
    assert main(["missing.mlir"]) == 1
    assert capfd.readouterr().err == "missing.mlir: error: No such file or directory\n"


def test_a_closed_pipe_is_quiet():
    reading, writing = os.pipe()
    os.close(reading)
    command = [Path(sys.executable).with_name("dtensor-opt"), "-"]
    done = subprocess.run(command, input=DUMP.encode(), stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (1, b"")


def test_version(capfd):
    with pytest.raises(SystemExit):
        main(["-version"])
    assert re.fullmatch(r"dtensor-opt [\d.]+ \(jaxlib .*\)\n", capfd.readouterr().out)


@pytest.mark.parametrize("example", ["matmul_dump.mlir", "collectives.mlir"])
def test_mutated_programs_lower_or_get_a_located_error(opt, example):
    rng, text = random.Random(0), re.sub(r"//.*", "", (EXAMPLES / example).read_text())
    tokens = re.findall(r"\w+|\W", text)
    spares = [*tokens, "?", "*", "0", "-1", "99999999999", "i1", "index", "TPU", "unit", "[]"]
    statuses = []
    for _ in range(150):
        mutant = list(tokens)
        mutant[rng.choice([i for i, token in enumerate(tokens) if token.isalnum()])] = rng.choice(spares)
        target = rng.choice(["tf", "stablehlo"])
        status, output, diagnostics = opt("".join(mutant), f"--lower-collectives=target={target}")
        statuses.append(status)
        if status:
            assert re.match(r"in\.mlir:\d+:\d+: error: ", diagnostics) and not output, diagnostics
        else:
            assert not re.search(r'"(dtensor\.|tf\.DTensor)(all_?|reduce_?)\w+"\(', output, re.IGNORECASE), output
            assert opt(output)[0] == 0, output
    assert set(statuses) == {0, 1}
