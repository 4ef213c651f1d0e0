"""Statistical pattern recognition: select features, project them, classify, and evaluate.

The estimators follow scikit-learn's interface, and each is imported on first use.

=========================  =====================================================================
Model search               Recognizer
Classifiers                GaussianClassifier, KNNClassifier, NearestMeanClassifier,
                           ParzenClassifier, PNNClassifier, RBFNetworkClassifier, RCEClassifier
Density estimation         KNNDensity, ParzenDensity
Feature selection          FCBFSelector, FisherSelector, LayeredSelector, PCASelector,
                           RedundancySelector, SubsetSelector, separability
Dimensionality reduction   KLTransform, LDA, LPP, PCA, SULPP
Neighbors and clustering   NearestNeighbors, CMeans
Instance selection         HartCondenser, VoronoiEditor, WilsonEditor
Feature extraction         HuMoments, TableEncoder
Evaluation                 compare, evaluate
Files                      read_dataset, save, load
=========================  =====================================================================

Examples
--------
>>> import separa
>>> model = separa.KNNClassifier(1).fit([[0], [1], [8], [9]], ["a", "a", "b", "b"])
>>> model.predict([[2], [7]]).tolist()
['a', 'b']
"""

lazy from separa.classifiers import GaussianClassifier as GaussianClassifier
lazy from separa.classifiers import KNNClassifier as KNNClassifier
lazy from separa.classifiers import NearestMeanClassifier as NearestMeanClassifier
lazy from separa.classifiers import ParzenClassifier as ParzenClassifier
lazy from separa.classifiers import PNNClassifier as PNNClassifier
lazy from separa.classifiers import RBFNetworkClassifier as RBFNetworkClassifier
lazy from separa.classifiers import RCEClassifier as RCEClassifier
lazy from separa.density import KNNDensity as KNNDensity
lazy from separa.density import ParzenDensity as ParzenDensity
lazy from separa.images import HuMoments as HuMoments
lazy from separa.io import load as load
lazy from separa.io import read_dataset as read_dataset
lazy from separa.io import save as save
lazy from separa.neighbors import CMeans as CMeans
lazy from separa.neighbors import HartCondenser as HartCondenser
lazy from separa.neighbors import NearestNeighbors as NearestNeighbors
lazy from separa.neighbors import VoronoiEditor as VoronoiEditor
lazy from separa.neighbors import WilsonEditor as WilsonEditor
lazy from separa.preprocessing import TableEncoder as TableEncoder
lazy from separa.projection import LDA as LDA
lazy from separa.projection import LPP as LPP
lazy from separa.projection import PCA as PCA
lazy from separa.projection import SULPP as SULPP
lazy from separa.projection import KLTransform as KLTransform
lazy from separa.selection import FCBFSelector as FCBFSelector
lazy from separa.selection import FisherSelector as FisherSelector
lazy from separa.selection import LayeredSelector as LayeredSelector
lazy from separa.selection import PCASelector as PCASelector
lazy from separa.selection import RedundancySelector as RedundancySelector
lazy from separa.selection import SubsetSelector as SubsetSelector
lazy from separa.selection import separability as separability
lazy from separa.workflow import Recognizer as Recognizer
lazy from separa.workflow import compare as compare
lazy from separa.workflow import evaluate as evaluate

__all__ = [name for name in dir() if not name.startswith("_")]
__version__: str

# Importing typing would slow this import. Type checkers must still reject unknown names.
TYPE_CHECKING = False
if not TYPE_CHECKING:

    def __getattr__(name: str) -> str:
        """Read ``__version__`` on demand, and suggest a public name for an unknown one."""
        if name == "__version__":
            from importlib.metadata import version

            return version("separa")
        if name.startswith("_"):
            raise AttributeError(f"module 'separa' has no attribute {name!r}")
        import sys

        from separa._runtime.text import create_name_error

        raise create_name_error(name, __all__, sys._getframe(1))


del TYPE_CHECKING
