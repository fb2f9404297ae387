"""The command for spark-submit: `spark-submit jobs/evaluate.py --config conf/warehouse.yaml`."""

import sys
from pathlib import Path

# In a checkout, use its package rather than an installed release.
if (root := Path(sys.argv[0]).resolve().parent.parent).joinpath("spark_regmetrics").is_dir():
    sys.path.insert(0, str(root))

from spark_regmetrics.job import main

if __name__ == "__main__":
    main(on_spark=True)
