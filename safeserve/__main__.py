import sys

from safeserve.cli.main import main

sys.exit(main())
