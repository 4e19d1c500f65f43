"""Mutates valid programs. Each mutant must compile or get a located error, without an abort or a hang.

tools/dev python test/fuzz/programs.py --count 10000 [--first SEED] [--verify] [--show] [FILE...]
"""

import argparse
import functools
import random
import re
import sys
from pathlib import Path

import dtensor_lower
from dtensor_dialect.containment import Crash, contained
from dtensor_dialect.errors import diagnostics_to
from dtensor_dialect.syntax import print_mlir

HERE = Path(__file__).parent
SEEDS = [*sorted((HERE / "seeds").iterdir()), HERE.parents[1] / "docs/examples/matmul_dump.mlir"]
NUMBERS = ["0", "1", "2", "3", "4", "5", "8", "-1", "99999", "4294967296", "9223372036854775807"]
WORDS = ["?", "*", "i1", "i2", "ui8", "bf16", "index", "complex<f32>", "TPU", "unit", "[]", '""', "manual", "token"]
XY = ['"x"', '"y"']
MESHES = [("@mesh", XY), ("@other", XY), ("@line", ['"z"']), ("@one", []), ("@none", []), ('mesh<["w"=4]>', ['"w"'])]
_SHARDING = re.compile(r"<@\w+, [^>]*>|\{(?:devices|replicated|manual|maximal)[^{}]*\}")
_TOKEN = re.compile(r'"\w*"|[%@#]?[A-Za-z_]+(?:[.-][a-z_]+)*|%?\d+|.', re.DOTALL)
_ATTRIBUTE = re.compile(r'(?<= = )(?:"[^"\n]*"|-?\d+(?: : i\d+)?|\[[^\[\]\n]*\]|#\w+(?![.\w]))')


def kind(token):
    return "number" if token.isdigit() else token[0] if token[0] in '"%@#' else "word" if token[0].isalpha() else None


def other_sharding(old, rng):
    """For the same rank, on the meshes of the seeds."""
    if old.startswith("{"):
        grids = ["[2,2]3,1,2,0", "[1,4]<=[4]", "[4,1]<=[2,2]T(1,0)", "[2,1,2]<=[4] last_tile_dim_replicate"]
        grids += [f"[1,2,2]<=[4] last_tile_dims={{{kind}}}" for kind in ("manual", "unreduced")]
        whole = ["replicated", "manual", "unknown", "unreduced", "maximal device=3"]
        return "{" + rng.choice([*whole, *(f"devices={grid}" for grid in grids)]) + "}"
    mesh, axes = rng.choice(MESHES)
    *dims, unreduced, _ = places = [[] for _ in range(old.partition("]")[0].count("{") + 2)]
    for axis in axes:
        rng.choice([*dims, *places]).append(axis)
    listed = ", ".join("{" + ", ".join(dim + ["?"] * (rng.random() < 0.2)) + "}" for dim in dims if mesh != "@one")
    return f"<{mesh}, [{listed}]" + f", unreduced={{{', '.join(unreduced)}}}" * bool(unreduced) + ">"


def mutated(text, rng):
    """Most edits put like for like, and some do so everywhere, so that many mutants get past the parser."""
    if rng.random() < 0.4 and (shardings := list(_SHARDING.finditer(text))):
        chosen = {found.start() for found in rng.choices(shardings, k=rng.choice([1, 1, 3]))}
        return _SHARDING.sub(lambda old: other_sharding(old[0], rng) if old.start() in chosen else old[0], text)
    tokens, lines, how = _TOKEN.findall(text), text.splitlines(True), rng.random()
    place = rng.choice([i for i, token in enumerate(tokens) if kind(token)] or [0])
    old = tokens[place]
    new = rng.choice(NUMBERS if old.isdigit() else [token for token in tokens if kind(token) == kind(old)])
    if how < 0.55:
        tokens[place] = new
    elif how < 0.65:
        return "".join(new if token == old else token for token in tokens)
    elif how < 0.72:
        return re.sub(r"f32", rng.choice(["i1", "i2", "ui8", "s8", "pred", "c64", "index", "complex<f32>"]), text)
    elif how < 0.82 and (values := list(_ATTRIBUTE.finditer(text))):
        value = rng.choice(values)
        return text[: value.start()] + rng.choice([*NUMBERS, *WORDS, rng.choice(values)[0]]) + text[value.end() :]
    elif how < 0.87:
        tokens[place] = rng.choice(WORDS)
    elif how < 0.93:
        del tokens[place : place + rng.randint(1, 4)]
    elif how < 0.99:
        lines[rng.randrange(len(lines))] = rng.choice([rng.choice(lines), "\n"])
        return "".join(lines)
    else:
        return text[: rng.randrange(1, len(text) + 1)]
    return "".join(tokens) or text


