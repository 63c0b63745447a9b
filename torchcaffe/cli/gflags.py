"""What gflags, which parses Caffe's command lines, takes and argparse does not."""

import re
from collections.abc import Collection, Sequence

# The log always goes to stderr, whole and unbuffered, so of these only log_prefix has an effect.
GLOG_SWITCHES = (
    "logtostderr",
    "alsologtostderr",
    "colorlogtostderr",
    "log_prefix",
    "drop_log_memory",
    "stop_logging_if_full_disk",
    "symbolize_stacktrace",
)
GLOG_TUNING = ("stderrthreshold", "v", "vmodule", "logbuflevel", "logbufsecs", "max_log_size")


def command_first(words: list[str], commands: Collection[str]) -> list[str]:
    """Flags may come before the command. A flag's value may be a command's name: `-stage test`."""
    position = 0
    while position < len(words) and words[position].startswith("-"):
        name = words[position].lstrip("-")
        stands_alone = "=" in name or name.removeprefix("no") in (
            *GLOG_SWITCHES,
            "",
            "h",
            "help",
            "version",
        )
        position += 1 if stands_alone else 2
    if position >= len(words) or words[position] not in commands:
        return words
    return [words[position], *words[:position], *words[position + 1 :]]


def with_flagfiles(words: Sequence[str]) -> list[str]:
    """Put in place of `-flagfile FILE` the `--flag=value` lines of that file."""
    result, rest = [], iter(words)
    for word in rest:
        if found := re.fullmatch(r"--?flagfile(?:=(.*))?", word, re.DOTALL):
            from ..formats.files import read_text  # it imports numpy, which --help does not need

            for path in filter(None, (next(rest, "") if found[1] is None else found[1]).split(",")):
                lines = map(str.strip, read_text(path).split("\n"))
                result += [line for line in lines if line and not line.startswith("#")]
        else:
            result.append(word)
    return result
