# SPDX-License-Identifier: MIT
"""shell_help.py FOLDER: writes xenveil(1) and the completion for bash from the command's parser, as in /usr/share."""

import argparse
import sys
from pathlib import Path

import shtab  # type: ignore[import-not-found]
from argparse_manpage.manpage import Manpage  # type: ignore[import-not-found]

from xenveil import LAYERS, cli
from xenveil.version import VERSION

HERE = Path(__file__).parent
COMPLETERS = {
    "DOMAIN": {"bash": "_xenveil_guests"},
    "LAYER,...": {"bash": "_xenveil_layers"},
    "LOG": shtab.FILE,
    "DIR": shtab.DIRECTORY,
}


def write_manual(path: Path) -> None:
    parser = cli.parser()
    # The hand-written sections have a fuller description.
    parser.description = None
    page = Manpage(parser, format="single-commands-section")
    page.description = "protect the kernels of Xen guests, and show how they are protected"
    page.source, page.manual = f"xenveil {VERSION}", "User Commands"
    page.parse_include(HERE / "manual-sections.roff")
    path.write_text(str(page).replace(".SH\nPOSITIONAL ARGUMENTS", ".SH COMMANDS"))


def _completer(argument: argparse.Action) -> object:
    if argument.metavar in COMPLETERS:
        return COMPLETERS[str(argument.metavar)]
    if argument.type is Path:
        return shtab.FILE
    raise AttributeError("complete")


def write_completion(script: Path) -> None:
    # shtab asks each argument for its 'complete' attribute. As a property, it follows from the argument's metavar
    # and type, so that the commands need not know of shtab.
    argparse.Action.complete = property(_completer)  # type: ignore[attr-defined]
    ours = (HERE / "completion.bash").read_text().replace("@LAYERS@", " ".join(LAYERS))
    script.write_text(f"{shtab.complete(cli.parser(), 'bash')}\n\n{ours}")


if __name__ == "__main__":
    for name, write in ("man/man1/xenveil.1", write_manual), ("bash-completion/completions/xenveil", write_completion):
        path = Path(sys.argv[1], name)
        path.parent.mkdir(parents=True, exist_ok=True)
        write(path)
