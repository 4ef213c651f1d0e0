"""Building, selecting, evaluating and comparing models."""

lazy from separa.workflow.evaluation.comparison import compare as compare
lazy from separa.workflow.evaluation.cross_validation import evaluate as evaluate
lazy from separa.workflow.model_search.recognizer import Recognizer as Recognizer

__all__ = [name for name in dir() if not name.startswith("_")]
