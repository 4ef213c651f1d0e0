"""The Gaussian classifier: LDA, QDA and their regularized forms."""
