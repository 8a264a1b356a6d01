"""A brute-force reference for MLlib trees, which evaluates every split on the rows."""

import numpy as np


def compute_impurity(kind, label, weights):
    if kind == "variance":
        return np.average((label - np.average(label, weights=weights)) ** 2, weights=weights)
    totals = np.bincount(label.astype(int), weights)
    fractions = totals[totals > 0] / totals.sum()
    return 1 - fractions @ fractions if kind == "gini" else -fractions @ np.log2(fractions)


def list_left_code_sets(learner, kind, column, codes, label, weights):
    all_codes = list(range(column.level_count or codes.max() + 1))
    if column.slot_id_by_code is not None:
        return [set(all_codes) - {code} for code in all_codes if column.slot_id_by_code[code] >= 0]
    if (
        column.level_count
        and learner.class_count > 2
        and 2**column.level_count - 2 <= learner.max_bins
    ):
        bitmasks = range(1, 2 ** (column.level_count - 1))
        return [{code for code in all_codes if bitmask >> code & 1} for bitmask in bitmasks]

    def compute_sort_key(code):
        y, w = label[codes == code], weights[codes == code]
        if not len(y):
            return np.inf
        if kind == "variance":
            return np.average(y, weights=w)
        return y @ w if learner.class_count == 2 else compute_impurity(kind, y, w)

    order = sorted(all_codes, key=compute_sort_key) if column.level_count else all_codes
    return [set(order[:size]) for size in range(1, len(order))]


def find_leaf_rows(learner, kind, columns, codes, label, weights, rows=None, depth=0):
    """Return the row indices of each leaf."""
    rows = np.arange(len(label)) if rows is None else rows
    y, w, best_masks, best_gain = label[rows], weights[rows], None, 1e-13
    for column, x in zip(
        columns, codes[:, rows] if depth < learner.max_depth else [], strict=False
    ):
        for left_codes in list_left_code_sets(learner, kind, column, x, y, w):
            child_masks = [np.isin(x, list(left_codes), invert=invert) for invert in (False, True)]
            if min(mask.sum() for mask in child_masks) < learner.min_rows:
                continue
            if (
                min(w[mask].sum() for mask in child_masks)
                < learner.min_weight_fraction * weights.sum()
            ):
                continue
            child_impurity = sum(
                w[mask].sum() * compute_impurity(kind, y[mask], w[mask]) for mask in child_masks
            )
            gain = compute_impurity(kind, y, w) - child_impurity / w.sum()
            if gain > best_gain * (1 + 1e-12) and gain >= learner.min_gain:
                best_masks, best_gain = child_masks, gain
    if best_masks is None:
        return [rows]
    data = learner, kind, columns, codes, label, weights
    return [leaf for mask in best_masks for leaf in find_leaf_rows(*data, rows[mask], depth + 1)]


def predict_tree(learner, kind, columns, codes, label, weights):
    """Return outputs x rows: the mean label or class fractions in the leaf of each row."""
    targets = (
        label[None] if kind == "variance" else np.eye(learner.class_count)[:, label.astype(int)]
    )
    predictions = np.empty(targets.shape)
    for rows in find_leaf_rows(learner, kind, columns, codes, label, weights):
        predictions[:, rows] = np.average(targets[:, rows], 1, weights[rows])[:, None]
    return predictions


def predict_boosted(learner, columns, codes, label, weights):
    y = 2 * label - 1 if learner.class_count else label
    total = predict_tree(learner, "variance", columns, codes, y, weights)[0]
    for _ in range(learner.tree_count - 1):
        if learner.loss == "logistic":
            slope = 4 * y / (1 + np.exp(2 * y * total))
        else:
            slope = 2 * (y - total) if learner.loss == "squared" else np.sign(y - total + 1e-12)
        total += (
            learner.step_size * predict_tree(learner, "variance", columns, codes, slope, weights)[0]
        )
    return total[None]
