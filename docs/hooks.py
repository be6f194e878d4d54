"""MkDocs hooks that fill the API page with the public names, and keep the site from loading anything from elsewhere."""

import logging
import re
from pathlib import Path

import griffe

log = logging.getLogger("mkdocs.hooks")  # Strict mode counts the warnings of loggers below `mkdocs`.

# A public name is listed under the package that defines it. Those of any other package go in the last section.
SECTIONS = {
    "Training": ("training",),
    "Using a trained policy": ("deploy", "evaluation"),
    "Checks, profiles and reports": ("analysis",),
    "Environments and recipes": ("envs", "config"),
    "Algorithms and their settings": ("algos",),
    "Networks": ("nn",),
    "Batches and replay": ("data",),
    "Errors": ("errors",),
    "Other parts of an algorithm": (),
}
# A tag that makes the browser fetch something, with an address that names a host.
FETCHED = re.compile(r'<(?:script|link|img|iframe|audio|video|source)\b[^>]*\b(?:src|href)="((?:\w+:)?//[^"]*)"')


def api_sections():
    """Return Markdown in which mkdocstrings finds every public name. It reads the source, and imports nothing."""
    package = griffe.load("hotlap", search_paths=[Path(__file__).parents[1] / "src"], allow_inspection=False)
    sections = {title: [] for title in SECTIONS}
    for name in package.exports:
        defined = package[name].final_target if package[name].is_alias else package[name]
        home = defined.path.split(".")[1]
        title = next((title for title, homes in SECTIONS.items() if home in homes), list(SECTIONS)[-1])
        sections[title].append((not defined.is_function, name.lower(), name))  # Functions come before classes.
    legged = package["locomotion"]
    sections["Legged robots"] = [
        (not legged[name].is_function, name.lower(), f"locomotion.{name}") for name in legged.exports
    ]
    return "".join(
        f"\n## {title}\n" + "".join(f"\n::: hotlap.{name}\n" for *_, name in sorted(names))
        for title, names in sections.items()
        if names
    )


def on_page_markdown(markdown, page, **_):
    return markdown + api_sections() if page.file.src_uri == "api.md" else markdown


def on_post_page(output, page, **_):
    for address in FETCHED.findall(output):
        log.warning("%s loads %s from another host.", page.file.src_uri, address)
    return output
