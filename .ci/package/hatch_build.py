"""Takes the module, its version and the licence from the repository's root, which has no room for a pyproject.toml."""

import re
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface

MODULE = "dumbwaiter_mcp.py"


def source(project, name):
    """The path of a file: beside pyproject.toml in an unpacked sdist, and two folders up in the repository."""
    project = Path(project)
    return (project if (project / "PKG-INFO").exists() else project.parents[1]) / name


class Version(MetadataHookInterface):
    def update(self, metadata):
        code = source(self.root, MODULE).read_text("utf-8")
        metadata["version"] = re.search(r'^__version__ = "(.+?)"', code, re.MULTILINE)[1]


class Files(BuildHookInterface):
    def initialize(self, version, build_data):
        build_data["force_include"][str(source(self.root, MODULE))] = MODULE
        place = "extra_metadata" if self.target_name == "wheel" else "force_include"
        build_data[place][str(source(self.root, "LICENSE"))] = "LICENSE"
