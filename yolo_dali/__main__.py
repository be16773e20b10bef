import sys

from yolo_dali.cli.main import main

sys.exit(main())
