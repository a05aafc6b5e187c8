# SPDX-License-Identifier: MIT
"""xenveil watch: takes what happens to guests to the journal, the hooks and their records."""

import argparse

from ..alerts import roles
from ..alerts.delivery import Courier
from ..alerts.watcher import Watcher
from ..xen import libraries
from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    meaning = "between looks at the guests' counts of late moves (default: %(default)s)"
    parser.add_argument("--poll", type=options.number("seconds"), default=60, metavar="S", help=meaning)


def run(args: argparse.Namespace) -> None:
    libraries.check_dom0()
    courier = Courier()
    try:
        with roles.claim(roles.WATCHER, "a watcher runs already; see 'systemctl status xenveil-watch'"):
            Watcher(args.poll).run(courier)
    finally:
        courier.send_everything()
