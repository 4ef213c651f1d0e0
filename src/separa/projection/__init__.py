"""Linear dimensionality reduction: PCA, the Karhunen-Loève transform, LDA, LPP and SULPP."""

lazy from separa.projection.kl import PCA as PCA
lazy from separa.projection.kl import KLTransform as KLTransform
lazy from separa.projection.lda import LDA as LDA
lazy from separa.projection.lpp import LPP as LPP
lazy from separa.projection.sulpp import SULPP as SULPP

__all__ = [name for name in dir() if not name.startswith("_")]
