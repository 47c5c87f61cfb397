import os
import sys

import pytest

from tileweld import files


@pytest.mark.parametrize("refusals, want", [(3, b"new"), (99, b"old")])
def test_windows_is_given_time_to_release_a_file(tmp_path, monkeypatch, refusals, want):
    real, left = os.replace, iter(range(refusals))

    def replace(source, target):
        if next(left, None) is not None:
            raise PermissionError(13, "Access is denied")
        real(source, target)

    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setattr(os, "replace", replace)
    monkeypatch.setattr(files.time, "sleep", lambda _: None)
    (path := tmp_path / "entry").write_bytes(b"old")
    try:
        with files.atomic(path) as file:
            file.write(b"new")
    except PermissionError:
        assert want == b"old"
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [want]
