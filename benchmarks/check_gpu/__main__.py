import sys

from benchmarks.check_gpu.runner import main

sys.exit(main())
