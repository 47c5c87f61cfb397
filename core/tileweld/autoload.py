"""PyTorch calls this as it is imported. With TILEWELD_TORCH=1, any program has the device, with no import."""

import os


def register() -> None:
    if os.environ.get("TILEWELD_TORCH") == "1":
        import tileweld.torch  # noqa: F401
