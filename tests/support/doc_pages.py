"""The README and docs/, read as Markdown, with their shell code expanded by a real shell."""

import re
import shlex
import shutil
import subprocess
from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}

# With no PATH, every program reaches the handler, which prints its words and runs nothing.
# The programs of a pipeline print at once, and bash flushes at each newline, so a program's words
# are one line: \x1f parts them, and \x1e stands for a newline within one.
RECORDER = r"""
exec 3>&1 >/dev/null
PATH=/nonexistent
command_not_found_handle() {
    local IFS=$'\x1f'
    local line="$*"
    printf '%s\n' "${line//$'\n'/$'\x1e'}" >&3
}
.() { command_not_found_handle source "$@"; }
source() { . "$@"; }
"""
SLURM = {"SLURM_JOB_ID": "1", "SLURM_JOB_NODELIST": "node", "SLURM_NNODES": "2"}


@cache
def tokens(path):
    return MarkdownIt("commonmark").enable("table").parse(path.read_text("utf-8"))


def inline(path, *kinds):
    return [one for token in tokens(path) for one in token.children or () if one.type in kinds]


def spans(path):
    """The code within sentences and tables."""
    return [one.content for one in inline(path, "code_inline")]


def links(path):
    return [one.attrGet("href") or one.attrGet("src") for one in inline(path, "link_open", "image")]


def anchors(path):
    """As GitHub derives them from the headings."""
    found = tokens(path)
    titles = [found[at + 1].content for at, one in enumerate(found) if one.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def code(path):
    """Each block's language and text in order. A command within a sentence is `inline`."""
    for token in tokens(path):
        if token.type in ("fence", "code_block"):
            yield token.info, token.content
        for one in token.children or ():
            if one.type == "code_inline" and one.content.startswith("python "):
                yield "inline", one.content


def commands(script):
    """The words of each program that the script would start, loops and variables expanded."""
    shell = [shutil.which("bash"), "--norc", "-euc", RECORDER + script]
    output = subprocess.check_output(shell, env=SLURM, stdin=subprocess.DEVNULL, text=True)
    lines = [line.replace("\x1e", "\n") for line in output.split("\n") if line]
    return [shlex.join(line.split("\x1f")) for line in lines]
