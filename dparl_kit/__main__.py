import sys

from dparl_kit.views.cli import main

sys.exit(main())
