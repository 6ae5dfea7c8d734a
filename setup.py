from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py

# Python runs this line at start-up. It imports nothing unless the command is lm-evaluation-harness's.
HARNESS_HOOK = (
    'import os, sys; {"lm_eval", "lm-eval"}.isdisjoint(map(os.path.basename, sys.orig_argv)) or '
    '__import__("ledom.evaluate.registration").evaluate.registration.install_import_hook()\n'
)


class BuildWithHarnessHook(build_py):
    """Adds the .pth file that ledom/evaluate/registration.py describes to a wheel, also to an editable one."""

    def run(self):
        super().run()
        directory = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        Path(directory, "ledom_lm_eval.pth").write_text(HARNESS_HOOK)


# configs/ and launch/ sit at the top of a checkout, where people look for them, and inside the package in a wheel.
setup(
    cmdclass={"build_py": BuildWithHarnessHook},
    packages=[*find_packages(include=["ledom", "ledom.*"]), "ledom.configs", "ledom.launch"],
    package_dir={"ledom.configs": "configs", "ledom.launch": "launch"},
    package_data={
        "ledom": ["py.typed"],
        "ledom.applications.compare": ["*.html"],
        "ledom.evaluate": ["*.yaml"],
        "ledom.lab": ["*/sweep.yaml"],
        "ledom.configs": ["*.yaml"],
        "ledom.launch": ["*.sbatch"],
    },
)
