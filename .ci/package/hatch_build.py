"""Takes the module and the licence from the repository's root, which has no room for a pyproject.toml."""

from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class FromRoot(BuildHookInterface):
    def initialize(self, version, build_data):
        root = Path(self.root).parents[1]
        build_data["force_include"][str(root / "dumbwaiter_mcp.py")] = "dumbwaiter_mcp.py"
        build_data["extra_metadata"][str(root / "LICENSE")] = "LICENSE"
