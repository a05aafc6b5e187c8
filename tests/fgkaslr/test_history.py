# SPDX-License-Identifier: MIT
"""One guest's history of layouts, whatever a save file has put into it, does not hide another guest's."""

import json

import pytest

from xenveil.xen import history

# Version 1, as the first release wrote it.
LINE = (
    '{"version": 1, "name": "released", "domid": 1, "time": 1798541263, "kernel": "%2Flab%2Fvmlinuz", "layout": '
    '{"version": 1, "mode": "base", "virtual_offset": 12582912, "physical_address": 23068672, "virtual_slots": 490, '
    '"physical_slots": 25, "build_id": "98e9773b5c6211c0972d28c9b0d3ae4c3cbcc12f"} }\n'
)


@pytest.mark.parametrize(
    ("text", "size"),
    [("", history.MAX_HISTORY + 1), (json.dumps({"version": 99}), None), ("[" * 100_000, None)],
    ids=["too large", "newer format", "too deep"],
)
def test_bad_history_is_named_and_skipped(tmp_path, capsys, text, size):
    (tmp_path / "released.jsonl").write_text(LINE)
    with (tmp_path / "bad.jsonl").open("w") as bad:
        bad.write(text)
        bad.truncate(size)
    (boot,) = history.by_id(tmp_path, 1)
    assert (boot.name, boot.layout.virtual_offset) == ("released", 12582912)
    assert "bad.jsonl" in capsys.readouterr().err
