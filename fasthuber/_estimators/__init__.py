"""The scikit-learn facade. It holds no numerics."""
