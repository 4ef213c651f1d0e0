"""Every public estimator and command against its fastest baseline, on random array shapes."""
