"""Ships the .pth file behind DS_PEFT_PATCH=1. Everything else is in setup.cfg."""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

PTH = "ds_peft_patch.pth"


class BuildWithPth(build_py):
    def run(self) -> None:
        super().run()
        # An editable wheel takes nothing from build_lib; it is packed from the install command's folder.
        root = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        self.mkpath(root)
        self.copy_file(PTH, str(Path(root, PTH)), preserve_mode=False)


setup(cmdclass={"build_py": BuildWithPth})
