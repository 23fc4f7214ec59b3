"""Prints the package's requirements for pip on a robot, where NumPy and OpenCV come with ROS.

The arguments are the extras to add.
"""

import sys
from configparser import ConfigParser
from pathlib import Path

# numba fails at import beside an older coverage, and Ubuntu 24.04's colcon installs 7.4.4.
COVERAGE_REQUIREMENT = "coverage>=7.6.1"


def main(extra_names):
    setup_config = ConfigParser()
    setup_config.read(Path(__file__).parent.parent / "setup.cfg")
    extras = setup_config["options.extras_require"]
    unknown_names = set(extra_names) - set(extras)
    if unknown_names:
        sys.exit(f"there is no extra '{min(unknown_names)}'; there are {', '.join(extras)}")

    requirements = setup_config["options"]["install_requires"].splitlines()
    for name in extra_names:
        requirements += extras[name].splitlines()
    for requirement in requirements:
        if requirement and not requirement.startswith("opencv"):
            print(requirement)
    print(COVERAGE_REQUIREMENT)


if __name__ == "__main__":
    main(sys.argv[1:])
