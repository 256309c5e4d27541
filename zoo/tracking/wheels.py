"""Repackages installed distributions as wheels, so that a logged model needs neither from a package index.

A build backend cannot do this: it needs the source tree, and downloads its own requirements.
"""

import base64
import csv
import hashlib
import io
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from importlib.metadata import Distribution, PackageNotFoundError, distribution, version
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from zoo.core.distributions import ENTRY_POINT_GROUP, find_package_files, find_recorded_files, list_plugin_distributions

_PURE_PYTHON_WHEEL = "Wheel-Version: 1.0\nGenerator: clickzoo\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


@dataclass(frozen=True)
class Wheel:
    """A wheel's bytes, and its path relative to the model directory."""

    relative_path: str
    content: bytes


def write_wheels(distribution_names: Iterable[str], model_directory: Path) -> None:
    """Write the wheels that `list_requirements(distribution_names)` refers to into `model_directory`."""
    bundled_names, _ = _resolve_dependencies(distribution_names)
    for wheel in map(build_wheel, bundled_names):
        path = model_directory / wheel.relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(wheel.content)


def list_requirements(distribution_names: Iterable[str]) -> list[str]:
    """Return pip requirements: wheel paths for these distributions, and their libraries at the installed versions."""
    bundled_names, pinned_libraries = _resolve_dependencies(distribution_names)
    return [*pinned_libraries, *(build_wheel(name).relative_path for name in bundled_names)]


@cache
def build_wheel(distribution_name: str) -> Wheel:
    """Return a reproducible wheel of the installed distribution's code, requirements and `zoo` entry points."""
    metadata = distribution(distribution_name)
    paths = find_package_files(distribution_name)
    recorded_paths = find_recorded_files(metadata)
    is_editable = recorded_paths.keys().isdisjoint(paths)
    if not is_editable:
        paths = recorded_paths | paths  # adds shared libraries and data outside the packages
    stem = f"{canonicalize_name(metadata.name).replace('-', '_')}-{Version(metadata.version)}"
    wheel_metadata = metadata.read_text("WHEEL") or _PURE_PYTHON_WHEEL
    files = {relative_path: path.read_bytes() for relative_path, path in sorted(paths.items())}
    files[f"{stem}.dist-info/METADATA"] = (metadata.read_text("METADATA") or str(metadata.metadata)).encode()
    files[f"{stem}.dist-info/WHEEL"] = wheel_metadata.encode()
    files[f"{stem}.dist-info/entry_points.txt"] = _format_entry_points(metadata).encode()
    record = _format_record(files, f"{stem}.dist-info/RECORD")
    files[f"{stem}.dist-info/RECORD"] = record

    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for relative_path, content in files.items():
            archive.writestr(zipfile.ZipInfo(relative_path), content, zipfile.ZIP_DEFLATED, compresslevel=1)
    tags = [line.removeprefix("Tag:").strip() for line in wheel_metadata.splitlines() if line.startswith("Tag:")]
    # MLflow reuses a virtualenv while the requirement lines are equal, so the path must change with the code.
    digest = hashlib.sha256(record).hexdigest()[:12]
    return Wheel(f"wheels/{digest}/{stem}-{tags[-1]}.whl", buffer.getvalue())


def _resolve_dependencies(distribution_names: Iterable[str]) -> tuple[list[str], list[str]]:
    """Return these distributions with the plugins that they require, and pins for their other requirements."""
    plugin_names = set(map(canonicalize_name, list_plugin_distributions()))
    pending = set(map(canonicalize_name, distribution_names))
    bundled_names = set()
    pinned_libraries = set()
    while pending:
        name = pending.pop()
        bundled_names.add(name)
        for requirement in map(Requirement, distribution(name).requires or ()):
            if requirement.marker and not requirement.marker.evaluate({"extra": ""}):
                continue
            required_name = canonicalize_name(requirement.name)
            if required_name in plugin_names:
                pending |= {required_name} - bundled_names
            elif not requirement.url:
                pinned_libraries.add(_pin_library(required_name))
    return sorted(bundled_names), sorted(pinned_libraries)


def _pin_library(name: str) -> str:
    try:
        return f"{name}=={Version(version(name)).public}"
    except PackageNotFoundError:
        return name


def _format_entry_points(metadata: Distribution) -> str:
    lines = [f"{point.name} = {point.value}\n" for point in metadata.entry_points.select(group=ENTRY_POINT_GROUP)]
    return f"[{ENTRY_POINT_GROUP}]\n{''.join(lines)}"


def _format_record(files: dict[str, bytes], record_path: str) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for relative_path, content in files.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
        writer.writerow([relative_path, f"sha256={digest}", len(content)])
    writer.writerow([record_path, "", ""])
    return text.getvalue().encode()
