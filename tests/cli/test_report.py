"""tileweld doctor --report"""

import getpass
import json
import platform
import re
from pathlib import Path

import pytest

from tileweld.cli import survey


def test_messages_lose_their_folders_and_names():
    message = rf"{Path.home()}/a b/x.so, C:\Users\Ann Lee\y.dll: {getpass.getuser()} on {platform.node()} has 3/4"
    assert survey.anonymous({"errors": [message]}) == {
        "errors": ["<folder>/x.so, <folder>/y.dll: <name> on <name> has 3/4"]
    }


def test_a_folder_that_is_missing_is_refused_at_once(cli):
    assert "Can't write" in cli("doctor --report missing/report.json", status=1).err


@pytest.mark.full
def test_the_report_has_the_suite_and_the_benchmark(cli, tmp_path):
    cli("doctor --backend vulkan-direct --report")
    text = (tmp_path / "tileweld-report.json").read_text()
    [device] = json.loads(text)["backends"][0]["devices"]
    assert device["suite"]["passed"] > 100 and not device["suite"]["failed"]
    assert all(each["device_seconds"] > 0 for each in device["benchmark"].values())
    assert str(tmp_path) not in text and not re.search(rf"\b{re.escape(platform.node())}\b", text)