def case(seed, files=SEEDS):
    """A mutant and a pipeline for it."""
    rng = random.Random(seed)
    text = re.sub(r"(?m)^\s*//.*\n", "", files[seed % len(files)].read_text())
    pipeline = f"optimize-collectives,lower-collectives{{target={rng.choice(['tf', 'stablehlo', 'stablehlo'])}}}"
    if not re.search(r'"dtensor\.|"tf\.', text):
        pipeline = f"spmd-partition,{pipeline}"
    for _ in range(rng.choice([1, 1, 2, 3])):
        text = mutated(text, rng)
    return text, pipeline


def attempt(text, pipeline, verify=False):
    """The verdict: compiled, refused, or else what is wrong."""
    try:
        with diagnostics_to(lambda _: None):
            module = dtensor_lower.parse(text, "in.mlir")
            dtensor_lower.PassManager.parse(pipeline).run(module)
    except dtensor_lower.Error as error:
        located = re.search(r":\d+:\d+$", error.location or "") and "(in the result of" not in error.message
        return "refused" if located else f"poor message: {error}"
    dtensor_lower.parse(print_mlir(module))
    if verify and "spmd-partition" in pipeline:
        try:
            result = dtensor_lower.verify(text, max_bytes=1 << 24)
        except dtensor_lower.Error as error:  # XLA lacks kernels for some types, and fails on some manual regions.
            return f"not run: {error}"
        if not result.ok:
            return f"wrong: {result}" if result.difference else f"not run: {result}"
    return "compiled"


def judged(seeds, files, verify):
    verdicts = []
    for seed in seeds:
        try:
            verdicts.append(attempt(*case(seed, files), verify))
        except Exception as error:
            verdicts.append(f"{type(error).__name__}: {error}")
    return verdicts


def outcomes(seeds, files=SEEDS, verify=False):
    """A verdict for each seed. Many share a fork; a crash or a hang is narrowed down by halving."""
    try:
        return contained(functools.partial(judged, seeds, files, verify), 10 + len(seeds) / 10)
    except Crash as crash:
        halves = seeds[: len(seeds) // 2], seeds[len(seeds) // 2 :]
        return [f"crash: {crash}"] if len(seeds) == 1 else [v for h in halves for v in outcomes(h, files, verify)]


def warm_up():
    """Checks the seeds, and imports here what each fork would otherwise import."""
    for file in SEEDS:
        for target in ("tf", "stablehlo"):
            pipeline = re.sub(r"target=\w+", f"target={target}", case(0, [file])[1])
            assert (verdict := attempt(file.read_text(), pipeline)) == "compiled", (file, target, verdict)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, default=SEEDS)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--verify", action="store_true", help="also run each partitioned mutant against the original")
    parser.add_argument("--show", action="store_true", help="print the first mutant, and compile it with a traceback")
    flags = parser.parse_args()
    if flags.show:
        print(*case(flags.first, flags.files), sep="\n", flush=True)
        return print(attempt(*case(flags.first, flags.files), flags.verify))
    warm_up()
    counts = dict.fromkeys(["compiled", "refused", "not run", "failed"], 0)
    seeds = range(flags.first, flags.first + flags.count)
    for batch in (seeds[start : start + 50] for start in range(0, len(seeds), 50)):
        for seed, verdict in zip(batch, outcomes(batch, flags.files, flags.verify)):
            counts[heading if (heading := verdict.partition(":")[0]) in counts else "failed"] += 1
            if verdict not in counts:
                print(seed, " ".join(verdict.split())[:300], flush=True)
    print(", ".join(f"{count} {name}" for name, count in counts.items()))
    return counts["failed"] > 0


if __name__ == "__main__":
    sys.exit(main())
