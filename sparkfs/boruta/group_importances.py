"""Compares a group of w slots with shadows of w slots.

A group's importance is that of its best slot, so uninformative slots do not dilute it. But the best
of w noise slots exceeds the best of s shadows w times as often as one slot does. For equal rates it
must exceed the best of s shadow groups, which have s * w slots: too many to grow trees on.

So that maximum is extrapolated from the s shadows. Their importances have an exponential upper
tail, whose scale b is the mean excess of the largest values over the next one. The maximum of w
times as many is then larger by b * log(w), which is subtracted from the group's importance.
"""

import numpy as np

from sparkfs._core.arrays import Floats, Ints, reduce_by_id
from sparkfs.boruta import constants


def compute_group_importances(
    importances: Floats, group_by_slot: Ints, tail_factor: float = 1.0
) -> Floats:
    """Convert the ``importances`` of slots, then shadows, to those of groups, then shadows.

    The groups are in id order. A group of one slot keeps that slot's importance. ``tail_factor``
    multiplies the estimate of b.
    """
    slot_importances, shadow_importances = np.split(importances, [len(group_by_slot)])
    tail = np.sort(shadow_importances)[-constants.TAIL_SHADOW_COUNT - 1 :]
    scale = tail_factor * (tail[1:].mean() - tail[0])
    penalties = scale * np.log(np.unique_counts(group_by_slot).counts)
    best_importances = reduce_by_id(np.maximum, slot_importances, group_by_slot)
    return np.append(best_importances - penalties, shadow_importances)
