import sys

from fusedrnn.trainer.command import main

if __name__ == "__main__":
    sys.exit(main())
