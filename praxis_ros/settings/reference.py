"""Prints a table of the node's parameters: `python -m praxis_ros.settings.reference`."""

import json

from praxis_ros.rigs import get_rig
from praxis_ros.settings.parameters import parameters_for


def parameter_table() -> str:
    lines = ["| Parameter | Default | Allowed | Meaning |", "|---|---|---|---|"]
    for name, parameter in parameters_for(get_rig("droid")).items():
        rule = parameter.rule
        allowed = ", ".join(f"`{choice}`" for choice in rule.choices)
        if rule.limits:
            allowed = f"{rule.limits[0]:g} to {rule.limits[1]:g}"
        default = json.dumps(parameter.default)
        lines.append(f"| `{name}` | `{default}` | {allowed} | {rule.description} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(parameter_table(), end="")
