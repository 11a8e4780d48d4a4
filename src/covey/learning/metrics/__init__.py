"""Metrics for classifiers, exact over any split into batches and clients.

The output is one score for each class along its last axis, or a single score for class 1 of two.
Scores are logits unless `probabilities=True`. Labels are class numbers, or one-hot. Rows of 0
and 1 that are not all one-hot are tags, each judged on its own, as `multi_label` can state. A
label that is no class, or a score that is NaN, makes a result NaN, and a confusion matrix -1.
"""

from covey.learning.metrics.classification import accuracy, auc, confusion_matrix, precision, recall
from covey.learning.metrics.segmentation import dice, iou

__all__ = ["accuracy", "auc", "confusion_matrix", "dice", "iou", "precision", "recall"]
