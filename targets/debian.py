"""Unpacks Debian's packages into a folder, with an apt state of its own. Nothing of the system's changes."""

import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
#: The suite of Mesa's packages, whose version decides every figure.
MESA_SUITE = "trixie-backports"


def _mirror() -> str:
    """The one that this machine gets Debian from."""
    command = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian"]
    mirrors = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    if not mirrors:
        sys.exit("The drivers come from Debian's archive, and apt knows none. On Debian, run: sudo apt-get update")
    return mirrors[0]


class Apt:
    def __init__(self, folder: Path, suites: Sequence[str] = ("trixie", MESA_SUITE)) -> None:
        self.folder, self._suites = folder, suites
        self._updated = False

    def _get(self, *arguments: str, cwd: Path | None = None) -> None:
        settings = {
            "Dir::Etc::SourceList": self.folder / "sources.list",
            "Dir::Etc::SourceParts": self.folder / "none",
            "Dir::Etc::PreferencesParts": self.folder / "none",
            "Dir::State::Lists": self.folder / "lists",
            "Dir::State::status": self.folder / "status",
            "Dir::State::extended_states": self.folder / "extended_states",
            "Dir::Cache": self.folder,
            "Dir::Cache::archives": self.folder / "archives",
            "Acquire::Languages": "none",
            "APT::Sandbox::User": "root",
            "Debug::NoLocking": "true",
        }
        options = [f"-o{name}={value}" for name, value in settings.items()]
        subprocess.run(["apt-get", "-qqy", *options, *arguments], cwd=cwd, check=True, stdout=subprocess.DEVNULL)

    def _update(self) -> None:
        if self._updated:
            return
        for name in ("none", "lists/partial"):
            (self.folder / name).mkdir(parents=True, exist_ok=True)
        (self.folder / "status").touch()
        lines = [("deb", suite) for suite in self._suites] + [("deb-src", self._suites[-1])]
        text = "".join(f"{kind} [signed-by={_KEYRING}] {_mirror()} {suite} main\n" for kind, suite in lines)
        (self.folder / "sources.list").write_text(text)
        self._get("update")
        self._updated = True

    def unpack(self, packages: Sequence[str], root: Path, dependencies: bool = True) -> None:
        self._update()
        archives = self.folder / "archives"
        shutil.rmtree(archives, ignore_errors=True)
        (archives / "partial").mkdir(parents=True)
        if dependencies:
            self._get("install", "--download-only", "--no-install-recommends", "-t", MESA_SUITE, *packages)
        else:
            self._get("download", *packages, cwd=archives)
        for name in ("bin", "lib", "lib64"):
            (root / "usr" / name).mkdir(parents=True, exist_ok=True)
            if not (root / name).is_symlink():
                (root / name).symlink_to(f"usr/{name}")
        for archive in archives.glob("*.deb"):
            files = f"dpkg-deb --fsys-tarfile {shlex.quote(str(archive))}"
            subprocess.run(f"{files} | tar -x --keep-directory-symlink", shell=True, cwd=root, check=True)
        shutil.rmtree(archives)

    def source(self, package: str, folder: Path) -> None:
        """Unpacks the authors' source, without Debian's patches."""
        self._update()
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        self._get("source", "--download-only", f"{package}/{MESA_SUITE}", cwd=folder)
        [archive] = folder.glob("*.orig.tar.xz")
        subprocess.run(["tar", "-xf", archive, "--strip-components=1"], cwd=folder, check=True)
        archive.unlink()
