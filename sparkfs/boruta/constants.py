"""The constants of Boruta's forest, each with the measurement that justifies it.

The figures are ablations from ``python -m benchmarks.forest``. "x of y" means that x relevant
columns are selected with the constant disabled and y with it enabled, on the tables that it
affects. A second seed gives the same total, 550. Clear numba's cache after changing a value: it
does not track this module.
"""

NULL_STATISTIC = 4.0
"""The chi-squared up to which a split adds no importance. One noise split in 22 exceeds it.

Skipping the other splits saves their logarithms, at a small loss of power. At 0: 557 of 550.
"""

EXPLORATION_RATE, EXPLORED_FRACTION, MIN_LOG_RATIO = 0.5, 1 / 16, 3.0
"""The fractions of nodes that explore and of columns that each samples, and the stop threshold.

An exploring node splits on the first sampled column whose log ratio exceeds ``MIN_LOG_RATIO``, so
that both columns of a pure interaction are detected. Without exploration: 2 of 15. A single trial
is equivalent on these tables, which have few columns. With permutation importance and the best of
all trials: 20 of 21.
"""

LOW_SPLIT_RATE, MISSING_SPLIT_RATE = 0.5, 0.25
"""The fractions of splits that isolate rare low and missing values. At 0: 18 and 20 of 24."""

MISSING_HIGH_RATE = 0.5
"""The fraction of splits that order missing values last, to isolate low values. At 0: 2 of 5."""

TWO_SIDED_RATE = 0.2
"""The fraction of splits that separate a central interval from both tails. At 0: 31 of 38."""

ROWS_PER_LEAF, DEPTH_RANGE = 8, (4, 7)
"""The default depth is log2(row count / ``ROWS_PER_LEAF``), clipped to ``DEPTH_RANGE``.

Depth 3 selects 547 of 550, but misses a column that has an effect only where four others are high.
"""

MIN_SHADOWS = 150
"""With one shadow per column: 605 relevant columns, but 12 noise columns instead of 3."""

SHADOWS_PER_COLUMN, MAX_SHADOWS, MAX_SHADOW_CELLS = 4, 400, 500_000
"""The shadows per column of a small table, and the limits on shadows and on shadows x rows.

Its high tree count makes importances nearly deterministic, so p noise columns and s shadows give
about 0.7 p / s false positives. With 150 shadows: 14 of 14, and 1 noise column instead of 0.
"""

CELLS_PER_ROUND, MIN_TREES, MAX_TREES = 80_000_000, 4, 256
"""The target for trees x rows x columns in a round. At an eighth of it: 503 of 550."""

TREES_PER_BAG, MAX_BAGS = 16, 8
"""Building a bag's matrix costs as much as a few trees. With one bag per round: 512 of 550."""

BAG_FRACTION = 0.75
"""The out-of-bag rows determine the order of categorical levels. At 0.99: 12 of 19."""

MAX_CLASS_GROUPS = 8
"""The maximum number of one-vs-rest tasks for a multiclass label. At 2: 7 of 17."""

MAX_MAJORITY_RATIO = 3
"""The maximum ratio of majority rows to minority rows in a bag.

It keeps the trees of a rare class small. Without a limit: 35 of 35.
"""

LABEL_QUANTILE_RANGE = 1.0
"""The range of quantiles at which trees binarize a continuous label. Median only: 22 of 39."""

TAIL_FRACTIONS, TAIL_SIZE_RANGE, TAIL_TREE_COUNT = (1 / 64, 1 / 256, 1 / 1024), (10, 1000), 8
TAIL_WEIGHT = 0.25
"""The weight of a tail task, relative to all main tasks. Without tail tasks: 39 of 39."""

MIN_ROWS_PER_MEAN, GROUP_SIZE_QUANTILE = 4, 0.1
"""Group means are used if this quantile of group sizes reaches the minimum. Without: 5 of 7."""

MATCHED_THRESHOLD_COUNT, CONTROL_COUNT = 4, 2
"""The thresholds of a continuous label, and the controls per column, in within-group tasks.

A control is a copy of a column that is shuffled within each group. It identifies the group as well
as the column does, so its importance is subtracted from the column's. Without controls: 33 noise
columns selected instead of 0.
"""

MIN_PERMUTATION_TREES, LEAF_PRIOR_COUNT = 8, 20
"""Permutation importance measures only chosen splits, and shrinks a node toward its parent.

4 trees are sufficient on these tables, and 8 add a safety margin. Without shrinkage: 58 of 62.
"""

PERMUTATION_EXPLORED_FRACTION = 1 / 4
"""Permutation importance also explores shadows, so it needs more trials. At 1 / 16: 17 of 21."""

# For feature groups. The tables are like those of ``tests/boruta/test_group_importances.py``.

TAIL_SHADOW_COUNT = 8
"""The number of largest shadow importances that estimate their tail. 4 and 16 are equivalent."""

PERMUTATION_TAIL_FACTOR = 2.0
"""The factor on the tail's scale for permutation importance, whose tail is heavier.

At 1, the best of 50 shadows had 5.6 times the hit rate of one shadow.
"""

# For time shadows. The tables are those of ``benchmarks.time_shadows``.

MIN_INFLATION = 1.1
"""Columns up to this variance inflation need only shuffled shadows, not time shadows."""

MIN_TIME_SHIFT, TIME_SEGMENT_COUNT = 1 / 20, 8
"""The minimum shift of a time shadow, as a fraction of its series, and its mean segment count.

Of 12 seasonal signals with two cycles in 1,000 rows, 1 segment selects 0, 4 select 1, 8 select 11.
"""

TIME_MARGINS = 1.25, 2.0
"""The factor on the time shadows' threshold: for one series, and in the limit of many groups.

A circular shift breaks a trend, which halves the variance of the spurious correlation of two random
walks. Summed over many groups, that correlation is normal, so it needs the full factor of 2. In
one series it is bounded. There, on 60 tables of 1,000 rows, 1.6 of 12 walks exceeded the threshold
in two of the first three rounds at a factor of 1, 0.95 at 1.1, and 0.25 at 1.25.
"""
