"""Write what is installed in this Python to the file ``PROBE_FILE``, and end the process.

``install.py`` runs it as a script, or loads it into the project's pytest with ``-p``.
"""

import json
import os
import sys
from importlib import metadata, util

packages = {}
plugin_source = ""
for each in metadata.distributions():
    name = (each.metadata.get("Name") or "").lower().replace("_", "-")
    if name and name not in packages:  # The first on the path is the one in use.
        packages[name] = each.version
        if name == "pytest-gpushard":
            plugin_source = each.read_text("direct_url.json") or ""

with open(os.environ["PROBE_FILE"], "w", encoding="utf-8") as file:
    facts = {
        "python": sys.executable,
        "version": ".".join(map(str, sys.version_info[:3])),
        "packages": packages,
        "plugin_source": plugin_source,
        "has_pip": util.find_spec("pip") is not None,
    }
    json.dump(facts, file)
os._exit(0)
