"""Give the fits their scikit-learn interface: options, fitted attributes, warnings and pickles."""
