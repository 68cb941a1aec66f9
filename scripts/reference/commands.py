"""Turns the program's `--help` into the command-line reference."""

import re
import subprocess
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

INTRODUCTION = """\
# Command-line reference

This page lists every command and flag, as `tensorferry COMMAND --help` prints them.
[Commands](commands.md) explains what they do, with examples."""
# Flags under any other heading of the help are listed only once if several commands have them.
OWN_HEADING = "Flags"
# The help pads a label with at least two spaces, or puts the description on the following lines.
ENTRY = re.compile(r"^  (\S+(?: \S+)*)((?:  .*)?(?:\n {3,}.*)*)", re.MULTILINE)


@dataclass(frozen=True)
class Entry:
    """One command, argument or flag of a help text."""

    heading: str
    label: str
    description: str

    @property
    def name(self) -> str:
        """The label without its value, such as `-q, --quiet` or `--to`."""
        return re.split(r"(?<!,) ", self.label)[0]

    @property
    def values(self) -> list[str]:
        """The choices of a flag, or the one placeholder of its value."""
        return re.findall(r"[^| ]+", self.label.removeprefix(self.name))


@dataclass(frozen=True)
class Help:
    summary: str
    usage: str
    entries: list[Entry]
    footer: list[str]


def read_help(program: Path, *command: str) -> Help:
    text = subprocess.check_output([program, *command, "--help"], text=True)
    summary, usage, *blocks = text.rstrip().split("\n\n")
    entries, footer = [], []
    for block in blocks:
        if listing := re.match(r"(?:(\w[\w ]*):\n)?  ", block):
            heading = listing[1] or ""
            entries += [Entry(heading, label, unwrapped(rest)) for label, rest in ENTRY.findall(block)]
        else:
            footer.append(block)
    return Help(unwrapped(summary), usage.removeprefix("Usage: "), entries, footer)


def unwrapped(text: str) -> str:
    return " ".join(text.split())


def prose(text: str) -> str:
    """Returns help text as Markdown, with its flags, URL schemes and patterns as code."""
    return re.sub(r"--[a-z][a-z-]*|\w+://|'\S*\*\S*'", r"`\g<0>`", text)


def codes(words: Iterable[str]) -> str:
    return ", ".join(f"`{word}`" for word in words)


def table(entries: list[Entry]) -> str:
    rows = [f"| `{each.name}` | {codes(each.values)} | {prose(each.description)} |" for each in entries]
    return "\n".join(["| argument | value | meaning |", "|---|---|---|", *rows])


def footer_blocks(paragraph: str) -> Iterator[str]:
    """An indented line of the help is an example."""
    text, *examples = paragraph.split("\n  ")
    yield prose(unwrapped(text))
    if examples:
        yield "\n".join(["```text", *examples, "```"])


def command_blocks(name: str, command: Help, shared: list[Entry]) -> Iterator[str]:
    yield f"## {name}"
    yield f"{command.summary}."
    yield f"```text\n{command.usage}\n```"
    yield table([entry for entry in command.entries if entry not in shared])
    for paragraph in command.footer:
        yield from footer_blocks(paragraph)
    yield f"[Shared flags](#shared-flags): {codes(each.name for each in command.entries if each in shared)}."


def command_page(program: Path) -> str:
    overview = read_help(program)
    names = [entry.name for entry in overview.entries if not entry.heading]
    commands = {name: read_help(program, name) for name in names}
    grouped = [
        entry
        for command in commands.values()
        for entry in command.entries
        if entry.heading not in ("", OWN_HEADING)
    ]
    shared = [entry for entry in dict.fromkeys(grouped) if grouped.count(entry) > 1]

    rows = [f"| [`{name}`](#{name}) | {command.summary} |" for name, command in commands.items()]
    blocks = [INTRODUCTION, "\n".join(["| command | purpose |", "|---|---|", *rows])]
    blocks += [
        "These flags need no command:",
        table([e for e in overview.entries if e.heading == OWN_HEADING]),
    ]
    for name, command in commands.items():
        blocks += command_blocks(name, command, shared)
    blocks.append("## Shared flags")
    for heading in dict.fromkeys(entry.heading for entry in shared):
        blocks += [f"### {heading}", table([entry for entry in shared if entry.heading == heading])]
    return "\n\n".join(blocks) + "\n"
