"""Runs mypy on the source where it stands, under the names that setup.cfg's package_dir gives its folders."""

import sys
from pathlib import Path

from mypy.build import build
from mypy.main import process_options
from mypy.modulefinder import BuildSource

sources = []
for folder in ("tjpo_gym", "wrappers", "agents", "scripts"):
    for path in Path(folder).rglob("*.py"):
        name = ".".join(["tjpo_gym"] * (folder != "tjpo_gym") + list(path.with_suffix("").parts))
        sources.append(BuildSource(str(path), name.removesuffix(".__init__")))
_, options = process_options(sys.argv[1:], require_targets=False)
errors = build(sources, options).errors
print("\n".join(errors) or f"mypy found no issue in {len(sources)} files.")
sys.exit(bool(errors))
