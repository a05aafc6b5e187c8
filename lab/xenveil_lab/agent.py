# SPDX-License-Identifier: MIT
"""Commands for a guest. lab/agents/guest-agent.c takes them on its console."""

import base64
import secrets
from abc import ABC, abstractmethod

from .common import COMMAND_TIMEOUT, LabError, Result, encode_command, printable

READY = "guest-ready"


class Agent(ABC):
    name: str
    # What the guest prints when it has booted.
    ready: str = READY
    # Reading kallsyms takes an emulator seconds, and the core kernel's part lasts as long as the domain.
    _core_symbols: dict[str, int]

    @abstractmethod
    def _ask(self, word: str, line: str, timeout: float, activity: str = "") -> str:
        """Types a line, and returns the answer's line from that word on."""

    def wait_until_ready(self) -> None:
        """Returns when the guest has booted."""
        self._core_symbols = {}
        self._ask(self.ready, "", COMMAND_TIMEOUT, f"booting {self.name}")

    def attempt(self, script: str, timeout: float = COMMAND_TIMEOUT) -> Result:
        """Runs a script with sh, whatever its status."""
        token = f"@{secrets.token_hex(4)}"
        answer = self._ask(token, f"{token} {base64.b64encode(encode_command(script)).decode()}", timeout)
        _, status, *output = answer.split()
        return Result(int(status), base64.b64decode("".join(output)).decode(errors="replace"))

    def run(self, script: str, timeout: float = COMMAND_TIMEOUT) -> str:
        """The output of a script, without its last newlines. LabError is raised if any of its commands fails."""
        result = self.attempt(f"set -e\n{script}", timeout)
        if result.status:
            raise LabError(f"in {self.name}, {script!r} exited with {result.status}:\n{printable(result.output)}")
        return result.output.rstrip("\n")

    def symbols(self, *names: str) -> dict[str, int]:
        """The address of each of these names that /proc/kallsyms has."""
        found = {name: self._core_symbols[name] for name in names if name in self._core_symbols}
        if patterns := " ".join(f"-e {name}" for name in names if name not in found):
            lines = self.run(f"grep -w -F {patterns} /proc/kallsyms").splitlines()
            for address, _, name, *module in map(str.split, lines):
                if name in names:
                    found[name] = int(address, 16)
                    if not module:
                        self._core_symbols[name] = found[name]
        return found
