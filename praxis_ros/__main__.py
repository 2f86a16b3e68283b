"""`python -m praxis_ros` is the `praxis` command."""

import sys

from praxis_ros.cli import main

if __name__ == "__main__":
    sys.exit(main())
