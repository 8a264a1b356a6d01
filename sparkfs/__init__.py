"""Feature selection for Apache Spark."""

from sparkfs._version import __version__ as __version__

# Lazy, so that a worker imports the kernels without pyspark.ml.
lazy from sparkfs._base.loading import loadPipeline
lazy from sparkfs.auto.selector import AutoSelector, AutoSelectorModel
lazy from sparkfs.boruta.selector import BorutaSelector, BorutaSelectorModel
lazy from sparkfs.correlation.mrmr_selector import MRMRSelector, MRMRSelectorModel
lazy from sparkfs.correlation.selector import CorrelationFilter, CorrelationFilterModel
lazy from sparkfs.evaluation import DevianceEvaluator
lazy from sparkfs.quality.selector import QualityFilter, QualityFilterModel
lazy from sparkfs.report.writer import writeReport
lazy from sparkfs.sequential.selector import (
    SequentialFeatureSelector,
    SequentialFeatureSelectorModel,
)
lazy from sparkfs.stability.selector import StabilitySelector, StabilitySelectorModel

__all__ = [
    "AutoSelector",
    "AutoSelectorModel",
    "BorutaSelector",
    "BorutaSelectorModel",
    "CorrelationFilter",
    "CorrelationFilterModel",
    "DevianceEvaluator",
    "MRMRSelector",
    "MRMRSelectorModel",
    "QualityFilter",
    "QualityFilterModel",
    "SequentialFeatureSelector",
    "SequentialFeatureSelectorModel",
    "StabilitySelector",
    "StabilitySelectorModel",
    "loadPipeline",
    "writeReport",
]
