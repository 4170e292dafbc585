"""`doctor`: the installation, and optionally a config."""

from __future__ import annotations

import importlib
import json
import site
from pathlib import Path

import ds_peft_patch
from ds_peft_patch import versions
from ds_peft_patch.cli import config_files, config_rules
from ds_peft_patch.cli.report import Finding, has_errors, libraries_silenced, one_line
from ds_peft_patch.patching import patcher


def run(config: Path | None, as_json: bool) -> int:
    settings, findings = config_files.read(config) if config else (None, [])
    with libraries_silenced():
        broken = _import_libraries()
        if settings is not None:
            findings += config_rules.examine(settings, ask_deepspeed="deepspeed" not in [f.subject for f in broken])
    installed = {package: versions.installed(package) for package in versions.TESTED}
    patches = ds_peft_patch.status()
    by_variable = any(
        Path(folder, "ds_peft_patch.pth").is_file() for folder in [*site.getsitepackages(), site.getusersitepackages()]
    )
    findings += broken + [
        Finding("error", f"patch {name}", s.reason) for name, s in patches.items() if s.state == "failed"
    ]
    packages = {
        package: {
            "installed": version,
            "tested": versions.tested_range(package),
            "in_range": bool(version and versions.is_tested(package, version)),
        }
        for package, version in installed.items()
    }
    if as_json:
        report = {
            "version": ds_peft_patch.__version__,
            "packages": packages,
            "patches": {name: status._asdict() for name, status in patches.items()},
            "activation_by_variable": by_variable,
            "findings": [finding._asdict() for finding in findings],
        }
        print(json.dumps(report, indent=2))
        return int(has_errors(findings))

    print(f"ds_peft_patch {ds_peft_patch.__version__}\n\nVersions")
    for package, facts in packages.items():
        verdict = "OUTSIDE the tested range" if facts["installed"] and not facts["in_range"] else "tested"
        print(f"  {package:13} {facts['installed'] or 'not installed':14} {verdict}: {facts['tested']}")
    print("\nPatches")
    for name, status in patches.items():
        print(f"  {name:26} {status.state:8} {'' if status.state == 'applied' else status.reason}".rstrip())
    missing = "NOT installed: ds_peft_patch.pth is not in site-packages. Reinstall without --target, or use the import."
    print(f"\nActivation by DS_PEFT_PATCH=1: {'installed' if by_variable else missing}")
    if findings or config:
        print("\nFindings", *[*map(str, findings)] or ["none"], sep="\n")
    return int(has_errors(findings))


def _import_libraries() -> list[Finding]:
    """A patch shows its state only once its target is imported."""
    findings: dict[str, Finding] = {}
    for module in dict.fromkeys(module for patch in patcher.patches.values() for module in patch.sources):
        package = module.partition(".")[0]
        try:
            if package not in findings and (package not in ("accelerate", "diffusers") or versions.installed(package)):
                importlib.import_module(module)
        except Exception as error:
            findings[package] = Finding("error", package, f"cannot be imported: {one_line(error)}", "Reinstall it.")
    return list(findings.values())
