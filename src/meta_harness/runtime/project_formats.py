"""Reads what Poetry and setuptools say of a project as a standard `[project]` table. Nothing is run."""

import ast
import configparser
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from packaging.version import Version


def direct_requirement(name: str, source: Mapping[str, Any]) -> str | None:
    """The requirement for a source that is no index, which uv and Poetry write alike."""
    if "git" in source:
        revision = source.get("rev") or source.get("tag") or source.get("branch")
        inside = f"#subdirectory={source['subdirectory']}" if "subdirectory" in source else ""
        return f"{name} @ git+{source['git']}{f'@{revision}' if revision else ''}{inside}"
    return f"./{source['path']}" if "path" in source else source.get("url") and f"{name} @ {source['url']}"


def from_poetry(poetry: dict[str, Any]) -> dict[str, Any]:
    def lines(table: Mapping[str, Any]) -> Iterator[str]:
        for name, entries in table.items():
            for entry in entries if isinstance(entries, list) else [entries]:
                given = {"version": entry} if isinstance(entry, str) else entry
                if name == "python" or given.get("optional"):
                    continue
                extras = f"[{','.join(given['extras'])}]" if given.get("extras") else ""
                bounds = re.findall(r"([<>=!]+)([\d.]+)", _poetry_range(given.get("python", "*")))
                markers = [f"python_version {sign} '{version}'" for sign, version in bounds]
                markers += [f"({given['markers']})"] if "markers" in given else []
                markers += [f"sys_platform == '{given['platform']}'"] if "platform" in given else []
                line = direct_requirement(name + extras, given) or name + extras + _poetry_range(
                    given.get("version", "*")
                )
                yield line + (f" ; {' and '.join(markers)}" if markers else "")

    groups = {name: group.get("dependencies", {}) for name, group in poetry.get("group", {}).items()}
    groups["dev"] = groups.get("dev", {}) | poetry.get("dev-dependencies", {})
    needs = poetry.get("dependencies", {})
    indexes = [f"--extra-index-url {each['url']}" for each in poetry.get("source", ()) if "url" in each]
    return {key: poetry[key] for key in ("name", "version", "scripts") if key in poetry} | {
        "requires-python": _poetry_range(needs.get("python", "*")),
        "dependencies": [*indexes, *lines(needs)],
        "groups": {name: list(lines(table)) for name, table in groups.items() if table},
    }


def _poetry_range(text: str) -> str:
    """Poetry's constraint as a standard specifier. Alternatives have none, and allow any version."""
    specifiers = []
    for sign, version in re.findall(r"([\^~<>=!]*)\s*(\d[^\s,]*)", "" if "|" in text else text):
        if sign in ("^", "~"):
            numbers = [int(number) for number in re.findall(r"\d+", re.split(r"[^\d.]", version)[0])]
            first = next((at for at, number in enumerate(numbers) if number), len(numbers) - 1)
            at = first if sign == "^" else min(1, len(numbers) - 1)
            specifiers += [f">={version}", "<" + ".".join(map(str, [*numbers[:at], numbers[at] + 1]))]
        else:
            specifiers.append(("==" if sign in ("", "=") else sign) + version)
    return ",".join(specifiers)


def poetry_pins(packages: list[dict[str, Any]]) -> Iterator[str]:
    """One that is locked in several versions, for several Pythons, may be any of them."""
    versions: dict[str, list[str]] = {}
    for package in packages:
        if package.get("source", {}).get("type", "legacy") == "legacy":
            versions.setdefault(package["name"], []).append(package["version"])
    for name, found in versions.items():
        low, high = min(found, key=Version), max(found, key=Version)
        yield f"{name}=={low}" if low == high else f"{name}>={low},<={high}"


def from_setup_cfg(text: str) -> dict[str, Any]:
    parser = configparser.RawConfigParser(inline_comment_prefixes=("#",))
    parser.read_string(text)
    values = {name: dict(section) for name, section in parser.items()}
    options, about = values.get("options", {}), values.get("metadata", {})
    extras = values.get("options.extras_require", {})
    return {
        "name": about.get("name"),
        "version": about.get("version", "")[:1].isdigit() and about["version"],
        "requires-python": options.get("python_requires"),
        "dependencies": re.findall(r"(?m)^(?!file:).+$", options.get("install_requires", "")),
        "optional-dependencies": {name: re.findall(r".+", lines) for name, lines in extras.items()},
    }


def from_setup_py(text: str) -> dict[str, Any]:
    """The arguments of `setup` that are written out, there or in a constant."""
    nodes = list(ast.walk(ast.parse(text)))
    constants = {ast.unparse(node.targets[0]): node.value for node in nodes if isinstance(node, ast.Assign)}
    keys = {"name": "name", "version": "version", "python_requires": "requires-python"}
    keys |= {"install_requires": "dependencies", "extras_require": "optional-dependencies"}
    found = {}
    for call in nodes:
        if isinstance(call, ast.Call) and ast.unparse(call.func).endswith("setup"):
            for keyword in call.keywords:
                with suppress(ValueError, KeyError):
                    value = constants.get(ast.unparse(keyword.value), keyword.value)
                    found[keys[keyword.arg or ""]] = ast.literal_eval(value)
    return found
