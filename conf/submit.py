"""The batch job under spark-submit. It takes the arguments of the `sparkfs` command:

spark-submit --master yarn --files job.toml submit.py fit job.toml
"""

from sparkfs.job.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
