"""`torchcaffe convert`, for every model under a folder."""

import argparse
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout, suppress
from pathlib import Path

from torchcaffe.errors import CaffeError, CaffeWarning, UsageError, printable, printable_lines

from ..check import Check
from ..files import SUFFIXES
from .finding import Found, FoundNet, find, stem_of
from .outcomes import Outcome, print_json, print_table
from .pairing import Doubt, Pair, pair, weights_in

ConvertOne = Callable[[argparse.Namespace], Check | None]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "a folder", "Given a folder, it converts each model under it into the folder that -o names."
    )
    group.add_argument(
        "--to",
        type=lambda word: word.lower().removeprefix("."),
        choices=[suffix[1:] for suffix in SUFFIXES],
        help="the format",
    )
    group.add_argument("--overwrite", action="store_true", help="replace outputs that exist")
    group.add_argument("--json", action="store_true", help="print the final table as JSON")


def is_asked_for(args: argparse.Namespace) -> bool:
    if Path(args.prototxt).is_dir():
        return True
    if args.to or args.overwrite or args.json:
        raise UsageError(f"{args.prototxt}: --to, --overwrite and --json need a folder here")
    return False


def run(args: argparse.Namespace, convert: ConvertOne) -> int:
    """Exits with 1 if any model failed, and with 130 after Ctrl-C."""
    folder, target = Path(args.prototxt), Path(args.output)
    if args.weights:
        raise UsageError(f"{folder}: a folder's weights are found in it; leave out {args.weights}")
    if not args.to:
        raise UsageError(f"{folder}: for a folder, name the format, as in -o converted --to onnx")
    if not target.is_dir() and (target.exists() or target.suffix.lower() in SUFFIXES):
        raise UsageError(f"{target}: the models of a folder go into a folder; name one with -o")
    found = find(folder, without=target)
    if not found.nets:
        raise UsageError(f"{folder}: there is no net's .prototxt in it or under it")

    outcomes: list[Outcome] = []
    interrupted = True
    # Only the table goes to stdout, whatever an exporter or a Python layer prints.
    with suppress(KeyboardInterrupt), redirect_stdout(sys.stderr):
        for outcome in _outcomes(args, found, convert):
            outcomes.append(outcome)
        interrupted = False
    if args.json:
        print_json(outcomes)
    else:
        print_table(outcomes, folder)
    return 130 if interrupted else int(any(row.status == "failed" for row in outcomes))


def _outcomes(args: argparse.Namespace, found: Found, convert: ConvertOne) -> Iterator[Outcome]:
    pairs = pair(found, args.fork_options or ())
    used = weights_in(pairs.values())
    inputs = (*(net.path for net in found.nets), *found.weights, *found.others, *used)
    reserved = {os.path.realpath(path): "is one of the inputs" for path in inputs}
    for number, net in enumerate(found.nets, 1):
        print(printable(f"[{number}/{len(found.nets)}] {net.path}"), flush=True)
        match pairs.get(net):
            case Pair() as paired:
                outcome = _converted(args, net, paired, reserved, convert)
            case Doubt(reason):
                outcome = Outcome("failed", net.path, reason=reason)
            case _:
                outcome = _unpaired(net, bool(pairs))
        for warning in outcome.warnings:
            print(f"warning: {printable_lines(warning)}")
        yield outcome
    for path, reason in found.unreadable.items():
        yield Outcome("failed", path, reason=reason)
    for path, kind in found.others.items():
        yield Outcome("skipped", path, reason=kind)
    for path in found.weights:
        if path not in used:
            yield Outcome("skipped", weights=path, reason="no prototxt was paired with it")


def _unpaired(net: FoundNet, others_are_paired: bool) -> Outcome:
    if net.fault:
        return Outcome("failed", net.path, reason=net.fault)
    if net.for_training and others_are_paired:
        return Outcome("skipped", net.path, reason="a training net, without weights of its own")
    reason = f"no weights were found for it; put them beside it as {stem_of(net.path)}.caffemodel"
    return Outcome("failed", net.path, reason=reason)


def _converted(
    args: argparse.Namespace,
    net: FoundNet,
    paired: Pair,
    reserved: dict[str, str],
    convert: ConvertOne,
) -> Outcome:
    """`reserved` says, by real path, why a file may not be written. It gets this net's."""
    place = Path(args.output) / net.path.parent.relative_to(args.prototxt)
    output = place / f"{stem_of(net.path)}.{args.to}"
    outcome = Outcome("failed", net.path, paired.weights, paired.by)
    files = [output, output.with_suffix(".pt")] if args.to == "py" else [output]
    for file in files:
        if why := reserved.get(os.path.realpath(file)):
            outcome.reason = f"{file} {why}; choose another folder with -o, or rename the net"
            return outcome
    reserved |= {os.path.realpath(file): f"is also the output for {net.path}" for file in files}
    if not args.overwrite and os.path.lexists(output):
        outcome.status, outcome.reason = "skipped", f"{output} exists; --overwrite replaces it"
        return outcome

    names = {"prototxt": str(net.path), "weights": str(paired.weights), "output": str(output)}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", CaffeWarning)
        try:
            place.mkdir(parents=True, exist_ok=True)
            check = convert(argparse.Namespace(**vars(args) | names))
        except (CaffeError, OSError) as error:
            outcome.reason = str(error)
        except Exception as error:  # whatever one model does, the next gets its turn
            outcome.reason = f"{type(error).__name__}: {error}"
        else:
            outcome.status, outcome.output = "converted", output
            outcome.relative_error = check.relative if check else None
    outcome.warnings = list(dict.fromkeys(str(warning.message) for warning in caught))
    return outcome
