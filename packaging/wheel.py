"""Packs the Python SDK and one platform's program as a wheel. An installer puts the program on the PATH.

Usage: wheel.py PROGRAM PLATFORM_TAG FOLDER
"""

import base64
import hashlib
import stat
import sys
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SDK = ROOT / "sdks/python"


def record_line(name: str, content: bytes) -> str:
    digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
    return f"{name},sha256={digest},{len(content)}\n"


def main(program: str, platform: str, folder: str) -> None:
    project = tomllib.loads((SDK / "pyproject.toml").read_text())["project"]
    stem, tag = f"{project['name']}-{project['version']}", f"py3-none-{platform}"
    metadata = [
        "Metadata-Version: 2.4",
        f"Name: {project['name']}",
        f"Version: {project['version']}",
        f"Summary: {project['description']}",
        f"License-Expression: {project['license']}",
        "License-File: LICENSE",
        f"Requires-Python: {project['requires-python']}",
        *(f"Requires-Dist: {requirement}" for requirement in project["dependencies"]),
        "Description-Content-Type: text/markdown",
        "",
        (SDK / project["readme"]).read_text(),
    ]
    script, record = f"{stem}.data/scripts/fumehood", f"{stem}.dist-info/RECORD"
    sources = [path for path in sorted((SDK / "src").rglob("*")) if path.suffix in (".py", ".typed")]
    files = {path.relative_to(SDK / "src").as_posix(): path.read_bytes() for path in sources} | {
        script: Path(program).read_bytes(),
        f"{stem}.dist-info/licenses/LICENSE": (ROOT / "LICENSE").read_bytes(),
        f"{stem}.dist-info/METADATA": "\n".join(metadata).encode(),
        f"{stem}.dist-info/WHEEL": f"Wheel-Version: 1.0\nGenerator: fumehood\nRoot-Is-Purelib: false\nTag: {tag}\n".encode(),
    }
    files[record] = ("".join(record_line(*file) for file in files.items()) + f"{record},,\n").encode()
    with zipfile.ZipFile(Path(folder) / f"{stem}-{tag}.whl", "w") as wheel:
        for name, content in files.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (stat.S_IFREG | (0o755 if name == script else 0o644)) << 16
            wheel.writestr(entry, content, zipfile.ZIP_DEFLATED)


if __name__ == "__main__":
    main(*sys.argv[1:])
