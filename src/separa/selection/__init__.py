"""Feature selection."""

lazy from separa.selection.class_separability import separability as separability
lazy from separa.selection.fcbf import FCBFSelector as FCBFSelector
lazy from separa.selection.fisher import FisherSelector as FisherSelector
lazy from separa.selection.layered import LayeredSelector as LayeredSelector
lazy from separa.selection.pca import PCASelector as PCASelector
lazy from separa.selection.redundancy import RedundancySelector as RedundancySelector
lazy from separa.selection.subset import SubsetSelector as SubsetSelector

__all__ = [name for name in dir() if not name.startswith("_")]
