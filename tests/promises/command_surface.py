"""The surface of the command line, read from the installed command's help."""

import re
import shutil
import sysconfig

from tests.promises.surface import REQUIRED, add
from tests.support.server import inferry

COMMAND = (shutil.which("inferry", path=sysconfig.get_path("scripts")),)
# Such as "-m, --model MODEL" and "--staged / --warm".
FLAG = re.compile(r"(?P<names>-[\w-]+(?:(?:, | / )-[\w-]+)*)(?: (?P<value>\S+))?")
CHOICES = re.compile(r"[a-z0-9_-]+(\|[a-z0-9_-]+)+")


def command_surface():
    surface = {}
    sections = help_sections()
    add_command(surface, "inferry", sections)
    for name, _ in sections["Commands"]:
        add_command(surface, f"inferry {name}", help_sections(name))
    return surface


def help_sections(*command):
    """Each section's rows, as a term and its description."""
    done = inferry(*command, "--help", command=COMMAND)
    assert done.returncode == 0, done.stderr
    sections = {}
    for title, text in re.findall(r"^(\w+):\n((?:  .*\n)+)", done.stdout, re.MULTILINE):
        sections[title] = []
        for row in re.split(r"\n(?=  \S)", text):
            term, _, description = row.strip().replace("\n", "  ").partition("  ")
            unwrapped = re.sub(r"(?<=\w-) {2,}", "", description)  # A break after a hyphen.
            sections[title].append((term, " ".join(unwrapped.split())))
    return sections


def add_command(surface, key, sections):
    add(surface, key, "command")
    for position, (term, description) in enumerate(sections.get("Arguments", []), 1):
        add(surface, f"{key} argument-{position}", *described_traits(description))
        if "<list[" in term:
            add(surface, f"{key} argument-{position}", "repeatable")
    for term, description in sections["Options"]:
        flag = FLAG.fullmatch(term)
        assert flag, f"cannot read the option {term!r} of {key}"
        traits = ["takes a value" if flag["value"] else "takes no value"]
        if flag["value"] and CHOICES.fullmatch(flag["value"]):
            traits += [f"may be {choice}" for choice in flag["value"].split("|")]
        traits += described_traits(description)
        for side in flag["names"].split(" / "):
            names = side.split(", ")
            for name in names:
                synonyms = [f"same as {other}" for other in names if other != name]
                # One spelling of a required flag is enough, so a new one is no new demand.
                own = [trait for trait in traits if trait != REQUIRED or name == names[-1]]
                add(surface, f"{key} {name}", *own, *synonyms)


def described_traits(description):
    traits = []
    # The help gives a default in brackets, or as a number in parentheses.
    for pattern in (r"default: ([^\];]+)[\];]", r"\(([\d.]+)\)"):
        if default := re.search(pattern, description):
            traits.append(f"default {default[1]}")
    if variable := re.search(r"env var: (\w+)", description):
        traits.append(f"read from {variable[1]}")
    if "; repeatable" in description:
        traits.append("repeatable")
    if re.search(r"required\]$", description):
        traits.append(REQUIRED)
    return traits
