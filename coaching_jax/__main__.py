import sys

from coaching_jax.cli.main import main

sys.exit(main())
